"""Pegasos's descent on the hinge loss, with the fidelity kernel.

The kernel model Σ αᵢ yᵢ (|⟨ψᵢ|ψ⟩|² + 1) equals ⟨ψ|W|ψ⟩ + b with W = Σ αᵢ yᵢ |ψᵢ⟩⟨ψᵢ|, and
operators average linearly. A Hermitian W is stored as the real matrix Re W + Im W.
"""

from collections.abc import Iterable

import numpy as np

from flwr_faaa.models.context import BatchIndex

_MAX_KERNEL_ROWS = 2048
_PANEL_WIDTH = 128


def compute_expectations(operators: np.ndarray, states: np.ndarray) -> np.ndarray:
    """⟨ψ|W|ψ⟩, of shape (rows, operators), for states of shape (rows, dimension)."""
    operators, states = _trim_padding(operators, states)
    if np.iscomplexobj(states):
        values = np.einsum("crj,rj->rc", states.conj() @ operators, states)
        return values.real - values.imag
    # A real state sees only W + Wᵀ, so the panels below the diagonal give it in half the time.
    values = np.zeros((len(states), len(operators)))
    for first in range(0, states.shape[1], _PANEL_WIDTH):
        columns = slice(first, first + _PANEL_WIDTH)
        panel = operators[:, first:, columns].copy()
        panel[:, _PANEL_WIDTH:] += operators[:, columns, columns.stop :].swapaxes(1, 2)
        values += np.einsum("crj,rj->rc", states[:, first:] @ panel, states[:, columns])
    return values


def _trim_padding(operators: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views without the trailing amplitudes that are zero in all states."""
    size = states.shape[1]
    while size > _PANEL_WIDTH and not states[:, size - _PANEL_WIDTH // 4 : size].any():
        size -= _PANEL_WIDTH // 4
    return operators[:, :size, :size], states[:, :size]


class _OperatorForm:
    """Each step changes the operators: its cost does not depend on the rows outside the batch."""

    def __init__(self, operators: np.ndarray, biases: np.ndarray, states: np.ndarray) -> None:
        self.operators, self.biases, self.states = operators, biases, states

    def compute_margins(self, rows: BatchIndex) -> np.ndarray:
        return compute_expectations(self.operators, self.states[rows]) + self.biases

    def compute_squared_norms(self) -> np.ndarray:
        return np.einsum("cij,cij->c", self.operators, self.operators) + self.biases**2

    def rescale(self, factors: np.ndarray) -> None:
        self.operators *= factors[:, None, None]
        self.biases *= factors

    def add_rows(self, rows: BatchIndex, change: np.ndarray) -> None:
        operators, batch = _trim_padding(self.operators, self.states[rows])
        outer = (batch.T * change.T[:, None, :]) @ batch.conj()
        operators += outer.real
        if np.iscomplexobj(outer):
            operators += outer.imag
        self.biases += change.sum(axis=0)


class _KernelForm:
    """Each step changes the rows' margins: its cost does not depend on the qubits."""

    def __init__(self, start: _OperatorForm) -> None:
        self._kernel = np.abs(start.states @ start.states.conj().T) ** 2 + 1
        self._margins, self._squared_norms = (
            start.compute_margins(slice(None)),
            start.compute_squared_norms(),
        )

    def compute_margins(self, rows: BatchIndex) -> np.ndarray:
        return self._margins[rows]

    def compute_squared_norms(self) -> np.ndarray:
        return self._squared_norms

    def rescale(self, factors: np.ndarray) -> None:
        self._margins *= factors
        self._squared_norms *= factors**2

    def add_rows(self, rows: BatchIndex, change: np.ndarray) -> None:
        shift = self._kernel[rows].T @ change
        self._squared_norms += (change * (2 * self._margins[rows] + shift[rows])).sum(axis=0)
        self._margins += shift


def run_pegasos_steps(
    operators: np.ndarray,
    biases: np.ndarray,
    states: np.ndarray,
    signs: np.ndarray,
    batches: Iterable[BatchIndex],
    regularization: float,
    first_step: int = 1,
) -> np.ndarray:
    """Take a Pegasos step per batch, in place, and return each row's coefficient in the change.

    `signs` has a column of ±1 per operator. Steps are 1/(λt) and the radius is 1/√λ, as in
    Shalev-Shwartz et al.
    """
    start = _OperatorForm(operators, biases, states)
    uses_kernel = len(states) <= min(_MAX_KERNEL_ROWS, 2 * states.shape[1] ** 2)
    form = _KernelForm(start) if uses_kernel else start
    coefficients, total_scale = np.zeros(signs.shape), np.ones(len(biases))

    def rescale(factors: np.ndarray) -> None:
        form.rescale(factors)
        coefficients[:] *= factors
        total_scale[:] *= factors

    for step, rows in enumerate(batches, first_step):
        violated = signs[rows] * form.compute_margins(rows) < 1
        rescale(np.full(len(biases), 1 - 1 / step))
        if violated.any():
            change = violated * signs[rows] / (regularization * step * len(violated))
            form.add_rows(rows, change)
            coefficients[rows] += change
        excess = regularization * form.compute_squared_norms()
        if excess.max() > 1:
            rescale(1 / np.sqrt(np.maximum(excess, 1)))
    if uses_kernel:
        start.rescale(total_scale)
        support = np.flatnonzero(coefficients.any(axis=1))
        start.add_rows(support, coefficients[support])
    return coefficients
