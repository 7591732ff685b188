"""`QuantumLayer` against `torch.autograd.gradcheck`, the networks and `TorchConnector`."""

import copy
import io
import weakref

import numpy as np
import pytest
import torch
from qiskit.circuit.library import n_local, real_amplitudes, z_feature_map, zz_feature_map
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from quantum.reference import PARITY, Model, assert_close, make_observables, random_model
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from flwr_faaa.aggregation.periods import resolve_periods
from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastEstimatorQNN
from flwr_faaa.torch import QuantumLayer, get_periods

MODEL = Model.of(zz_feature_map(2, reps=1), real_amplitudes(2, reps=1))
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def create_network(kind, model, seed=0, **options):
    if kind == "sampler":
        return model.qnn(**options)
    observables = make_observables(seed, model.circuit.num_qubits)
    return model.qnn(FastEstimatorQNN, observables=observables, **options)


def compute_results(layer, inputs):
    """The outputs, and the gradients of their sum of squares by the inputs and the weights."""
    inputs = inputs.detach().requires_grad_()
    outputs = layer(inputs)
    return [outputs.detach(), *torch.autograd.grad(outputs.square().sum(), (inputs, layer.weight))]


@pytest.mark.parametrize("kind", ["sampler", "estimator"])
@pytest.mark.parametrize("seed", range(4))
def test_gradcheck_passes_on_random_circuits(kind, seed):
    model = random_model(seed, 3, amplitudes=seed == 0, real=seed == 1)
    layer = QuantumLayer(create_network(kind, model, seed))
    point = [torch.tensor(values, requires_grad=True) for values in model.point(3, seed)]
    assert torch.autograd.gradcheck(
        lambda inputs, weight: functional_call(layer, {"weight": weight}, inputs), point
    )


@pytest.mark.parametrize("batch_shape", [(), (1,), (9,), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batch_shapes_and_dtypes_match_the_network(batch_shape, dtype):
    options = {"interpret": lambda k: (k % 2, k // 2), "output_shape": (2, 3)}
    qnn = MODEL.qnn(input_gradients=True, **options)
    layer, inputs = QuantumLayer(qnn).to(dtype), torch.randn(*batch_shape, 4, dtype=dtype)[..., ::2]
    rows, weights = inputs.reshape(-1, 2).numpy(), layer.weight.detach().numpy()
    outputs, (by_inputs, by_weights) = qnn.forward(rows, weights), qnn.backward(rows, weights)
    expected = [
        outputs.reshape(*batch_shape, 2, 3),
        np.einsum("rab,rabi->ri", 2 * outputs, by_inputs).reshape(inputs.shape),
        np.einsum("rab,rabw->w", 2 * outputs, by_weights),
    ]
    for actual, values in zip(compute_results(layer, inputs), expected, strict=True):
        torch.testing.assert_close(actual, torch.tensor(values, dtype=dtype))


def test_outputs_follow_the_dtype_of_the_inputs():
    layer = QuantumLayer(MODEL.qnn())
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        results = compute_results(layer, torch.ones(3, 2, dtype=dtype))
        assert [result.dtype for result in results] == [dtype, dtype, torch.float32]
    torch.testing.assert_close(layer(torch.ones(3, 2, dtype=int)), layer(torch.ones(3, 2)))


@pytest.mark.parametrize(("kind", "options"), [(SamplerQNN, PARITY), (EstimatorQNN, {})])
def test_gradients_match_torch_connector_on_the_stock_network(kind, options):
    rows, weights = (values.astype(np.float32) for values in MODEL.point())
    fast = MODEL.qnn(**options) if options else MODEL.qnn(FastEstimatorQNN)
    connector = TorchConnector(MODEL.qnn(kind, input_gradients=True, **options), weights)
    actual = compute_results(QuantumLayer(fast, weights), torch.tensor(rows))
    torch.testing.assert_close(actual, compute_results(connector, torch.tensor(rows)))


@pytest.mark.parametrize("kind", ["sampler", "estimator"])
def test_shots_converge_to_exact_gradients(kind):
    rows, weights = MODEL.point()
    sampled, exact = (
        compute_results(
            QuantumLayer(create_network(kind, MODEL, shots=s), weights), torch.tensor(rows)
        )
        for s in (10**14, None)
    )
    torch.testing.assert_close(sampled, exact, rtol=0, atol=1e-4)
    assert not torch.equal(sampled[0], exact[0])


def test_circuits_without_inputs_or_weights():
    circuit, values = real_amplitudes(2, reps=1), torch.rand(4, dtype=torch.float64)
    without_inputs = QuantumLayer(Model(circuit, [], [*circuit.parameters]).qnn(), values)
    without_weights = QuantumLayer(Model(circuit, [*circuit.parameters], []).qnn())
    outputs, input_gradient, _ = compute_results(without_weights, values)
    torch.testing.assert_close(without_inputs(), outputs)
    without_inputs().square().sum().backward()
    torch.testing.assert_close(without_inputs.weight.grad, input_gradient)


def test_state_dict_deepcopy_and_save_restore_the_layer():
    layer, other, inputs = QuantumLayer(MODEL.qnn()), QuantumLayer(MODEL.qnn()), torch.rand(3, 2)
    assert [*layer.state_dict()] == [*dict(layer.named_parameters())] == ["weight"]
    assert not torch.equal(other(inputs), layer(inputs))
    other.load_state_dict(layer.state_dict())
    torch.save(layer, buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    for restored in (other, copy.deepcopy(layer), loaded):
        assert torch.equal(restored(inputs), layer(inputs))


def test_no_grad_frozen_weights_and_checkpointing():
    layer, inputs = QuantumLayer(MODEL.qnn()), torch.rand(3, 2, requires_grad=True)
    outputs, input_gradient, _ = compute_results(layer, inputs)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not layer(inputs).requires_grad
            assert torch.equal(layer(inputs), outputs)
    layer.requires_grad_(False)
    checkpoint(layer, inputs, use_reentrant=False).square().sum().backward()
    assert torch.equal(inputs.grad, input_gradient)
    assert layer.weight.grad is None


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_compiled_model_matches_the_eager_one():
    layer, inputs = QuantumLayer(MODEL.qnn()), torch.rand(3, 2)
    actual = compute_results(torch.compile(layer, backend="eager"), inputs)
    torch.testing.assert_close(actual, compute_results(layer, inputs), rtol=0, atol=0)


def test_backward_releases_the_states_and_can_repeat():
    layer = QuantumLayer(MODEL.qnn())
    outputs = layer(torch.rand(3, 2))
    pullback, loss = weakref.ref(outputs.grad_fn.pullback), outputs.square().sum()
    first, second = (torch.autograd.grad(loss, layer.weight, retain_graph=True) for _ in range(2))
    assert pullback() is None
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_invalid_arguments_are_rejected():
    layer, inputs = QuantumLayer(MODEL.qnn()), torch.rand(3, 2)
    for invalid, message in [
        (inputs.T, r"last dimension must be 2.*\(2, 3\)"),
        (None, "last dimension must be 2"),
        (inputs.numpy(), "must be a tensor"),
        (inputs * 1j, "must be real"),
        (inputs / 0, r"inputs must be finite, but entry \[0, 0\]"),
    ]:
        with pytest.raises(InputError, match=message):
            layer(invalid)
    with pytest.raises(InputError, match="second derivatives"):
        torch.autograd.grad(layer(inputs).sum(), layer.weight, create_graph=True)
    with pytest.raises(InputError, match=r"shape \(4,\), not \(3,\)"):
        QuantumLayer(MODEL.qnn(), [0.0, 0.1, 0.2])
    with pytest.raises(InputError, match="not SamplerQNN"):
        QuantumLayer(MODEL.qnn(SamplerQNN))


def test_periods_cover_the_whole_state_dict():
    model = Model.of(z_feature_map(2, reps=1), n_local(2, "ry", "crx", reps=1))
    module = torch.nn.Sequential(
        torch.nn.BatchNorm1d(2),
        torch.nn.Sequential(QuantumLayer(model.qnn(**PARITY))),
        TorchConnector(model.qnn(SamplerQNN)),
    )
    arrays = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    periods = get_periods(module)
    for argument in (periods, [*periods.values()]):
        for name, values in resolve_periods(argument, arrays).items():
            is_linear = name.startswith("0.")
            expected = np.inf if is_linear else np.pi * np.array([2, 2, 4, 2, 2])
            assert_close(values, np.broadcast_to(expected, arrays[name].size))


def test_weight_shared_with_a_classical_layer_is_linear():
    module = torch.nn.Sequential(QuantumLayer(MODEL.qnn()), torch.nn.PReLU(4))
    module[1].weight = module[0].weight
    assert get_periods(module) == {"0.weight": None, "1.weight": None}


@pytest.mark.gpu
@NO_CUDA
@pytest.mark.parametrize("kind", ["sampler", "estimator"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-9),
        ({"device": "cuda"}, 1e-9),
        ({"device": "cuda", "precision": "float32"}, 1e-3),
        ({"device": "cpu"}, 1e-9),
        ({"device": "cuda", "shots": 10**14}, 1e-4),
    ],
)
def test_cuda_tensors_match_the_cpu(kind, dtype, options, tolerance):
    model = random_model(2, 5)
    rows, weights = (torch.tensor(values, dtype=dtype) for values in model.point(12))
    inputs = rows.reshape(3, 4, -1).transpose(0, 1)
    reference = QuantumLayer(create_network(kind, model, device="cpu"), weights)
    layer = QuantumLayer(create_network(kind, model, **options), weights).cuda()
    expected = [tensor.cuda() for tensor in compute_results(reference, inputs)]
    tolerance = max(tolerance, 100 * torch.finfo(dtype).eps)
    actual = compute_results(layer, inputs.cuda())
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs.cuda()), expected[0], rtol=0, atol=tolerance)
        torch.testing.assert_close(layer(inputs).cuda(), expected[0], rtol=0, atol=tolerance)
    with pytest.raises(InputError, match="inputs must be finite"):
        layer(inputs.cuda() / 0)


@pytest.mark.gpu
@NO_CUDA
def test_cuda_tensors_stay_on_the_gpu(monkeypatch):
    layer = QuantumLayer(create_network("estimator", random_model(2, 5))).cuda()
    for name in ("numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("copied to the host"))
    monkeypatch.setattr(torch, "from_numpy", lambda _: pytest.fail("copied from the host"))
    results = compute_results(layer, torch.rand(64, layer.qnn.num_inputs, device="cuda"))
    assert all(result.is_cuda for result in results)
