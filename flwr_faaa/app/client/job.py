"""What all nodes of one process share during a run."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from flwr_faaa.app import messages
from flwr_faaa.app.client.options import NodeOptions
from flwr_faaa.app.components import Components
from flwr_faaa.app.model_pool import ModelPool
from flwr_faaa.app.settings import Settings
from flwr_faaa.channel import Uplink
from flwr_faaa.channel.base import Topology
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.config.plugins import compute_plugin_digest
from flwr_faaa.data import Dataset, create_dataset
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.factories import BUILTIN_MODELS
from flwr_faaa.tasks.factories import BUILTIN_TASKS


class Job:
    """The server's JOB record, parsed and checked against a node's options.

    Args:
        record: The JOB record of a message.
        options: A real node's options, or those of any one simulated node.
        components: Objects that replace settings.
    """

    def __init__(
        self, record: Mapping[str, Any], options: NodeOptions, components: Components
    ) -> None:
        self.components, self._options = components, options
        self._spec_text = record.get(messages.SPEC)
        self._check_versions(json.loads(record[messages.VERSIONS]))
        self.run_id, self.run_format = record[messages.RUN_ID], record[messages.RUN_FORMAT]
        if not re.fullmatch(r"[0-9a-f]{16,64}", self.run_id):
            raise InputError("The run id is not hexadecimal.")
        settings = Settings.from_flat(json.loads(record[messages.SETTINGS]), reset_inactive=True)
        if not options.is_simulated:
            self.settings = options.override_settings(settings)
        elif options.num_partitions is None:
            raise InputError('node config: data is missing. Give the node its file: data="PATH".')
        else:
            self.settings = settings.with_node_count(options.num_partitions)

    @cached_property
    def dataset(self) -> Dataset:
        return self.components.dataset or create_dataset(self.settings.data)

    @cached_property
    def topology(self) -> Topology:
        return load_topology(self.settings.channel, self.components.links)

    @cached_property
    def models(self) -> ModelPool:
        spec = ModelSpec.model_validate_json(self._spec_text or "")
        if spec.model not in BUILTIN_MODELS:
            self._options.check_plugin_allowed("model", spec.model)
        if spec.task.name not in BUILTIN_TASKS:
            self._options.check_plugin_allowed("task", spec.task.name)
        return ModelPool(spec, self.settings.backend, self.components)

    @cached_property
    def uplink(self) -> Uplink:
        return Uplink(
            self.topology,
            periods=list(self.models.periods.values()),
            seed=self.settings.seed,
            uplink=self.settings.channel.uplink,
        )

    def _check_versions(self, server_versions: dict[str, str]) -> None:
        """Each entry is a library's release, or the digest of a plugin under `key=name`."""
        for component, expected in server_versions.items():
            key, is_plugin, name = component.partition("=")
            if is_plugin:
                self._options.check_plugin_allowed(key, name)
                actual = compute_plugin_digest(key, name)
            else:
                actual = messages.get_protocol_versions().get(component, "absent")
            if actual != expected:
                raise InputError(
                    f"Version mismatch: {component} is {actual} on this node and {expected} on the "
                    "server. Install the same on both."
                )
