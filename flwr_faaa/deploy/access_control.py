"""Which clients may reach which of the SuperLink's APIs.

Flower serves all of them on one port, and lets anyone who reaches it submit a run.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hmac import compare_digest

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

OPERATOR_HEADER = "flwr-faaa-operator"
NODE_STATE_PATH = "/node-state/"
ONLINE, OFFLINE, NOT_ADMITTED = "online", "offline", "not admitted"

_PUBLIC_PATH_PATTERN = re.compile(r"/health|/v1/fleet/[a-z-]+")
_WORKER_PATH_PATTERN = re.compile(r"/v1/runtime/[a-z-]+")


@dataclass(frozen=True)
class AccessControlMiddleware:
    """ASGI middleware that forwards only the requests on an allowlist.

    The Fleet API is open on every port, as Flower checks each node's key. So is the state of a
    node, to whoever knows the fingerprint of its key.

    Attributes:
        app: The SuperLink.
        private_listener: A loopback host and port. It adds the Runtime API for the workers, and
            every other API for requests that carry `token`.
        token: The operator's secret.
        get_node_states: Returns `ONLINE` or `OFFLINE` for each admitted key's fingerprint.
    """

    app: ASGIApp
    private_listener: tuple[str, int]
    token: str
    get_node_states: Callable[[], Mapping[str, str]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._select_handler(scope)(scope, receive, send)

    def _select_handler(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan" or _PUBLIC_PATH_PATTERN.fullmatch(scope["path"]):
            return self.app
        if scope["path"].startswith(NODE_STATE_PATH):
            fingerprint = scope["path"].removeprefix(NODE_STATE_PATH)
            return PlainTextResponse(self.get_node_states().get(fingerprint, NOT_ADMITTED))
        token = dict(scope["headers"]).get(OPERATOR_HEADER.encode(), b"")
        is_operator = compare_digest(token, self.token.encode())
        is_private = tuple(scope["server"]) == self.private_listener
        if is_private and (is_operator or _WORKER_PATH_PATTERN.fullmatch(scope["path"])):
            return self.app
        return PlainTextResponse("Not found", status_code=404)
