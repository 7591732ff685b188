"""The server's part in a private run: it divides the budget, and each node enforces it."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flwr_faaa.app import messages
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.server.registry import ClientRegistry
from flwr_faaa.app.server.sampling import sample_clients
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import Dataset, DataSummary, check_sites, collect_federation, read_samples
from flwr_faaa.data.datasets import has_public_test_rows
from flwr_faaa.data.names import format_names
from flwr_faaa.data.summary import MIN_ROWS_FOR_MEAN
from flwr_faaa.errors import InputError
from flwr_faaa.privacy.accounting import PrivacyCost
from flwr_faaa.privacy.statistics import (
    PrivateStatistics,
    add_pooled_statistics,
    choose_statistics_share,
)
from flwr_faaa.tasks.classification import sort_class_names

_logger = logging.getLogger(__name__)


def protects_test_rows(settings: Settings, dataset: Dataset | None) -> bool:
    """Whether the guarantee covers the server's test rows, which are a part of the user's data."""
    if dataset is None or not settings.privacy.is_enabled or settings.data.data_version < 3:
        return False
    return not has_public_test_rows(dataset)


def collect_private_statistics(
    registry: ClientRegistry, job: Mapping[str, Any], settings: Settings, dataset: Dataset | None
) -> tuple[Settings, list[DataSummary]]:
    """Spend `dp-statistics-share` of the budget to complete the clients' summaries.

    Returns:
        `settings` with that share resolved, and the summaries for the encoder and the task.
    """
    clients = [client for client in registry.clients.values() if client.summary]
    summaries = [client.summary for client in clients if client.summary]
    is_classification = all(summary.task != "regression" for summary in summaries)
    classes = _list_public_classes(settings, dataset) if is_classification else []
    options, share = settings.privacy, settings.privacy.dp_statistics_share
    if share is None:
        share = choose_statistics_share(
            summaries, options.dp_unit, options.budget, len(classes) > 1
        )
    statistics = [PrivateStatistics()] * len(clients)
    if share:
        replies = registry.query_clients({**job, messages.BUDGET_SHARE: share})
        statistics = [_parse_statistics(client, replies.get(client.index)) for client in clients]
    summaries = add_pooled_statistics(summaries, statistics)
    settings = settings.with_values({"dp-statistics-share": share})
    if not is_classification:
        return settings, summaries

    selected, sites = settings.data.selected_classes, {}
    for client, summary, reply in zip(clients, summaries, statistics, strict=True):
        counts = reply.class_counts.items()
        client.class_counts = {
            name: min(n, client.row_count) for name, n in counts if name in (selected or [name])
        }
        names = (*summary.classes, *client.class_counts)
        sites[client.name] = summary.model_copy(update={"classes": names, "moments": None})
        classes += names
    if dataset is None:
        check_sites(sites, settings.data)
    if len(all_classes := sort_class_names(classes)) < 2:
        raise InputError(
            "Private clients name a class only if so many rows have it that the noise hides each "
            "one, and fewer than two classes passed. List them with the setting classes."
        )
    if dataset is not None and (ignored := _count_class_rows(dataset).keys() - all_classes):
        _logger.warning(
            "The class %s has so few rows that its name would reveal them, and is not trained. "
            "If the name is public, list all classes with the setting classes.",
            format_names(sorted(ignored)),
        )
    return settings, [summary.model_copy(update={"classes": all_classes}) for summary in summaries]


def compute_round_share(settings: Settings, clients: Iterable[ClientInfo]) -> float:
    """The share of the budget for one round, such that the most often sampled client spends all."""
    round_count = settings.rounds.round_count
    if settings.rounds.clients_per_round and not settings.is_release_0_1_privacy:
        indices = [client.index for client in clients if client.first_round == 1]
        samples = (sample_clients(indices, settings, r) for r in range(1, round_count + 1))
        round_count = max(Counter(index for sample in samples for index in sample).values())
    return (1 - (settings.privacy.dp_statistics_share or 0.0)) / round_count


def summarize_privacy(
    settings: Settings, round_share: float, request_counts: Iterable[int], is_evaluated: bool
) -> dict[str, Any]:
    """The entries of a private run's summary. Its ε is that of the client that spent most.

    Args:
        round_share: From `compute_round_share`.
        request_counts: For each client, the rounds in which it may have been asked to train.
        is_evaluated: Whether held-out rows were scored, which spends a whole budget.
    """
    options, budget = settings.privacy, settings.privacy.budget
    share = (options.dp_statistics_share or 0.0) + round_share * max(request_counts)
    spent = PrivacyCost(budget.mu_squared * (1 if is_evaluated else min(share, 1)), budget.delta)
    return {
        "dp-epsilon-spent": float(f"{spent.compute_epsilon(options.dp_delta):.10g}"),
        "dp-delta": options.dp_delta,
        "dp-unit": options.dp_unit,
    }


def _list_public_classes(settings: Settings, dataset: Dataset | None) -> list[str]:
    """The setting `classes`, a simulation's common classes, or those of public test rows."""
    if selected := settings.data.selected_classes:
        return selected
    if dataset is not None and protects_test_rows(settings, dataset):
        return [name for name, n in _count_class_rows(dataset).items() if n >= MIN_ROWS_FOR_MEAN]
    if dataset is not None:
        return list(collect_federation(dataset).test.class_counts)
    if settings.data.test_data:
        return list(read_samples(Path(settings.data.test_data), settings.data).class_counts)
    return []


def _count_class_rows(dataset: Dataset) -> Counter[str]:
    federation = collect_federation(dataset)
    parts = (federation.test, *(shard.train for shard in federation.shards))
    return sum((Counter(part.class_counts) for part in parts), Counter[str]())


def _parse_statistics(client: ClientInfo, results: Mapping[str, Any] | None) -> PrivateStatistics:
    if results is None:
        return PrivateStatistics()
    try:
        return PrivateStatistics.model_validate_json(results[messages.STATISTICS])
    except (KeyError, ValidationError):
        raise InputError(f"Cannot start: {client.name} sent invalid statistics.") from None
