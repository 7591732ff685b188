"""The CUDA back end against the CPU back end: emulated, and on a GPU where there is one."""

import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import (
    efficient_su2,
    n_local,
    real_amplitudes,
    z_feature_map,
    zz_feature_map,
)
from quantum.reference import Model, assert_close, make_observables, parity, random_model

from flwr_faaa.engine import selection
from flwr_faaa.engine.base import DeviceOptions
from flwr_faaa.engine.cpu.simulator import CpuSimulator
from flwr_faaa.engine.cuda import compilation, passes
from flwr_faaa.engine.cuda import runtime as runtime_module
from flwr_faaa.engine.cuda.planning import TileShape, plan_rotations, schedule_for_gpu
from flwr_faaa.engine.cuda.runtime import GpuUnavailableError, Runtime, get_runtime
from flwr_faaa.engine.cuda.simulator import CudaSimulator, choose_tile_shape
from flwr_faaa.engine.ir.lowering import lower_circuit
from flwr_faaa.engine.ir.program import build_program
from flwr_faaa.engine.ir.readout import BinReadout, build_pauli_readout
from flwr_faaa.errors import InputError, JobFailedError
from flwr_faaa.quantum.amplitude import AmplitudeLoader, create_amplitude_loader
from flwr_faaa.quantum.backends import BackendOptions, CircuitRequest, Probabilities, create_backend

TOLERANCES = {"float64": 1e-10, "float32": 1e-4}


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def runtime(request):
    return get_runtime() if request.param == "gpu" else create_emulated_runtime()


def create_emulated_runtime():
    from engine.cuda_emulator import EmulatedRuntime

    return EmulatedRuntime()


def compile_model(model, measurement="bins", seed=0):
    lowered = lower_circuit(model.circuit, model.inputs, model.weights, whole_state=True)
    program = build_program(lowered, is_readout_diagonal=False)
    if measurement == "observables":
        return program, build_pauli_readout(program, make_observables(seed, program.num_qubits))
    # Bin 2 stays empty.
    bins = np.random.default_rng(seed).choice([0, 1, 3], 2**program.num_qubits)
    return program, BinReadout(bins, 4)


def compute_results(simulator, inputs, weights):
    outputs, pullback = simulator.compute_input_vjp(inputs, weights)
    gradients = np.cos(np.arange(outputs.size)).reshape(outputs.shape)
    return [outputs, *pullback(gradients), simulator.compute_vjp(inputs, weights)[1](gradients)]


def assert_matches_cpu(runtime, model, row_count, measurement="bins", precision="float64", seed=0):
    program, readout = compile_model(model, measurement, seed)
    inputs, weights = model.point(row_count, seed)
    gpu, cpu = CudaSimulator(program, readout, precision, runtime), CpuSimulator(program, readout)
    results = (compute_results(simulator, inputs, weights) for simulator in (gpu, cpu))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, TOLERANCES[precision])
    return gpu, cpu


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def assert_random_circuit_matches_cpu(runtime, seed, num_qubits, row_count, gate_count, precision):
    amplitudes = seed % 3 == 0 and num_qubits < 11
    model = random_model(
        seed, num_qubits, real=seed % 4 == 1, amplitudes=amplitudes, gates=gate_count
    )
    measurement = ["bins", "observables"][seed // 2 % 2]
    return model, assert_matches_cpu(runtime, model, row_count, measurement, precision, seed)


@pytest.mark.parametrize(("seed", "num_qubits"), [*enumerate([1, 2, 3, 4, 5, 7, 9, 9, 10, 11])])
def test_emulated_random_circuits_match_cpu(seed, num_qubits, monkeypatch):
    monkeypatch.setattr(passes, "_MAX_SERIAL_PARTS", 2)
    precision, row_count = "float32" if seed % 4 == 3 else "float64", 3 if num_qubits < 9 else 1
    runtime = create_emulated_runtime()
    assert_random_circuit_matches_cpu(runtime, seed, num_qubits, row_count, 8, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("seed", range(95))
def test_random_circuits_match_cpu(seed, precision):
    num_qubits = 1 + seed % 19
    row_count = [1, 5, 37][seed % 3] if num_qubits < 16 else 2
    model, simulators = assert_random_circuit_matches_cpu(
        get_runtime(), seed, num_qubits, row_count, 40, precision
    )
    point, tolerance = model.point(2), TOLERANCES[precision]
    assert_close(*(s.compute_jacobian(*point, include_inputs=True) for s in simulators), tolerance)
    assert_close(*(s.compute_stored_states(*point) for s in simulators), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_qubits", "reps", "row_count"), [(3, 400, 3), (8, 48, 300), (14, 9, 9), (22, 2, 1)]
)
def test_large_circuits_match_cpu(num_qubits, reps, row_count):
    model = Model.of(z_feature_map(num_qubits), efficient_su2(num_qubits, reps=reps))
    assert_matches_cpu(get_runtime(), model, row_count)


@pytest.mark.parametrize(
    ("ansatz", "measurement"), [(real_amplitudes, "bins"), (efficient_su2, "observables")]
)
def test_light_cone_order_matches_cpu(runtime, ansatz, measurement):
    num_qubits = 19 if runtime.total_bytes > 1 << 30 else 11 - (ansatz is efficient_su2)
    model = Model.of(
        n_local(num_qubits, "ry", [], reps=0, parameter_prefix="x"), ansatz(num_qubits, reps=1)
    )
    shape = choose_tile_shape(compile_model(model)[0], "float64", runtime.max_shared_bytes)
    assert schedule_for_gpu(*compile_model(model, measurement), shape).is_reordered
    assert_matches_cpu(runtime, model, 2, measurement)


@pytest.mark.parametrize("measurement", ["bins", "observables"])
@pytest.mark.parametrize("include_inputs", [False, True])
def test_jacobians_and_states_match_cpu(runtime, measurement, include_inputs):
    model = random_model(1, 3, amplitudes=include_inputs, gates=5)
    simulators, point = assert_matches_cpu(runtime, model, 1, measurement), model.point(2)
    assert_close(*(s.compute_jacobian(*point, include_inputs=include_inputs) for s in simulators))
    assert_close(*(s.compute_stored_states(*point) for s in simulators))
    gradients = np.cos(simulators[1].compute_outputs(*point))
    assert_close(*(s.compute_row_vjp(*point, gradients) for s in simulators))


def test_expressions_and_repeated_amplitudes_match_cpu(runtime):
    x, w = ParameterVector("x", 3), Parameter("w")
    circuit = QuantumCircuit(3)
    circuit.append(AmplitudeLoader([x[2], x[0], x[2], x[2]]), [2, 0])
    circuit.ry((x[0] * w).sin() - w.cos() * x[1].tan() + (w.abs() + 1).log() ** w, 0)
    circuit.rx((w.sin() / 2).arcsin() / (2 + x[1].cos().arccos()) + (x[2] - w).arctan().exp(), 1)
    assert_matches_cpu(runtime, Model(circuit, [*x], [w]), 3)


@pytest.mark.parametrize("row_count", [0, 2])
@pytest.mark.parametrize("gates", ["", "x", "w"])
def test_circuits_without_inputs_weights_or_rows(runtime, gates, row_count):
    circuit = QuantumCircuit(2)
    for name in gates:
        circuit.ry(Parameter(name), 1)
    parameters = [*circuit.parameters]
    model = Model(circuit, parameters * (gates == "x"), parameters * (gates == "w"))
    assert_matches_cpu(runtime, model, row_count)


def test_results_do_not_depend_on_splitting_or_caching(runtime, monkeypatch):
    model = Model.of(z_feature_map(2, reps=1), real_amplitudes(2, reps=1))
    compiled, point = compile_model(model), model.point(67)
    simulator = CudaSimulator(*compiled, "float64", runtime)
    expected = compute_results(simulator, *point)
    assert_identical(compute_results(simulator, *point), expected)
    monkeypatch.setattr(runtime, "can_cache", lambda: False)
    assert_identical(
        compute_results(CudaSimulator(*compiled, "float64", runtime), *point), expected
    )
    monkeypatch.setattr(runtime, "get_workspace_bytes", lambda requested: requested // 3)
    assert_identical(compute_results(simulator, *point), expected)


def test_encoded_rows_are_reused_until_they_change():
    model, runtime = Model.of(z_feature_map(2), real_amplitudes(2)), create_emulated_runtime()
    compiled, (inputs, weights) = compile_model(model), model.point(2)
    gpu, cpu = CudaSimulator(*compiled, "float64", runtime), CpuSimulator(*compiled)
    outputs, pullback = gpu.compute_vjp(inputs, weights)
    expected_gradient = pullback(outputs)
    weights += 1
    assert_close(gpu.compute_outputs(inputs.copy(), weights), cpu.compute_outputs(inputs, weights))
    assert runtime.launched.count("init_states") == 1
    inputs[1, 0] += 1e-3
    assert_close(gpu.compute_outputs(inputs, weights), cpu.compute_outputs(inputs, weights))
    np.testing.assert_array_equal(pullback(outputs), expected_gradient)


def test_non_finite_values_are_rejected(runtime):
    model = Model.of(create_amplitude_loader(2), real_amplitudes(2, reps=1))
    simulator = CudaSimulator(*compile_model(model), "float64", runtime)
    inputs, weights = model.point(2)
    outputs, pullback = simulator.compute_vjp(inputs, weights)
    with pytest.raises(InputError, match="output gradients must be finite"):
        pullback(outputs * np.nan)
    with pytest.raises(InputError, match="weights must be finite"):
        simulator.compute_outputs(inputs, weights * np.inf)
    with pytest.raises(InputError, match="Row 1 cannot be normalised"):
        simulator.compute_outputs(inputs * [[1], [0]], weights)
    assert_close(simulator.compute_outputs(inputs, weights), outputs)


def test_state_that_does_not_fit_is_rejected_with_its_size(runtime):
    model = Model.of(z_feature_map(36, reps=1), real_amplitudes(36, reps=1))
    program, readout = compile_model(model, "observables")
    with pytest.raises(InputError, match=r"36 qubits would need .* GiB in float32"):
        CudaSimulator(program, readout, "float32", runtime)


@pytest.mark.parametrize("ansatz", [real_amplitudes, efficient_su2])
def test_plan_fuses_rotations_without_bank_conflicts(ansatz):
    program, _ = compile_model(Model.of(QuantumCircuit(20), ansatz(20, reps=5)), "observables")
    shape = TileShape(tile_bits=12, contiguous_bits=3, bank_bits=4)
    plan = plan_rotations(program, schedule_for_gpu(program, None, shape), shape)
    assert sorted(plan.nodes) == sorted(program.rotations["node"])
    assert len(plan.trained_segments) <= 3 * 6
    for segment in plan.trained_segments:
        banks = np.sort(segment.thread_bases.reshape(-1, 16) % 16)
        assert (banks == np.arange(16)).all()


@pytest.mark.parametrize("precision", TOLERANCES)
def test_every_kernel_compiles(precision):
    pytest.importorskip("numba_cuda_mlir", reason="needs the cuda extra")
    from flwr_faaa.engine.cuda.kernels import get_kernels

    capability = (9, 0) if precision == "float64" else (7, 5)
    for name in get_kernels(precision):
        symbol, cubin = compilation.compile_kernel(name, precision, capability)
        assert cubin.startswith(b"\x7fELF")
        assert symbol.encode() in cubin


def test_compiled_kernels_are_cached_on_disk(tmp_path, monkeypatch):
    compiled = ("symbol", b"machine\ncode")
    monkeypatch.setattr(compilation.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(compilation, "compile_kernel", lambda *arguments: compiled)
    assert compilation.load_kernel("sum_ranges", "float64", (9, 0)) == compiled
    monkeypatch.setattr(compilation, "compile_kernel", lambda *arguments: ("other", b""))
    assert compilation.load_kernel("sum_ranges", "float64", (9, 0)) == compiled
    assert compilation.load_kernel("sum_ranges", "float32", (9, 0)) != compiled


@pytest.mark.parametrize(("status", "message"), [(35, "NVIDIA driver"), (100, "no usable GPU")])
def test_error_names_missing_driver_or_gpu(status, message, monkeypatch):
    cupy = pytest.importorskip("cupy", reason="needs the cuda extra")

    def raise_error(device):
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(runtime_module, "find_spec", lambda name: True)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", raise_error)
    with pytest.raises(GpuUnavailableError, match=message):
        Runtime()


def test_error_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(GpuUnavailableError, match=r"flwr-faaa\[cuda\]"):
        Runtime()


@pytest.mark.parametrize(
    ("device", "capability", "row_count", "uses_gpu"),
    [
        ("auto", (9, 0), 2, False),
        ("auto", (9, 0), 9, True),
        ("auto", (8, 6), 9, False),
        ("cuda", (8, 6), 2, True),
        ("cpu", (9, 0), 9, False),
    ],
)
def test_device_selection_is_reported(device, capability, row_count, uses_gpu, monkeypatch):
    model, runtime = Model.of(z_feature_map(2), real_amplitudes(2)), create_emulated_runtime()
    runtime.capability = capability
    monkeypatch.setattr(runtime_module, "get_runtime", lambda: runtime)
    monkeypatch.setattr(selection, "_has_gpu_software", lambda: True)
    monkeypatch.setattr(selection, "MEASURED_CAPABILITIES", [(9, 0)])
    monkeypatch.setattr(selection, "MIN_GPU_COST", 400)
    backend = create_backend("exact", BackendOptions(device=device), None, None)
    executable = backend.compile_circuit(CircuitRequest(model.circuit, model.inputs, model.weights))
    point = model.point(row_count)
    assert_close(executable.compute_outputs(*point), model.probabilities(*point))
    assert bool(runtime.launched) == uses_gpu
    assert backend.gpu_name == (runtime.name if uses_gpu else None)


def test_unknown_device_is_rejected():
    with pytest.raises(InputError, match="one of auto, cpu, cuda, not 'gpu'"):
        DeviceOptions("gpu")


@pytest.mark.gpu
def test_device_arrays_stay_on_the_gpu():
    model, cupy = random_model(0, 5, amplitudes=True), get_runtime().xp
    gpu, cpu = assert_matches_cpu(get_runtime(), model, 4)
    inputs, weights = model.point(4)
    outputs, pullback = gpu.compute_input_vjp(
        cupy.asfortranarray(cupy.asarray(inputs)), cupy.asarray(weights)
    )
    expected_outputs, expected_pullback = cpu.compute_input_vjp(inputs, weights)
    results = [outputs, *pullback(outputs.astype("float32"))]
    for actual, expected in zip(
        results, [expected_outputs, *expected_pullback(expected_outputs)], strict=True
    ):
        assert_close(actual.get(), expected, 1e-6)


def compute_large_gradient(row_count):
    model = Model.of(z_feature_map(22, reps=1), efficient_su2(22, reps=1))
    simulator = CudaSimulator(*compile_model(model, "observables"), "float64", get_runtime())
    return compute_results(simulator, *model.point(row_count))


@pytest.mark.gpu
def test_processes_share_a_nearly_full_gpu_with_identical_results():
    expected, cupy = compute_large_gradient(24), get_runtime().xp
    # Six unsplit batches would take 36 GiB.
    ballast = cupy.cuda.Memory(max(1, cupy.cuda.runtime.memGetInfo()[0] - (8 << 30)))
    with ProcessPoolExecutor(6, get_context("spawn")) as pool:
        for results in pool.map(compute_large_gradient, [24] * 6):
            assert_identical(results, expected)
    del ballast


@pytest.mark.gpu
def test_threads_share_one_simulator():
    model = Model.of(zz_feature_map(13, reps=1), efficient_su2(13))
    simulator = CudaSimulator(*compile_model(model), "float64", get_runtime())
    points = [model.point(7, seed) for seed in range(3)] * 4
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda point: compute_results(simulator, *point), points))
    for point, results in zip(points, threaded, strict=True):
        assert_identical(results, compute_results(simulator, *point))


@pytest.mark.gpu
def test_allocation_that_never_fits_times_out(monkeypatch):
    runtime = get_runtime()
    monkeypatch.setattr(runtime_module, "MEMORY_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(JobFailedError, match="too little"):
        runtime.run_with_memory(lambda: runtime.xp.empty(runtime.total_bytes), lambda: None)


@pytest.mark.gpu
def test_shots_are_drawn_from_gpu_probabilities():
    model, options = random_model(2, 4), BackendOptions(device="cuda", shots=10**6)
    request = CircuitRequest(model.circuit, model.inputs, model.weights, Probabilities(parity, 2))
    executable = create_backend("exact", options, 0, None).compile_circuit(request)
    exact = create_backend("exact", BackendOptions(device="cpu"), 0, None).compile_circuit(request)
    jacobians = (
        e.compute_jacobian(*model.point(), include_inputs=True) for e in (executable, exact)
    )
    assert_close(*jacobians, 0.02)
