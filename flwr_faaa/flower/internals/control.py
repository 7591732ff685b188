"""Clients of the Control API, which manages runs, and of the Runtime API's task queue."""

import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import httpx
from flwr.common.constant import Status
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

CLIENT_APP_TASK, SERVER_APP_TASK = TaskType.CLIENT_APP, TaskType.SERVER_APP

_ACQUIRE_TASK_METHOD = "/flwr.proto.Runtime/AcquireTask"


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended: `state` is `completed`, `failed` or `stopped`."""

    state: str
    reason: str


def to_run_outcome(status: Any) -> RunOutcome | None:
    """The outcome in Flower's `RunStatus`, or None if the run has not finished."""
    if status.status != Status.FINISHED:
        return None
    reason = status.details.removeprefix("ServerApp failed with exception: ")
    return RunOutcome(status.sub_status, reason)


class ControlClient:
    """The Control API at `url`, with `headers` on every request."""

    def __init__(self, url: str, headers: dict[str, str], ssl_context: ssl.SSLContext) -> None:
        self._headers = headers
        self._api = ControlHttpClient(url, interceptors=[self], verify=ssl_context)

    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        context.request.headers.update(self._headers)
        return call_next(context)

    def close(self) -> None:
        self._api.close()

    def start_run(self, fab: bytes, overrides: Mapping[str, Any] | None = None) -> int:
        """Run a bundle, with `overrides` of its run config, and return the run's id."""
        request = control_pb2.StartRunRequest(
            fab=Fab(hash_str=sha256(fab).hexdigest(), content=fab),
            override_config=user_config_to_proto(dict(overrides or {})),
        )
        return self._api.StartRun(request).run_id

    def stop_run(self, run_id: int) -> None:
        self._api.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def stream_log(self, run_id: int) -> Iterator[str]:
        """The lines of a run's log, from its start until the run ends."""
        for entry in self._api.StreamLogs(control_pb2.StreamLogsRequest(run_id=run_id)):
            yield from entry.log_output.splitlines(keepends=True)

    def get_outcomes(self) -> dict[int, RunOutcome | None]:
        """The outcome of each run by id; None for a run in progress."""
        runs = self._api.ListRuns(control_pb2.ListRunsRequest()).run_dict
        return {run_id: to_run_outcome(run.status) for run_id, run in runs.items()}

    def list_unfinished_runs(self) -> list[int]:
        return [run_id for run_id, outcome in self.get_outcomes().items() if outcome is None]

    def get_online_flags(self) -> dict[str, bool]:
        """Whether each admitted node is online, by name."""
        nodes = self._api.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        admitted = [node for node in nodes if node.status != NodeStatus.UNREGISTERED]
        return dict(sorted((node.name, node.status == NodeStatus.ONLINE) for node in admitted))


@dataclass(frozen=True)
class Task:
    """A run on a server, or one message on a node. `token` authenticates its worker."""

    run_id: int
    token: str


class TaskQueueClient:
    """The tasks of `task_type` at `address`; with an `authority` certificate, over TLS.

    `secret` signs each request. Every other method of the Runtime API needs a task's token.
    """

    def __init__(
        self, address: str, task_type: str, secret: bytes, authority: bytes | None = None
    ) -> None:
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods=[_ACQUIRE_TASK_METHOD]
        )
        self._api = RuntimeHttpClient.from_server_address(
            address, not authority, authority, [signer]
        )
        self._request = AcquireTaskRequest(supported_task_types=[task_type])

    def close(self) -> None:
        self._api.close()

    def acquire_task(self) -> Task | None:
        """The next task that has no worker, if any."""
        response = self._api.AcquireTask(self._request)
        return Task(response.task.run_id, response.token) if response.token else None
