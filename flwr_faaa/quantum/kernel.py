"""The fidelity kernel |⟨ψ(x)|ψ(y)⟩|² for Qiskit Machine Learning and scikit-learn."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit_machine_learning.kernels import BaseKernel

from flwr_faaa.engine.base import Device, DeviceOptions, Precision
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.resources import require_memory
from flwr_faaa.quantum.fidelities import ComputeUncompute, StateOverlaps
from flwr_faaa.quantum.validation import (
    ShapeError,
    to_float_array,
    validate_input_shape,
    validate_shots,
)


class FastFidelityKernel(BaseKernel):
    """A quantum kernel for `QSVC`, `QSVR`, `PegasosQSVC` and scikit-learn's `kernel=` arguments.

    The matrix is computed in blocks, so memory beyond the result does not grow with the rows.

    Args:
        feature_map: A circuit without measurements. Its parameters, in order, are the features.
        shots: Return binomial frequencies, as that many compute-uncompute measurements give.
        seed: Makes the sequence of samples reproducible.
        enforce_psd: With `shots` or `noise_model`, project a symmetric matrix to the nearest
            positive semidefinite one. An exact matrix already is.
        device: "cpu", "cuda", or "auto", which uses a GPU where that is faster.
        precision: "float64" or "float32", for states on a GPU. Results are always float64.
        noise_model: An Aer `NoiseModel`. Each entry is then the exact probability of 0…0 after the
            noisy circuit U(y)†U(x). A symmetric matrix keeps 1 on its diagonal.
        pass_manager: Transpiles that circuit to the gates that `noise_model` names.
    """

    def __init__(
        self,
        *,
        feature_map: QuantumCircuit,
        shots: int | None = None,
        seed: int | np.random.SeedSequence | None = None,
        enforce_psd: bool = True,
        device: Device = "auto",
        precision: Precision = "float64",
        noise_model: Any = None,
        pass_manager: Any = None,
    ) -> None:
        super().__init__(feature_map=feature_map, enforce_psd=enforce_psd)
        validate_shots(shots)
        self._shots, self._rng = shots, np.random.default_rng(seed)
        self._device_options = DeviceOptions(device, precision)
        self._noise_model, self._pass_manager = noise_model, pass_manager
        self._source  # noqa: B018  # rejects a circuit that cannot run

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_source"}

    def __call__(self, x_vec: ArrayLike, y_vec: ArrayLike | None = None) -> Any:
        """`evaluate`, but a scalar for two single rows, as `pairwise_kernels` requires."""
        matrix = self.evaluate(x_vec, y_vec)
        return matrix[0, 0] if np.ndim(x_vec) == np.ndim(y_vec) == 1 else matrix  # type: ignore[arg-type]

    def evaluate(self, x_vec: ArrayLike, y_vec: ArrayLike | None = None) -> np.ndarray:
        """The kernel matrix, of shape (rows of `x_vec`, rows of `y_vec`).

        Args:
            x_vec: Shape (rows, features), or (features,) for one row.
            y_vec: Likewise; `x_vec` by default.
        """
        x = self._to_rows(x_vec)
        y = x if y_vec is None else self._to_rows(y_vec)
        is_symmetric = y is x or np.array_equal(x, y)
        is_exact = self._shots is None and self._noise_model is None
        is_projected = is_symmetric and self._enforce_psd and not is_exact
        require_memory(
            (40 if is_projected else 8) * len(x) * len(y),
            f"A kernel matrix of {len(x):,} × {len(y):,}",
        )
        matrix = np.empty((len(x), len(y)))
        for rows, columns, block in self._source.iterate_blocks(x, y, is_symmetric):
            if self._shots is not None:
                block = self._rng.binomial(self._shots, block.clip(0, 1)) / self._shots
                if is_symmetric and rows == columns:
                    block = np.triu(block) + np.triu(block, 1).T
            matrix[rows, columns] = block
            if is_symmetric and rows != columns:
                matrix[columns, rows] = block.T
        if is_symmetric:
            np.fill_diagonal(matrix, 1.0)
        return self._make_psd(matrix) if is_projected else matrix

    @cached_property
    def _source(self) -> StateOverlaps | ComputeUncompute:
        if self._noise_model is None:
            return StateOverlaps(self._feature_map, self._device_options)
        return ComputeUncompute(
            self._feature_map, self._device_options, self._noise_model, self._pass_manager
        )

    def _to_rows(self, values: ArrayLike) -> np.ndarray:
        rows = np.atleast_2d(to_float_array(values))
        if rows.ndim > 2:
            raise ShapeError(f"The inputs must have 1 or 2 dimensions, not the shape {rows.shape}.")
        validate_input_shape(rows.shape, self._num_features)
        if not np.isfinite(rows).all():  # a block would report the index within itself
            raise_non_finite_error(rows, np.empty(0))
        return rows

    def _make_psd(self, kernel_matrix: np.ndarray) -> np.ndarray:
        eigenvalues, eigenvectors = np.linalg.eigh(kernel_matrix)
        eigenvectors *= np.sqrt(np.maximum(eigenvalues, 0))
        return eigenvectors @ eigenvectors.T
