"""Flower's ClientApp around `QuantumClient`."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from flwr_faaa.app import messages
from flwr_faaa.app.client.client import QuantumClient
from flwr_faaa.app.client.job import Job
from flwr_faaa.app.client.node import NodeContext
from flwr_faaa.app.client.options import NodeOptions
from flwr_faaa.app.components import Components
from flwr_faaa.channel.base import LinkUnavailableError
from flwr_faaa.errors import FaaaError, RunTimeoutError
from flwr_faaa.flower.internals import ErrorCode

_JOB_KEYS = (messages.SETTINGS, messages.SPEC, messages.VERSIONS, messages.RUN_ID)


def create_client_app(components: Components | None = None) -> ClientApp:
    """A ClientApp with its own caches, which uses `components` in place of their settings."""
    nodes, app = _NodeCache(components or Components()), ClientApp()
    app.query()(partial(_handle_message, nodes, QuantumClient.query))
    app.train()(partial(_handle_message, nodes, QuantumClient.train))
    app.evaluate()(partial(_handle_message, nodes, QuantumClient.evaluate))
    return app


class _NodeCache:
    """The nodes of the latest job. Simulated nodes share one `Job`, and so its data and model."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._latest: tuple[tuple, dict[Any, Job], dict[tuple, NodeContext]] = (), {}, {}
        self._options: dict[tuple, NodeOptions] = {}

    def __reduce__(self) -> tuple:
        """Ray pickles the app with each message, so an actor must keep the cache itself."""
        return _get_actor_cache, (self._components,)

    def get_node(self, record: Mapping[str, Any], context: Context) -> NodeContext:
        job_key = (context.run_id, *map(record.get, _JOB_KEYS))
        if job_key != self._latest[0]:
            self._latest = job_key, {}, {}
        _, jobs, nodes = self._latest
        node_key = tuple(context.node_config.items())
        if node_key not in nodes:
            if node_key not in self._options:
                self._options[node_key] = NodeOptions.parse(context.node_config, "node config")
            options = self._options[node_key]
            owner = None if options.is_simulated else node_key
            if owner not in jobs:
                jobs[owner] = Job(record, options, self._components)
            nodes[node_key] = NodeContext(jobs[owner], options)
        return nodes[node_key]


def _get_actor_cache(components: Components) -> _NodeCache:
    return _get_default_cache() if components == Components() else _NodeCache(components)


@cache
def _get_default_cache() -> _NodeCache:
    return _NodeCache(Components())


def _handle_message(
    nodes: _NodeCache,
    handler: Callable[[QuantumClient], RecordDict],
    message: Message,
    context: Context,
) -> Message:
    """Reply with the handler's result, or with an expected error's message and no traceback."""
    try:
        node = nodes.get_node(message.content[messages.JOB], context)
        return Message(handler(QuantumClient(node, message.content)), reply_to=message)
    except LinkUnavailableError as error:
        return Message(Error(messages.LINK_ERROR_CODE, str(error)), reply_to=message)
    except RunTimeoutError as error:
        return Message(Error(messages.TIMEOUT_ERROR_CODE, str(error)), reply_to=message)
    except FaaaError as error:
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)
