"""Exact simulation: `ir` compiles a circuit to Pauli rotations, which a device's kernels run."""


def preload() -> None:
    """Load the compiled CPU kernel. Starts no thread and opens no GPU, so the process can fork."""
    from flwr_faaa.engine.cpu.simulation_kernel import get_simulation_kernel

    get_simulation_kernel()
