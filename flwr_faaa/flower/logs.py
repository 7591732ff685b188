"""Silencing Flower's progress messages for one thread, without changing its logger's level."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_suppressed = ContextVar("is_suppressed", default=False)


def _filter_record(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or not _is_suppressed.get()


@contextmanager
def suppress_info_logs() -> Iterator[None]:
    """Within this context, and for this thread only, Flower logs nothing below a warning."""
    logging.getLogger("flwr").addFilter(_filter_record)
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)
