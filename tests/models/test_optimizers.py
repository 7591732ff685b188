"""The optimisers against Qiskit Machine Learning's."""

import numpy as np
from qiskit_machine_learning.optimizers import ADAM, SPSA
from qiskit_machine_learning.utils import algorithm_globals
from scipy.optimize import rosen, rosen_der

from flwr_faaa.models import TrainingContext, minimize
from flwr_faaa.models.options import TrainingOptions

START = np.array([0.3, -0.4, 0.8])


def minimize_rosenbrock(optimizer, learning_rate, config=None):
    options = TrainingOptions(optimizer=optimizer, local_steps=12, learning_rate=learning_rate)
    rng = np.random.default_rng(0)
    context = TrainingContext(
        np.zeros((1, 1)), np.zeros(1), None, options, rng, config=config or {}
    )
    return minimize(lambda point, rows: (rosen(point), rosen_der(point)), START, context)


def test_adam_equals_qiskits():
    expected = ADAM(maxiter=12, lr=0.05, tol=0).minimize(rosen, START, rosen_der).x
    np.testing.assert_allclose(minimize_rosenbrock("adam", 0.05), expected, atol=1e-13)


def test_spsa_equals_qiskits(monkeypatch):
    seed = int(np.random.default_rng(0).integers(2**63))
    monkeypatch.setattr(algorithm_globals, "random_seed", seed)
    expected = SPSA(12, learning_rate=0.4 * 0.001, perturbation=0.1).minimize(rosen, START).x
    np.testing.assert_allclose(minimize_rosenbrock("spsa", 0.001), expected, atol=1e-13)


def test_proximal_mu_in_the_strategys_config_shortens_the_update():
    free, held = (minimize_rosenbrock("adam", 0.05, {"proximal-mu": mu}) for mu in (0.0, 2000.0))
    assert np.linalg.norm(held - START) < np.linalg.norm(free - START) / 3
