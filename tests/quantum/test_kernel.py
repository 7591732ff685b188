"""`FastFidelityKernel` against `FidelityStatevectorKernel`."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import transpile
from qiskit.circuit.library import zz_feature_map
from qiskit.transpiler import generate_preset_pass_manager
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_machine_learning.algorithms import QSVC, QSVR, PegasosQSVC
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from quantum.reference import assert_close, random_model
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC

from flwr_faaa.engine.cuda import runtime
from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastFidelityKernel, fidelities

FEATURE_MAP = zz_feature_map(2)
ROWS = np.random.default_rng(0).uniform(0, 1, (30, 2))
LABELS = (ROWS.sum(axis=1) > 1).astype(int)


def create_kernel(feature_map=FEATURE_MAP, **options):
    return FastFidelityKernel(feature_map=feature_map, **options)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 11), st.booleans(), st.sampled_from([4, 1024]))
def test_random_feature_maps_match_stock(seed, num_qubits, real, block_rows):
    circuit = random_model(seed, num_qubits, real=real).circuit
    rng = np.random.default_rng(seed)
    x, y = (rng.normal(size=(count, circuit.num_parameters)) for count in (9, 5))
    fast, stock = create_kernel(circuit), FidelityStatevectorKernel(feature_map=circuit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fidelities, "_MAX_BLOCK_ROWS", block_rows)
        for arguments in [(x,), (x, y), (x[0], y), (x, x.copy())]:
            assert_close(fast.evaluate(*arguments), stock.evaluate(*arguments))
        assert_close(fast.evaluate(x), fast.evaluate(x).T, 0)


def test_amplitude_encoding_gives_squared_cosines():
    rows = np.random.default_rng(0).normal(size=(10, 8))
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert_close(create_kernel(raw_feature_vector(8)).evaluate(rows), (units @ units.T) ** 2)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda kernel: QSVC(quantum_kernel=kernel, tol=1e-9),
        lambda kernel: QSVR(quantum_kernel=kernel, tol=1e-9),
        lambda kernel: PegasosQSVC(quantum_kernel=kernel, C=10, num_steps=100, seed=1),
    ],
    ids=["QSVC", "QSVR", "PegasosQSVC"],
)
def test_qiskit_models_match_stock(create_model):
    fast, stock = (
        create_model(kernel).fit(ROWS[:20], LABELS[:20]).predict(ROWS[20:])
        for kernel in (create_kernel(), FidelityStatevectorKernel(feature_map=FEATURE_MAP))
    )
    assert len(np.unique(stock)) > 1
    assert_close(fast, stock, 1e-6)


@pytest.mark.parametrize("kind", [SVC, KernelRidge])
def test_scikit_learn_accepts_the_kernel_as_a_callable(kind):
    kernel = create_kernel()
    model = clone(kind(kernel=kernel)).fit(ROWS, LABELS)
    reference = kind(kernel="precomputed").fit(kernel.evaluate(ROWS), LABELS)
    expected = reference.predict(kernel.evaluate(ROWS[:9], ROWS))
    assert_close(pickle.loads(pickle.dumps(model)).predict(ROWS[:9]), expected)


def test_shots_are_binomial_symmetric_and_seeded(monkeypatch):
    monkeypatch.setattr(fidelities, "_MAX_BLOCK_ROWS", 16)
    exact = create_kernel().evaluate(ROWS)
    sampled = create_kernel(shots=50, seed=0, enforce_psd=False).evaluate(ROWS)
    assert_close(sampled, sampled.T, 0)
    variance = np.mean(exact * (1 - exact)) / 50
    assert np.mean((sampled - exact) ** 2) == pytest.approx(variance, rel=0.2)
    eigenvalues = np.linalg.eigvalsh(sampled)
    assert eigenvalues[0] < -0.01
    projected = create_kernel(shots=50, seed=0).evaluate(ROWS)
    assert_close(np.linalg.eigvalsh(projected), np.maximum(eigenvalues, 0))


def make_noise_model(probability):
    noise_model = NoiseModel()
    noise_model.add_all_qubit_quantum_error(depolarizing_error(probability, 2), "cx")
    return noise_model


@pytest.mark.parametrize("is_transpiled", [False, True])
def test_noisy_entries_match_aer(is_transpiled):
    noise_model, x, y = make_noise_model(0.05), ROWS[:3], ROWS[3:5]
    basis = {"basis_gates": ["rz", "sx", "cx"], "optimization_level": 0}
    pass_manager = generate_preset_pass_manager(**basis) if is_transpiled else None
    simulator = AerSimulator(method="density_matrix", noise_model=noise_model)

    def compute_entry(left, right):
        circuit = FEATURE_MAP.assign_parameters(left)
        circuit.compose(FEATURE_MAP.assign_parameters(right).inverse(), inplace=True)
        circuit = transpile(circuit, **basis)
        circuit.save_probabilities()
        return simulator.run(circuit).result().data()["probabilities"][0]

    kernel = create_kernel(noise_model=noise_model, pass_manager=pass_manager, enforce_psd=False)
    assert_close(kernel.evaluate(x, y), [[compute_entry(a, b) for b in y] for a in x])
    upper = np.triu(kernel.evaluate(x, ROWS[:4])[:, :3], 1)
    assert_close(kernel.evaluate(x), upper + upper.T + np.eye(3))


def test_amplitude_encoding_with_weak_noise_is_near_the_exact_kernel():
    rows, loader = np.random.default_rng(0).normal(size=(5, 4)), raw_feature_vector(4)
    noisy = create_kernel(loader, noise_model=make_noise_model(1e-3)).evaluate(rows, rows[:3])
    assert 1e-4 < np.abs(noisy - create_kernel(loader).evaluate(rows, rows[:3])).max() < 1e-2
    with pytest.raises(InputError, match="needs an inverse"):
        create_kernel(FEATURE_MAP.measure_all(inplace=False), noise_model=make_noise_model(0.1))


@pytest.mark.parametrize("kind", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-10), ("float32", 1e-4)])
def test_gpu_matches_the_cpu(kind, precision, tolerance, monkeypatch):
    if kind == "emulated":
        from engine.cuda_emulator import EmulatedRuntime

        monkeypatch.setattr(runtime, "get_runtime", EmulatedRuntime)
    monkeypatch.setattr(fidelities, "_MAX_BLOCK_ROWS", 3)
    gpu, cpu = create_kernel(device="cuda", precision=precision), create_kernel(device="cpu")
    for arguments in [(ROWS[:4],), (ROWS[:2], ROWS[2:6])]:
        assert_close(gpu.evaluate(*arguments), cpu.evaluate(*arguments), tolerance)


def test_memory_beyond_the_result_is_bounded(monkeypatch):
    monkeypatch.setattr(fidelities, "_MAX_BLOCK_BYTES", 1 << 19)
    kernel = create_kernel(zz_feature_map(10, reps=1, entanglement="linear"))
    rows = np.random.default_rng(0).random((400, 10))  # 6.5 MB of states
    kernel.evaluate(rows[:64])  # imports and compiles
    tracemalloc.start()
    matrix = kernel.evaluate(rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes - matrix.nbytes < 6 << 19


def test_no_rows_give_an_empty_matrix():
    assert create_kernel().evaluate(ROWS[:0], ROWS).shape == (0, 30)
    assert create_kernel().evaluate(ROWS, ROWS[:0]).shape == (30, 0)


def test_invalid_arguments_are_rejected():
    kernel, invalid = create_kernel(), np.zeros((2000, 2))
    invalid[1500, 1] = np.inf
    with pytest.raises(InputError, match=r"entry \[1500, 1\]"):
        kernel.evaluate(ROWS, invalid)
    with pytest.raises(InputError, match="last dimension must be 2"):
        kernel.evaluate(ROWS, ROWS.T)
    with pytest.raises(InputError, match="1 or 2 dimensions"):
        kernel.evaluate(ROWS[None])
    with pytest.raises(InputError, match="2,000,000 × 2,000,000 would need"):
        kernel.evaluate(np.zeros((2_000_000, 2)))
    with pytest.raises(InputError, match="measurements"):
        create_kernel(FEATURE_MAP.measure_all(inplace=False))
    with pytest.raises(InputError, match="positive integer"):
        create_kernel(shots=0)
