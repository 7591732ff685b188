"""What a run will ask of paid devices, checked against the budgets before anything is sent."""

from collections.abc import Iterable
from logging import WARNING

from flwr.common import log

from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.server.dispatcher import DEFAULT_TIMEOUT_SECONDS
from flwr_faaa.app.settings import Settings
from flwr_faaa.models.base import Model
from flwr_faaa.quantum.backends import Cost, check_budget, estimate_cost, is_paid


def check_paid_work(settings: Settings, model: Model, clients: Iterable[ClientInfo]) -> float:
    """Log and check each paid client's cost, and return the seconds that its round may take.

    A model without `count_circuit_calls` has no estimate; the ledger still enforces the budgets.
    """
    timeout, simulated_total = DEFAULT_TIMEOUT_SECONDS, Cost()
    round_count = settings.rounds.round_count
    for client in clients:
        if not is_paid(client.backend) or not hasattr(model, "count_circuit_calls"):
            continue
        options = settings.with_values(client.budgets).backend
        calls = model.count_circuit_calls(settings.client_training, client.row_count)
        costs = (estimate_cost(client.backend, options, n * round_count, size) for n, size in calls)
        cost = sum(costs, Cost())
        log(
            WARNING,
            "%s will send %s up to %s.",
            client.name,
            client.backend,
            cost.format_with_qpu_time(),
        )
        if client.simulated_node_count:  # simulated clients share the run's budget
            cost = simulated_total = simulated_total + cost
        else:
            check_budget(client.backend, options, cost)
        timeout = max(timeout, cost.jobs / round_count * options.job_timeout)
    if simulated_total.jobs:
        check_budget(next(filter(is_paid, settings.backend.backends)), options, simulated_total)
    return timeout
