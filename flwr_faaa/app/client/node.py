"""One node's part in a run: its rows, its secret and its back end."""

import hashlib
import json
from functools import cached_property
from logging import ERROR
from pathlib import Path

import numpy as np
from flwr.common import log

from flwr_faaa.app.client.job import Job
from flwr_faaa.app.client.options import NodeOptions
from flwr_faaa.app.client.secrets import derive_run_secret, get_secret_path
from flwr_faaa.app.model_pool import is_backend_paid
from flwr_faaa.channel.format_1 import format_links
from flwr_faaa.data import Shard, load_site
from flwr_faaa.errors import InputError
from flwr_faaa.models.options import TrainingOptions
from flwr_faaa.privacy.ledger import PrivacyLedger
from flwr_faaa.privacy.splitting import load_private_site


class NodeContext:
    """Everything here follows from `job` and `options`, so a restarted node loses nothing."""

    def __init__(self, job: Job, options: NodeOptions) -> None:
        self.job, self.options, self.settings = job, options, job.settings
        self.index = options.partition_id
        backend_options = job.settings.backend
        self.backend = backend_options.select_backend(
            backend_options.get_backend_name(self.index), self.index
        )

    @cached_property
    def is_paid(self) -> bool:
        given = self.job.components.backend
        return is_backend_paid(self.backend.name, self.settings.backend, given)

    @cached_property
    def shard(self) -> Shard:
        return self._load_simulated_shard() if self.options.is_simulated else self._load_own_shard()

    def get_output_offset(self, options: TrainingOptions) -> np.ndarray:
        """What the node adds to the model's outputs while it trains with `options`."""
        class_counts = self.shard.train.class_counts
        return self.job.models.get_output_offset(class_counts, bool(options.correct_skew))

    @cached_property
    def personal_offset(self) -> np.ndarray:
        """What the node adds to the outputs of its personal and local-only models."""
        return self.get_output_offset(self.settings.training.resolve_personal_options())

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the node's rows or link. With a secret, it reveals nothing about either."""
        has_salt = self.options.secret_file or self.job.run_format > 1
        rows = self._compute_row_digest(self.secret if has_salt else b"")
        held_out = self.shard.held_out.fingerprint().encode()
        return hashlib.sha256(rows + held_out + self._describe_links()).hexdigest()

    @cached_property
    def privacy_ledger(self) -> PrivacyLedger:
        options = self.options
        if options.is_simulated:
            return PrivacyLedger(None, options.privacy_limits)
        directory = options.state_directory or get_secret_path().with_name(f"node-{self.index}")
        return PrivacyLedger(Path(directory).expanduser(), options.privacy_limits)

    def check_unchanged(self, fingerprint: object) -> None:
        """A real node reads its files for each message, so they could change within a run."""
        if not self.options.is_simulated and fingerprint != self.fingerprint:
            raise InputError(
                "Node fingerprint mismatch: the data or links file changed after the run started."
            )

    def create_secret_rng(self, start: np.ndarray, trained: np.ndarray) -> np.random.Generator:
        """Noise for this very update: the same noise on two would cancel in their difference."""
        scale = json.dumps(self.settings.training.pegasos_mask)
        digest = hashlib.sha256(self._noise_key + scale.encode())
        digest.update(start)
        digest.update(trained)
        return np.random.default_rng(list(digest.digest()))

    def get_ledger_directory(self, run_ledger: str) -> Path:
        """Where paid jobs are recorded: a simulation's `run_ledger`, or the node's own disk."""
        if self.options.is_simulated:
            return Path(run_ledger)
        return Path(self.options.ledger_directory).expanduser() / self.job.run_id

    @cached_property
    def secret(self) -> bytes:
        """Empty in a simulation without privacy, where the seed alone must fix the result."""
        if self.options.secret_file:
            return Path(self.options.secret_file).expanduser().read_bytes()
        if self.options.is_simulated and not self.settings.privacy.is_enabled:
            return b""
        return self.job.components.secret or derive_run_secret(self.job.run_id)

    @cached_property
    def _noise_key(self) -> bytes:
        return self._compute_row_digest(self.secret)

    def _compute_row_digest(self, salt: bytes) -> bytes:
        return hashlib.sha256(salt + self.shard.train.fingerprint().encode()).digest()

    def _describe_links(self) -> bytes:
        if self.job.run_format == 1:
            return format_links(self.settings.channel).encode()
        return self.job.topology.compute_digest().encode()

    def _load_simulated_shard(self) -> Shard:
        client_count = self.job.dataset.count_clients()
        if client_count != self.options.num_partitions:
            raise InputError(
                f"The data has {client_count} clients and the simulation "
                f"{self.options.num_partitions} nodes. Add --federation-config "
                f"'num-supernodes={client_count}'."
            )
        return self.job.dataset.load_shard(self.index)

    def _load_own_shard(self) -> Shard:
        try:
            if self.settings.data.is_plugin:
                shard = self.job.dataset.load_shard(self.index % self.job.dataset.count_clients())
            elif self.settings.privacy.is_enabled and not self.settings.is_release_0_1_privacy:
                shard = load_private_site(self.settings.data)
            else:
                shard = load_site(self.settings.data.data, self.settings.data)
        except InputError as error:
            # A reader's error can quote a cell, which must not leave the node.
            log(ERROR, "%s", error)
            raise InputError("Its data file cannot be used; the node's own log says why.") from None
        # Copies of a row hide nothing, so only distinct rows count.
        if len(np.unique(shard.train.digests)) < self.options.min_rows:
            raise InputError(
                f"It has fewer distinct training rows than its min-rows = {self.options.min_rows}. "
                "A model that is trained on so few rows reveals them."
            )
        return shard
