"""Threads, caches and memory change the cost of a result, never the result."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from qiskit.circuit.library import efficient_su2, real_amplitudes, z_feature_map, zz_feature_map
from quantum.reference import PARITY, Model, assert_close, random_model

from flwr_faaa.engine import preload, resources
from flwr_faaa.engine.cpu import simd, simulation_kernel, simulator, tiling
from flwr_faaa.engine.ir import scheduling
from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastEstimatorQNN, FastSamplerQNN


def compute_results(qnn, rows, weights):
    probabilities, pullback = qnn.vjp(rows, weights)
    return probabilities, pullback(np.cos(probabilities)), qnn.backward(rows, weights)[1]


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.fixture(
    params=[(4, 20_001), (7, 500), (10, 67)], ids=["one matrix", "interleaved", "one row a block"]
)
def workload(request):
    num_qubits, count = request.param
    model = Model.of(zz_feature_map(num_qubits, reps=1), efficient_su2(num_qubits))
    return model, *model.point(count)


def test_results_do_not_depend_on_threads(workload, monkeypatch):
    model, rows, weights = workload
    monkeypatch.setattr(resources, "get_thread_count", lambda: 1)
    expected = compute_results(model.qnn(**PARITY), rows, weights)
    assert_close(expected[1], np.tensordot(np.cos(expected[0]), expected[2], 2))
    assert_close(expected[0][-1:], model.qnn(**PARITY).forward(rows[-1], weights))
    for threads in (2, 5):
        monkeypatch.setattr(resources, "get_thread_count", lambda threads=threads: threads)
        assert_identical(compute_results(model.qnn(**PARITY), rows, weights), expected)


def test_results_do_not_depend_on_what_is_cached(workload, monkeypatch):
    model, rows, weights = workload
    qnn = model.qnn(**PARITY)
    first = compute_results(qnn, rows, weights)
    assert_identical(compute_results(qnn, rows, weights), first)
    monkeypatch.setattr(simulator, "CACHE_BYTES", 0)
    assert_identical(compute_results(model.qnn(**PARITY), rows, weights), first)


def test_pullback_is_unaffected_by_later_calls(workload):
    model, rows, weights = workload
    qnn = model.qnn(**PARITY)
    expected = compute_results(qnn, rows, weights)[1]
    probabilities, pullback = qnn.vjp(rows, weights)
    for shift in (1, 2):
        qnn.vjp(rows + shift, weights + shift)
    np.testing.assert_array_equal(pullback(np.cos(probabilities)), expected)


def test_one_network_serves_several_threads(workload):
    model, rows, weights = workload
    qnn, shards = model.qnn(**PARITY), [rows[:9], rows[9:18], rows[18:50]] * 4
    with ThreadPoolExecutor(3) as pool:
        threaded_results = list(
            pool.map(lambda shard: compute_results(qnn, shard, weights), shards)
        )
    for shard, result in zip(shards, threaded_results, strict=True):
        assert_identical(result, compute_results(model.qnn(**PARITY), shard, weights))


def test_omp_num_threads_limits_threads(workload, monkeypatch):
    model, rows, weights = workload
    kernel, thread_ids = simulation_kernel.get_simulation_kernel(), set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return kernel(*arguments)

    monkeypatch.setattr(simulation_kernel, "get_simulation_kernel", lambda: record_thread)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    compute_results(model.qnn(**PARITY), rows, weights)
    assert thread_ids == {threading.get_ident()}


@pytest.mark.parametrize("shots", [None, 10**15])
@pytest.mark.parametrize("cache_bytes", [0, simulator.CACHE_BYTES])
@pytest.mark.parametrize(
    "model",
    [Model.of(zz_feature_map(3), real_amplitudes(3)), random_model(0, 3)],
    ids=["encoded once", "uploaded again"],
)
def test_changing_arrays_in_place_invalidates_caches(model, cache_bytes, shots, monkeypatch):
    monkeypatch.setattr(simulator, "CACHE_BYTES", cache_bytes)
    qnn, (rows, weights) = model.qnn(shots=shots, seed=0), model.point(9)
    probabilities, pullback = qnn.vjp(rows, weights)
    gradient = pullback(probabilities)
    rows[4, 1] += 1e-3
    weights += 1
    assert_close(qnn.forward(rows, weights), model.probabilities(rows, weights), 1e-6)
    assert_close(pullback(probabilities), gradient, 1e-6)


def test_inputs_too_large_to_copy_must_not_change_before_the_pullback(monkeypatch):
    monkeypatch.setattr(resources, "MAX_SNAPSHOT_BYTES", 0)
    model = random_model(0, 3)
    rows, weights = model.point()
    probabilities, pullback = model.qnn().vjp(rows, weights)
    pullback(probabilities)
    rows[1, 1] += 1e-9
    with pytest.raises(InputError, match="changed in place"):
        pullback(probabilities)


def test_memory_does_not_grow_with_rows(monkeypatch):
    monkeypatch.setattr(simulator, "CACHE_BYTES", 1 << 20)
    model = Model.of(z_feature_map(12, reps=1), real_amplitudes(12, reps=1))
    qnn, (rows, weights) = model.qnn(**PARITY), model.point(500)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    preload()
    tracemalloc.start()
    compute_results(qnn, rows, weights)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(rows) * 16 * 2**12 / 10


@pytest.mark.parametrize("num_qubits", [45, 1100])
def test_a_circuit_too_large_is_rejected_with_its_size(num_qubits):
    with pytest.raises(InputError, match=rf"{num_qubits} qubits would need .* GiB"):
        Model.of(z_feature_map(num_qubits), real_amplitudes(num_qubits)).qnn(**PARITY)


def test_a_batch_too_large_is_rejected_with_its_size(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 1 << 30)
    model = Model.of(z_feature_map(14), real_amplitudes(14))
    with pytest.raises(InputError, match=r"16,384 rows would need 2 GiB"):
        model.qnn().forward(*model.point(16_384))
    with pytest.raises(InputError, match=r"Jacobian of 1,000 rows would need"):
        model.qnn().backward(*model.point(1000))


def test_a_new_process_and_a_new_circuit_compile_nothing():
    preload()
    script = """
from qiskit.circuit.library import efficient_su2
from flwr_faaa.quantum import FastSamplerQNN
for size in (2, 9):
    circuit = efficient_su2(size)
    FastSamplerQNN(circuit=circuit, weight_params=circuit.parameters).forward(None, [1] * 8 * size)
"""
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    log = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert log.count("data loaded") == 1
    assert "saved" not in log


def test_a_kernel_that_cannot_be_stored_still_runs(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        doubled = simd.compile_kernel(lambda value: 2 * value, numba.float64)
    assert doubled(1.5) == 3
    assert gc.isenabled()


@pytest.mark.parametrize("kind", [FastSamplerQNN, FastEstimatorQNN])
def test_large_states_are_simulated_once_for_one_free_output(kind, monkeypatch):
    model = Model.of(zz_feature_map(14, reps=1), real_amplitudes(14, reps=1))
    options, point = PARITY if kind is FastSamplerQNN else {}, model.point(3)
    expected = compute_results(model.qnn(kind, **options), *point)
    monkeypatch.setattr(simulator, "CACHE_BYTES", 0)
    outputs, pullback = model.qnn(kind, **options).vjp(*point)
    monkeypatch.setattr(simulator.CpuSimulator, "_run_kernel", None)
    assert_close(outputs, expected[0], 1e-14)
    assert_close(pullback(np.cos(outputs)), expected[1], 1e-14)


@pytest.mark.parametrize("seed", range(4))
def test_tiles_give_the_same_results(seed, monkeypatch):
    ansatz = random_model(seed, 16, real=seed % 2 == 1, gates=40)
    model = Model(zz_feature_map(16, reps=1, parameter_prefix="z"), [], ansatz.weights)
    model.inputs = [*model.circuit.parameters, *ansatz.inputs]
    model.circuit.compose(ansatz.circuit, inplace=True)
    # A program that is reordered by light cone uses no tiles.
    monkeypatch.setattr(scheduling, "_MAX_COST_RATIO", 0)
    point, options = model.point(2), PARITY | {"input_gradients": True}
    expected = model.qnn(**options)
    monkeypatch.setattr(tiling, "MIN_INDEX_BITS", 15)
    tiled = model.qnn(**options)
    assert_close(tiled.forward(*point), expected.forward(*point), 1e-13)
    for actual, reference in zip(tiled.backward(*point), expected.backward(*point), strict=True):
        assert_close(actual, reference, 1e-13)
        assert not np.array_equal(actual, reference)
