"""The accountant against outside oracles, and the ledger's limits."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from flwr_faaa.errors import InputError
from flwr_faaa.privacy.accounting import (
    PrivacyCost,
    compute_budget,
    compute_delta,
    compute_epsilon,
    sum_costs,
)
from flwr_faaa.privacy.ledger import LEDGER_FILE, PrivacyLedger, PrivacyLimits

TRAINING, HELD_OUT = ("split", "training"), ("split", "held-out")


# From `pld.PLDAccountant(REPLACE_SPECIAL)` of Google's dp-accounting 0.7.0, for a composition of
# Gaussian mechanisms, each given as (noise multiplier, count).
@pytest.mark.parametrize(
    ("mechanisms", "delta", "expected_epsilon"),
    [
        ([(5.0, 20)], 1e-5, 3.84861),
        ([(5.0, 20)], 1e-8, 5.10377),
        ([(1.0, 1)], 1e-5, 4.37718),
        ([(30.0, 250)], 1e-5, 2.11398),
        ([(30.0, 250)], 1e-8, 2.86582),
        ([(7.6, 1), (4.9, 20)], 1e-5, 3.98599),
        ([(0.6, 10)], 1e-5, 35.63646),
        ([(0.6, 10)], 1e-8, 42.78741),
    ],
)
def test_epsilon_matches_dp_accounting(mechanisms, delta, expected_epsilon):
    costs = [PrivacyCost(sigma**-2) for sigma, count in mechanisms for _ in range(count)]
    assert sum_costs(costs).compute_epsilon(delta) == pytest.approx(expected_epsilon, abs=1e-4)


@given(st.floats(0.05, 6), st.floats(0, 8))
def test_delta_is_the_hockey_stick_divergence(mu, epsilon):
    def excess(x):
        return stats.norm.pdf(x, mu) - math.exp(epsilon) * stats.norm.pdf(x)

    crossing = epsilon / mu + mu / 2
    expected = integrate.quad(excess, crossing, crossing + 20, epsabs=1e-13)[0]
    assert compute_delta(mu, epsilon) == pytest.approx(expected, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("mu", [20, 26, 40, 1e3])
def test_large_budgets_neither_overflow_nor_lose_precision(mu):
    epsilon = compute_epsilon(mu, 1e-5)
    second_term = np.exp(epsilon + special.log_ndtr(-epsilon / mu - mu / 2))
    assert special.ndtr(mu / 2 - epsilon / mu) - second_term == pytest.approx(1e-5, rel=1e-6)


@given(st.floats(1e-3, 1e5), st.floats(1e-12, 0.1))
def test_budget_is_the_inverse_of_epsilon(epsilon, delta):
    assert compute_budget(epsilon, delta).compute_epsilon(delta) == pytest.approx(epsilon, 1e-9)


def record_release(ledger, run_id, release_id, share, rows=TRAINING, epsilon=2):
    budget = compute_budget(epsilon, 1e-5)
    ledger.record_release(run_id, budget, rows, release_id, PrivacyCost(share * budget.mu_squared))


def test_repeated_release_is_free_and_another_is_not(tmp_path):
    for release_id in "aabab":
        record_release(PrivacyLedger(tmp_path, PrivacyLimits()), "run", release_id, 0.5)
    with pytest.raises(InputError, match="exceed the run's dp-epsilon"):
        record_release(PrivacyLedger(tmp_path, PrivacyLimits()), "run", "c", 0.001)


def test_sides_of_one_split_share_a_budget_and_other_splits_do_not():
    ledger = PrivacyLedger(None, PrivacyLimits())
    record_release(ledger, "run", "a", 1, TRAINING)
    record_release(ledger, "run", "b", 1, HELD_OUT)
    assert ledger.compute_total_epsilon() == pytest.approx(2, abs=0.002)
    with pytest.raises(InputError, match="exceed"):
        record_release(ledger, "run", "c", 0.1, ("another split", "held-out"))


def test_total_cap_composes_runs_exactly(tmp_path):
    ledger = PrivacyLedger(tmp_path, PrivacyLimits(max_total_epsilon=4))
    for run_id in "abc":  # their sum would be 6
        record_release(ledger, run_id, "release", 1)
    assert 3.6 < ledger.compute_total_epsilon() < 3.8
    with pytest.raises(InputError, match="max-total-epsilon = 4"):
        ledger.check_run("d", compute_budget(2, 1e-5))
    with pytest.raises(InputError, match="max-total-epsilon = 4"):
        record_release(ledger, "d", "release", 1)
    ledger.check_run("c", compute_budget(2, 1e-5))


def test_concurrent_releases_cannot_overspend(tmp_path):
    def try_release(index):
        try:
            record_release(PrivacyLedger(tmp_path, PrivacyLimits()), "run", str(index), 0.1)
        except InputError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(try_release, range(24))) == 10


def test_damaged_ledger_stops_releases(tmp_path):
    ledger = PrivacyLedger(tmp_path, PrivacyLimits())
    record_release(ledger, "run", "a", 1)
    path = tmp_path / LEDGER_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | {"runs": {}}))
    with pytest.raises(InputError, match="damaged"):
        record_release(ledger, "run", "b", 1)
