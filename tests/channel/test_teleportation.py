"""The fast link against circuits on Aer, and against the closed forms."""

import numpy as np
import pytest
from pytest import approx
from qiskit import QuantumCircuit
from qiskit_aer import AerSimulator
from qiskit_aer.noise import depolarizing_error
from scipy import stats

from flwr_faaa.aggregation.angles import wrap_angle
from flwr_faaa.channel.links import DepolarizingLink, FiberLink
from flwr_faaa.channel.teleport import sample_aer_counts, sample_analytic_counts
from flwr_faaa.channel.transmission import transmit_qubits


def send(link, angles, teleportation="exact", seed=0):
    """The errors of so many random angles, and the telemetry."""
    rng = np.random.default_rng(seed)
    phases = rng.uniform(-np.pi, np.pi, angles)
    result = link.teleport_phases(phases, rng, link.copies, teleportation)
    return wrap_angle(result.phases - phases), {**result.telemetry, "link-seconds": result.duration}


def compute_mean_telemetry(link, rounds=200):
    rows = [send(link, 4, seed=seed)[1] for seed in range(rounds)]
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


def run_textbook_teleportation(phase, axis, depolarizing, shots):
    """With a real Bell measurement and classically controlled corrections."""
    circuit = QuantumCircuit(3, 3)
    circuit.u(np.pi / 2, phase, 0, 0)
    circuit.h(1)
    circuit.cx(1, 2)
    circuit.append(depolarizing_error(depolarizing, 2), [1, 2])
    circuit.cx(0, 1)
    circuit.h(0)
    circuit.measure([0, 1], [0, 1])
    with circuit.if_test((circuit.clbits[1], 1)):
        circuit.x(2)
    with circuit.if_test((circuit.clbits[0], 1)):
        circuit.z(2)
    circuit.rz(-axis, 2)
    circuit.h(2)
    circuit.measure(2, 2)
    counts = AerSimulator(seed_simulator=0).run(circuit, shots=shots).result().get_counts()
    return sum(number for bits, number in counts.items() if bits[0] == "0")


@pytest.mark.parametrize("count", [sample_analytic_counts, sample_aer_counts])
@pytest.mark.parametrize(
    ("phase", "axis", "depolarizing"), [(0.7, 0.7, 0.3), (0.7, np.pi / 2, 0.12), (-2.5, 0.0, 0.0)]
)
def test_counts_agree_with_textbook_teleportation(count, phase, axis, depolarizing):
    shots, rng = 2000, np.random.default_rng(0)
    actual = count(np.full(10, phase), np.full(10, axis), np.full(10, shots), rng, 1 - depolarizing)
    expected = run_textbook_teleportation(phase, axis, depolarizing, shots)
    assert stats.binomtest(expected, shots, actual.mean() / shots).pvalue > 1e-3
    assert len(set(actual)) > 5


def test_errors_and_telemetry_have_the_same_distribution_as_on_aer():
    link = DepolarizingLink(depolarizing=0.3, copies=33, drift=0.1)
    on_aer, measured = send(link, 250, "aer")
    exact, expected = send(link, 20_000, seed=1)[0], compute_mean_telemetry(link)
    assert stats.ks_2samp(on_aer, exact).pvalue > 1e-3
    assert np.var(on_aer) == approx(np.var(exact), rel=0.25)
    assert measured["fidelity"] == approx(expected["fidelity"], abs=0.05)


@pytest.mark.parametrize(
    ("depolarizing", "copies", "drift"), [(0.02, 2048, 0), (0.5, 512, 0), (0.12, 256, 0.1)]
)
def test_probes_measure_the_noise_of_the_angles(depolarizing, copies, drift):
    link = DepolarizingLink(depolarizing=depolarizing, copies=copies, drift=drift, latency=0.05)
    contrast = 1 - depolarizing
    variance = (2 / contrast**2 - 0.5) / copies + drift**2
    errors, telemetry = send(link, 20_000)[0], compute_mean_telemetry(link)
    fidelity = (1 + contrast * np.exp(-(drift**2) / 2)) / 2

    assert np.mean(errors) == approx(0, abs=4 * np.sqrt(variance / 20_000))
    assert np.var(errors) == approx(variance, rel=0.05)
    assert telemetry["noise-variance"] == approx(variance, rel=0.07)
    assert telemetry["fidelity"] == approx(fidelity, abs=1e-3)
    from_drift = (contrast * drift**2) ** 2 / 8
    assert telemetry["instability"] == approx(fidelity * (1 - fidelity) / copies + from_drift, 0.1)
    assert telemetry["latency"] == approx(0.05, rel=0.01)


def test_telemetry_is_resampled_each_round():
    first, second = (
        send(DepolarizingLink(depolarizing=0.1, copies=64), 4, seed=s)[1] for s in (0, 1)
    )
    assert [key for key in first if first[key] == second[key]] == ["bell-pairs"]


def test_every_teleported_qubit_is_counted_as_a_bell_pair_and_takes_time():
    teleported = []

    def sample_counts(phases, axes, shots, rng):
        teleported.append(shots.sum())
        return shots

    result = transmit_qubits(
        np.zeros(100),
        np.random.default_rng(0),
        copies=1001,
        sample_counts=sample_counts,
        sample_duration=DepolarizingLink(
            depolarizing=0.1, copies=1001, latency=0.02
        ).sample_duration,
    )
    assert result.telemetry["bell-pairs"] == sum(teleported) == (100 + 48) * 1001
    assert result.duration == approx(0.02 * sum(teleported), rel=0.01)


@pytest.mark.parametrize("pair_fidelity", [0.25, 0.5, 0.9, 1.0])
def test_pair_of_fidelity_f_teleports_with_two_f_plus_one_over_three(pair_fidelity):
    link = FiberLink(length_km=10, pair_fidelity=pair_fidelity, memory_coherence=1e9, copies=4096)
    assert compute_mean_telemetry(link, 20)["fidelity"] == approx(
        (2 * pair_fidelity + 1) / 3, abs=2e-3
    )


@pytest.mark.parametrize(
    ("km", "source_rate", "success", "attempt_seconds"),
    [(0, 1e6, 0.32, 1e-6), (50, 1e6, 0.032, 2.5e-4), (100, 100, 0.0032, 1e-2)],
)
def test_latency_follows_from_loss_and_the_speed_of_light(
    km, source_rate, success, attempt_seconds
):
    link = FiberLink(length_km=km, detector_efficiency=0.8, source_rate=source_rate, copies=256)
    assert link.success_probability == approx(success)
    expected = attempt_seconds / success + km / 2e5
    assert compute_mean_telemetry(link, 20)["latency"] == approx(expected, rel=0.01)


def test_memory_decay_and_waiting_agree_with_attempts_drawn_one_by_one():
    link = FiberLink(length_km=50, memory_coherence=0.01, pair_fidelity=0.94, copies=1024)
    rng = np.random.default_rng(0)
    waits = (rng.geometric(0.5 * 0.1 * 0.9**2, 200_000) + 1) * 50e3 / 2e8
    werner = (4 * 0.94 - 1) / 3 * np.exp(-waits / 0.01)
    fidelity = np.mean((2 * (3 * werner + 1) / 4 + 1) / 3)
    telemetry = compute_mean_telemetry(link)

    assert telemetry["fidelity"] == approx(fidelity, abs=1.5e-3)
    assert telemetry["instability"] == approx(fidelity * (1 - fidelity) / 1024, rel=0.1)
    assert stats.ks_2samp([link.sample_duration(1, rng) for _ in range(3000)], waits).pvalue > 1e-3


def test_longest_and_lossiest_fibre_carries_only_noise():
    errors, telemetry = send(FiberLink(length_km=500, attenuation=10, copies=64), 5000)
    assert np.var(errors) == approx(np.pi**2 / 3, rel=0.1)
    assert telemetry["fidelity"] == approx(0.5, abs=0.06)
