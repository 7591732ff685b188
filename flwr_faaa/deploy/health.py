"""A node's state as its server sees it. Health checks call this often, so it imports no Flower."""

import httpx

from flwr_faaa.deploy.access_control import NODE_STATE_PATH, NOT_ADMITTED, ONLINE
from flwr_faaa.deploy.certificates import compute_key_fingerprint, derive_public_key
from flwr_faaa.deploy.directories import LOOPBACK, NodeDirectory, NotRunningError
from flwr_faaa.errors import InputError, RunTimeoutError


def fetch_node_state(directory: NodeDirectory) -> str:
    """`ONLINE` or `OFFLINE`.

    Raises:
        RunTimeoutError: The server does not respond.
        InputError: The server's certificate is wrong, or it does not admit this node's key.
    """
    server = directory.read_settings()["server"]
    fingerprint = compute_key_fingerprint(derive_public_key(directory.key))
    url = f"https://{server}{NODE_STATE_PATH}{fingerprint}"
    try:
        response = httpx.get(url, verify=directory.create_ssl_context())
    except httpx.TransportError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise InputError(
                f"The certificate of {server} does not match {directory.authority}: {error}. "
                "Both directories must come from one `flwr-faaa deploy init`, with this --host."
            ) from error
        raise RunTimeoutError(f"{server}: {str(error) or type(error).__name__}") from error
    if response.status_code == httpx.codes.NOT_FOUND:
        raise InputError(f"{server} is not a `flwr-faaa deploy server` of this release.")
    if not response.is_success:
        raise RunTimeoutError(f"{server}: HTTP status {response.status_code}")
    if response.text == NOT_ADMITTED:
        raise InputError(
            f"{server} does not admit {directory.key}: the node was revoked, or never added. "
            "The operator can admit it with `flwr-faaa deploy add`."
        )
    return response.text


def get_node_status(directory: NodeDirectory) -> str:
    """One line about a node that is running, admitted and online; for any other, an error."""
    server = directory.read_settings()["server"]
    try:
        state = fetch_node_state(directory)
    except RunTimeoutError as error:
        _check_running(directory)
        raise RunTimeoutError(f"The node is running, but cannot reach {error}") from error
    _check_running(directory)
    if state != ONLINE:
        raise RunTimeoutError(f"The node is running, but {server} lists it as {state}.")
    return f"The node is running, and {server} lists it as online."


def _check_running(directory: NodeDirectory) -> None:
    try:
        httpx.get(f"http://{LOOPBACK}:{directory.read_endpoint()['port']}/health", trust_env=False)
    except httpx.TransportError as error:
        raise NotRunningError(directory) from error
