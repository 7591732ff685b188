"""Calls to Qiskit Runtime, with retries and with the account removed from every message."""

import logging
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qiskit.providers import BackendV2
from qiskit.providers.exceptions import QiskitBackendNotFoundError
from qiskit_ibm_runtime import QiskitRuntimeService
from qiskit_ibm_runtime.api.exceptions import RequestsApiError

from flwr_faaa.errors import FaaaError, InputError, JobFailedError, RunTimeoutError

RETRY_TIMEOUT_SECONDS = 60.0
INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_MAX_MESSAGE_LENGTH = 1000
_TRANSIENT_STATUSES = (-1, 408, 429)  # Runtime uses -1 where there was no response
_CRN_PATTERN = re.compile(r"crn(:|%3A)[^\s\"']+", re.IGNORECASE)

logger = logging.getLogger(__name__)


def iterate_with_backoff(timeout: float) -> Iterator[None]:
    """Yield at once, and then after exponentially growing delays until `timeout` seconds pass."""
    deadline, delay = time.monotonic() + timeout, INITIAL_BACKOFF_SECONDS
    yield
    while (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(delay, remaining))
        delay = min(1.5 * delay, _MAX_BACKOFF_SECONDS)
        yield


class RuntimeClient:
    """A connection to the account's service, as `service`, and to one `device`.

    Args:
        device_name: The name of the device, such as `ibm_torino`.
    """

    def __init__(self, device_name: str) -> None:
        self._secrets = {os.environ.get(f"QISKIT_IBM_{key}") for key in ("TOKEN", "INSTANCE")}
        try:
            self.service = self.call(f"Connecting to {device_name}", QiskitRuntimeService)
        except JobFailedError as error:
            raise InputError(
                f"{error} Set QISKIT_IBM_TOKEN and QISKIT_IBM_INSTANCE, or save an account with "
                "QiskitRuntimeService.save_account."
            ) from None
        account = self.service.active_account() or {}
        self._secrets |= {account.get("token"), account.get("instance")}
        self.device = self.call(f"Loading {device_name}", lambda: self._load_device(device_name))

    def call[T](self, action: str, function: Callable[[], T], timeout: float | None = None) -> T:
        """Return `function()`, calling it again after rate limits, server and network errors.

        Args:
            action: What `function` does, as the subject of an error message.
            function: Calls Runtime. It must be safe to repeat.
            timeout: Seconds for which to retry; by default `RETRY_TIMEOUT_SECONDS`.

        Raises:
            RunTimeoutError: The transient errors lasted longer than `timeout`.
            JobFailedError: Runtime raised any other error.
        """
        timeout = RETRY_TIMEOUT_SECONDS if timeout is None else timeout
        for _ in iterate_with_backoff(timeout):
            try:
                with self._redact_output():
                    return function()
            except FaaaError:
                raise
            except Exception as error:
                cause = _find_http_error(error) or error
                reason = self._redact(str(getattr(cause, "message", None) or repr(cause)))
                is_transient = isinstance(cause, RequestsApiError) and (
                    cause.status_code in _TRANSIENT_STATUSES or cause.status_code >= 500
                )
            # Raised outside the handler, so that the unredacted error is not its context.
            if not is_transient:
                raise JobFailedError(f"{action} failed: {reason}.")
        raise RunTimeoutError(f"{action} failed for {timeout:g} s: {reason}.")

    def _redact(self, text: str) -> str:
        """`text` on one line, without the account's token, instance name or CRN."""
        text = _CRN_PATTERN.sub("[redacted]", text)
        for secret in filter(None, self._secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[redacted]", text)
        return " ".join(text.split())[:_MAX_MESSAGE_LENGTH].rstrip(".")

    def _load_device(self, name: str) -> BackendV2:
        try:
            device = self.service.backend(name)
        except QiskitBackendNotFoundError:
            names = sorted(device.name for device in self.service.backends())
            if names and name not in names:
                raise InputError(
                    f"This account has no {name}. Choose from: {', '.join(names)}"
                ) from None
            # Runtime reports a failed request for the list of devices as an empty list.
            raise RequestsApiError("the service lists no device for this account") from None
        _ = device.target  # fetches the calibration, which the device then caches
        return device

    @contextmanager
    def _redact_output(self) -> Iterator[None]:
        """Runtime's warnings and log records can contain the CRN."""

        def redact_record(record: logging.LogRecord) -> bool:
            record.msg, record.args = self._redact(record.getMessage()), None
            return True

        handlers = list(logging.getLogger("qiskit_ibm_runtime").handlers)
        for handler in handlers:
            handler.addFilter(redact_record)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: logger.warning(
                    "Qiskit Runtime: %s.", self._redact(str(message))
                )
                yield
        finally:
            for handler in handlers:
                handler.removeFilter(redact_record)


def _find_http_error(error: BaseException | None) -> RequestsApiError | None:
    """Runtime wraps most HTTP errors in other classes, which lack the status code."""
    while error is not None and not isinstance(error, RequestsApiError):
        error = error.__context__
    return error
