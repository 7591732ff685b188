"""Worker processes that are forked with their modules loaded, and that exit with their launcher.

Flower's own executor starts a new interpreter for each task, which spends seconds on imports, and
leaves the process behind when the SuperLink is killed.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess

import numpy as np

from flwr_faaa.flower.internals import update_console_handler


class WorkerPool:
    """Starts a process for each task. Creating the pool blocks until it has imported `modules`."""

    def __init__(self, *modules: str) -> None:
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        multiprocessing.set_start_method("forkserver" if can_fork else "spawn", force=True)
        multiprocessing.set_forkserver_preload(["flwr_faaa.cli", __name__, *modules])
        self.start_worker(import_module, modules[-1]).join()

    def start_worker(self, target: Callable[..., object], *arguments: object) -> BaseProcess:
        """Call `target(*arguments)` in a new process."""
        worker = multiprocessing.Process(target=_run_worker, args=(target, *arguments))
        worker.start()
        return worker

    def stop_workers(self, grace_seconds: float = 0.0) -> None:
        """Kill every worker; with `grace_seconds`, that long after an interrupt."""
        for worker in multiprocessing.active_children():
            if grace_seconds and worker.pid:
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, signal.SIGINT)
                worker.join(grace_seconds)
            worker.kill()
            worker.join()


def _run_worker(target: Callable[..., object], *arguments: object) -> None:
    if os.name == "posix":
        os.setsid()  # Ctrl-C then reaches only the launcher, which decides how a worker ends
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    update_console_handler(timestamps=True, colored=False)
    # Every fork inherits one state of this generator, from which Flower's mods draw privacy noise.
    np.random.seed()  # noqa: NPY002
    with suppress(KeyboardInterrupt):
        target(*arguments)


def _exit_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)
