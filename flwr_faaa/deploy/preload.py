"""Importing this loads what a message needs. It starts no thread, so the process can then fork."""

import gc
from importlib import import_module

from flwr_faaa.engine import preload

for name in (
    "flwr_faaa.app.client",
    "flwr_faaa.deploy.client_worker",
    "flwr_faaa.flower.internals.supernode",
    "qiskit_machine_learning.optimizers",
):
    import_module(name)
preload()
# A collection in a fork would walk, and so copy, every page of these modules.
gc.freeze()
