"""The threads of NumPy's and SciPy's BLAS libraries.

Idle BLAS threads spin. Between small products they take the cores from the engine's threads and
from each other, and beside another busy process each product waits for a descheduled thread.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from threading import Lock

from threadpoolctl import threadpool_limits

_lock = Lock()
_limits = ExitStack()
_scope_count = 0


@contextmanager
def limit_blas_threads(*, include_scipy: bool) -> Iterator[None]:
    """One BLAS thread, in the whole process, until the last overlapping scope has ended.

    Args:
        include_scipy: Import SciPy's BLAS first, since a limit covers only loaded libraries.
    """
    global _scope_count
    if include_scipy:
        import_module("scipy.linalg")
    with _lock:
        _limits.enter_context(threadpool_limits(1, "blas"))
        _scope_count += 1
    try:
        yield
    finally:
        with _lock:
            _scope_count -= 1
            if not _scope_count:
                _limits.close()
