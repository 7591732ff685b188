import subprocess
import sys

import pytest
from pydantic import ValidationError

from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends import (
    BackendOptions,
    Cost,
    check_backend,
    check_budget,
    estimate_cost,
)


def test_list_of_back_ends_repeats_over_the_clients():
    options = BackendOptions(backend="exact, aer,fake_manila")
    assert [options.get_backend_name(index) for index in (0, 1, 2, 4)] == [
        "exact",
        "aer",
        "fake_manila",
        "aer",
    ]


@pytest.mark.parametrize("name", ["", "gpu", "aer,", "fake_", "IBM_torino", "aer,qasm"])
def test_unknown_name_is_refused_with_the_choices(name):
    with pytest.raises(ValidationError, match="exact, aer, fake_<device>"):
        BackendOptions(backend=name)


def test_only_exact_runs_without_shots():
    assert BackendOptions().get_shots("exact") is None
    assert BackendOptions().get_shots("aer") == 1024
    assert BackendOptions(shots=7).get_shots("exact") == 7


def test_unknown_device_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"no fake_atlantis.*fake_manila.*fake_torino"):
        check_backend("fake_atlantis", BackendOptions(), 2)


@pytest.mark.parametrize(("backend", "fits", "too_many"), [("fake_manila", 5, 6), ("aer", 20, 64)])
def test_circuit_wider_than_its_device_is_refused(backend, fits, too_many):
    check_backend(backend, BackendOptions(), fits)
    with pytest.raises(InputError, match=f"has {too_many} qubits and {backend} has"):
        check_backend(backend, BackendOptions(), too_many)


@pytest.mark.parametrize("backend", ["fake_manila", "ibm_torino"])
def test_missing_extra_is_named(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "qiskit_ibm_runtime", None)
    with pytest.raises(InputError, match=r"flwr-faaa\[ibm\]"):
        check_backend(backend, BackendOptions(), 2)


def test_call_past_ten_million_executions_costs_two_jobs():
    options = BackendOptions(shots=4096)
    assert estimate_cost("ibm_torino", options, 3, 2441) == Cost(3, 3 * 2441 * 4096)
    assert estimate_cost("ibm_torino", options, 3, 2442).jobs == 6
    assert estimate_cost("exact", BackendOptions(), 3, 10) == Cost()
    assert str(Cost(1, 500) + Cost(2, 1000)) == "3 jobs, 1,500 shots"


def test_paid_work_needs_a_budget_that_covers_it():
    cost = Cost(2, 5000)
    check_budget("fake_torino", BackendOptions(), cost)
    check_budget("ibm_torino", BackendOptions(shot_budget=5000), cost)
    for options in (BackendOptions(), BackendOptions(shot_budget=4999)):
        with pytest.raises(InputError, match="shot-budget=5000"):
            check_budget("ibm_torino", options, cost)


def test_importing_the_package_loads_no_simulator():
    script = "import sys, flwr_faaa.quantum.backends; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"qiskit_aer", "qiskit_ibm_runtime"}.isdisjoint(loaded)
