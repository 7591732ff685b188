"""Teleporting (|0⟩ + e^{iφ}|1⟩)/√2 and measuring it along an axis of the equator.

Both functions return, for each state, how many of its copies were found along the axis.
"""

import numpy as np


def sample_analytic_counts(
    phases: np.ndarray,
    axes: np.ndarray,
    copies: np.ndarray,
    rng: np.random.Generator,
    contrast: float,
) -> np.ndarray:
    """Draw the counts from their exact distribution."""
    return rng.binomial(copies, (1 + contrast * np.cos(phases - axes)) / 2)


def sample_aer_counts(
    phases: np.ndarray,
    axes: np.ndarray,
    copies: np.ndarray,
    rng: np.random.Generator,
    contrast: float,
) -> np.ndarray:
    """Run the three-qubit circuit, with the Bell measurement deferred, on Aer."""
    from qiskit.circuit import Parameter, QuantumCircuit
    from qiskit_aer import AerSimulator
    from qiskit_aer.noise import depolarizing_error

    phase, axis = Parameter("phase"), Parameter("axis")
    circuit = QuantumCircuit(3, 1)
    circuit.h([0, 1])
    circuit.p(phase, 0)
    circuit.cx(1, 2)
    # A noise model would also apply the error to the Bell measurement's CX.
    circuit.append(depolarizing_error(1 - contrast, 2), [1, 2])
    circuit.cx(0, 1)
    circuit.h(0)
    circuit.cx(1, 2)
    circuit.cz(0, 2)
    circuit.p(-axis, 2)
    circuit.h(2)
    circuit.measure(2, 0)

    simulator = AerSimulator(method="density_matrix", max_parallel_threads=1)
    counts = np.zeros(len(phases), dtype=np.int64)
    for shots in np.unique(copies):
        indices = np.flatnonzero(copies == shots)
        result = simulator.run(
            circuit,
            parameter_binds=[{phase: phases[indices].tolist(), axis: axes[indices].tolist()}],
            shots=int(shots),
            seed_simulator=int(rng.integers(2**31)),
        ).result()
        counts[indices] = [result.get_counts(i).get("0", 0) for i in range(len(indices))]
    return counts
