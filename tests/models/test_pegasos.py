"""Pegasos as an operator: the same decisions as the kernel form, and no samples in an update."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models.builders import build_model
from qiskit.quantum_info import random_statevector, state_fidelity
from sklearn.metrics import roc_auc_score

from flwr_faaa.data import DataOptions, load_federation
from flwr_faaa.models.hinge_loss import compute_expectations, run_pegasos_steps


def run_kernel_pegasos(kernel, signs, batches, regularization):
    """Shalev-Shwartz et al., Figure 2, on the coefficients of the rows."""
    alphas = np.zeros(len(signs))
    for step, batch in enumerate(batches, 1):
        violated = [row for row in batch if signs[row] * (kernel[row] @ alphas) < 1]
        alphas *= 1 - 1 / step
        alphas[violated] += signs[violated] / (regularization * step * len(batch))
        alphas /= max(1, np.sqrt(regularization * alphas @ kernel @ alphas))
    return alphas


# With one qubit 12 rows take the operator form, and with three the kernel form.
@given(st.integers(0, 10**6), st.sampled_from([1, 3]), st.integers(1, 5), st.floats(1e-3, 0.9))
def test_operator_decides_as_the_kernel_model_does(seed, qubits, batch, regularization):
    rng = np.random.default_rng(seed)
    vectors = [random_statevector(2**qubits, rng) for _ in range(20)]
    kernel = np.array([[state_fidelity(a, b) + 1 for b in vectors[:12]] for a in vectors])
    signs = rng.choice([-1.0, 1.0], 12)
    batches = [rng.choice(12, batch, replace=False) for _ in range(30)]
    expected = kernel @ run_kernel_pegasos(kernel[:12], signs, batches, regularization)

    states = np.array([vector.data for vector in vectors])
    operators, biases = np.zeros((1, 2**qubits, 2**qubits)), np.zeros(1)
    for first in (0, 15):  # as two rounds would
        steps = batches[first : first + 15]
        run_pegasos_steps(
            operators, biases, states[:12], signs[:, None], steps, regularization, first + 1
        )
    np.testing.assert_allclose(
        compute_expectations(operators, states)[:, 0] + biases, expected, atol=1e-7
    )


def train_first_round(rows, seed, **values):
    """The operator and bias that a client with `rows` sends, and the encoder's states."""
    model, context = build_model({"model": "pegasos"} | values, rows, classes=("human", "worm"))
    context = replace(context, create_secret_rng=lambda _: np.random.default_rng(seed))
    vector = model.fit_parameters(model.init_parameters(None), context)["0"]
    return vector[:-1].reshape(context.inputs.shape[1], -1), vector[-1], context.inputs


def draw_candidates(seed, count):
    pool = load_federation(DataOptions()).test
    return pool.take(np.random.default_rng(seed).choice(len(pool), count, replace=False))


def compute_first_update(seed, **values):
    """The operator that a client of 30 rows sends, and the states of those and 270 other rows."""
    candidates = draw_candidates(seed, 300)
    operator = train_first_round(candidates.take(slice(30)), seed, k=3, **values)[0]
    return (operator + operator.T) / 2, train_first_round(candidates, seed, k=3)[2]


def score_by_range(operator, states):
    """How much of each candidate lies in the span of the 30 leading eigenvectors."""
    values, vectors = np.linalg.eigh(operator)
    return np.linalg.norm(states @ vectors[:, np.argsort(-abs(values))[:30]], axis=1)


def score_by_regression(operator, states):
    """Each candidate's coefficient, when the operator is fitted by all their projectors."""
    return abs(
        np.linalg.solve(
            (states @ states.T) ** 2, compute_expectations(operator[None], states)[:, 0]
        )
    )


@pytest.mark.parametrize("attack", [score_by_range, score_by_regression])
def test_server_with_a_list_of_candidates_cannot_identify_the_samples(attack):
    def compute_auc(**values):
        members = np.arange(300) < 30
        return np.mean(
            [roc_auc_score(members, attack(*compute_first_update(s, **values))) for s in range(5)]
        )

    assert compute_auc(pegasos_mask=0) > 0.85
    assert compute_auc() < 0.6


@pytest.mark.parametrize(("row_count", "candidate_count"), [(1, 60), (2, 12)])
def test_mean_margin_of_an_upload_does_not_identify_a_small_clients_rows(
    row_count, candidate_count
):
    """The server replays each subset of its candidates, and compares their mean margins."""

    def compute_mean_margin(operator, bias, states):
        return compute_expectations(operator[None], states).mean() + bias

    subsets, hit_counts = [*combinations(range(candidate_count), row_count)], {0: 0, 1: 0}
    for seed in range(4):
        candidates = draw_candidates(seed, candidate_count)
        replays = [train_first_round(candidates.take([*s]), 0, pegasos_mask=0) for s in subsets]
        for mask in hit_counts:
            upload = train_first_round(candidates.take([*subsets[7]]), seed, pegasos_mask=mask)[:2]
            gaps = [compute_mean_margin(*upload, r[2]) - compute_mean_margin(*r) for r in replays]
            hit_counts[mask] += abs(gaps[7]) <= np.abs(gaps).min() + 1e-9
    assert hit_counts[0] == 4
    assert hit_counts[1] <= 1


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("used_count", [1, 200, 290, 512])
def test_padded_states_give_the_results_of_whole_matrix_products(dtype, used_count):
    rng = np.random.default_rng(used_count)
    states = np.zeros((6, 512), dtype)
    states[:, :used_count] = rng.normal(size=(6, used_count, 2)) @ [
        1,
        1j if dtype is complex else 1,
    ]
    operators = rng.normal(size=(2, 512, 512))
    hermitian = (operators + operators.mT + 1j * (operators - operators.mT)) / 2
    expected = np.einsum("ri,cij,rj->rc", states.conj(), hermitian, states).real
    np.testing.assert_allclose(compute_expectations(operators, states), expected, atol=1e-9)

    signs, operators[:] = rng.choice([-1.0, 1.0], (6, 2)), 0
    coefficients = run_pegasos_steps(
        operators, np.zeros(2), states, signs, np.array([[0, 2], [5, 2]]), 0.1
    )
    outer = np.einsum("rc,ri,rj->cij", coefficients, states, states.conj())
    assert coefficients.any()
    np.testing.assert_allclose(operators, outer.real + outer.imag, atol=1e-12)
