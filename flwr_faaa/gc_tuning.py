"""Python's garbage collector, in the processes that we own. A user's process is left as it is."""

import atexit
import gc


def tune_garbage_collector() -> None:
    """Scans of our libraries' lasting objects, also at exit, would take a fifth of a short run."""
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)
