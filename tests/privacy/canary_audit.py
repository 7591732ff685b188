"""A membership audit of whole private runs. Run this file for the figures in docs/privacy.md.

Each client is one trial: it has a mislabelled canary row, or a row of no class in its place. The
auditor knows every other row, reads every message, and takes the likelihood-ratio test.
"""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy import stats

from flwr_faaa.app.settings import Settings
from flwr_faaa.data import FederatedDataset, Shard, as_samples, load_federation
from flwr_faaa.experiment import simulate
from flwr_faaa.experiment.grid import InProcessGrid
from flwr_faaa.models.factories import get_spec_factory
from flwr_faaa.quantum.backends.builtin import EngineBackend
from flwr_faaa.tasks import create_task

_ROW_COUNT, _CONFIDENCE = 10, 0.95


class AuditResult(NamedTuple):
    stated_epsilon: float
    epsilon_lower_bound: float
    separation: float
    """Of members and non-members, in standard deviations: an estimate of μ."""


def audit_membership(epsilon, trial_count, round_count):
    """Train `trial_count` clients, and bound ε from below with 95 % confidence."""
    test = load_federation(Settings.from_flat({}).data).test
    sequences = [*test.values[: _ROW_COUNT - 1], "ACGT" * 25 + "A" * 100]
    labels = test.labels[: _ROW_COUNT - 1].tolist()
    absent, present = (as_samples(sequences, [*labels, name]) for name in ("none", "worm"))
    is_member = np.arange(trial_count) % 2 == 1
    shards = [
        Shard(str(i), present if m else absent, test.take([])) for i, m in enumerate(is_member)
    ]
    values = {"dp-epsilon": epsilon, "dp-clip": 0.01, "links": "ideal", "rule": "fedavg"}
    values |= {"optimizer": "server-adam", "num-server-rounds": round_count, "learning-rate": 0.02}
    values["depth"] = 3
    run, starts, results = _record_run(values, FederatedDataset(shards, test))

    spec, training = (
        run.model.spec,
        Settings.from_flat(run.settings | {"data": "x"}).client_training,
    )
    task = create_task(spec.task)
    model = get_spec_factory(spec).build_model(spec, task, EngineBackend())
    inputs, targets = spec.encoder.encode(present), task.encode_targets(present)
    scores, energy = np.zeros(trial_count), 0.0
    for start, replies in zip(starts, results, strict=True):
        (gradients,) = model.compute_row_gradients(
            {"0": start},
            inputs,
            lambda outputs: _ROW_COUNT * task.compute_loss(outputs, targets)[1],
        ).values()
        gradients /= np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True) / 0.01, 1)
        deltas = (start - replies + np.pi) % (2 * np.pi) - np.pi
        noisy_sums = deltas * _ROW_COUNT / training.learning_rate
        scores += (noisy_sums - gradients[:-1].sum(axis=0)) @ gradients[-1]
        energy += gradients[-1] @ gradients[-1]

    members, others = scores[is_member], scores[~is_member]
    separation = (members.mean() - others.mean()) / np.sqrt((members.var() + others.var()) / 2)
    # The threshold is fixed in advance, at the members' expected score.
    true_positive_rate = _compute_interval(members > energy).low
    false_positive_rate = _compute_interval(others > energy).high
    bound = np.log(max(true_positive_rate - run.summary["dp-delta"], 1e-9) / false_positive_rate)
    return AuditResult(run.summary["dp-epsilon-spent"], max(float(bound), 0.0), float(separation))


def _record_run(values, dataset):
    """The run, each round's global model, and the clients' replies by round and client."""
    starts, results = {}, {}
    push, pull = InProcessGrid.push_messages, InProcessGrid.pull_messages

    def record_push(grid, messages):
        if messages[0].metadata.message_type == "train":
            starts[len(starts)] = messages[0].content["arrays"].to_numpy_ndarrays()[0]
        return push(grid, messages)

    def record_pull(grid, message_ids):
        replies = list(pull(grid, message_ids))
        for reply in replies:
            if "arrays" in reply.content:
                index = grid.contexts[reply.metadata.src_node_id].node_config["partition-id"]
                array = reply.content["arrays"].to_numpy_ndarrays()[0]
                results.setdefault(len(starts), {})[index] = array
        return replies

    with patch.multiple(InProcessGrid, push_messages=record_push, pull_messages=record_pull):
        run = simulate(values, data=dataset)
    arrays = [np.array([r[index] for index in sorted(r)]) for r in results.values()]
    return run, list(starts.values()), arrays


def _compute_interval(is_positive):
    """Clopper and Pearson's interval, of which one side is used."""
    return stats.binomtest(int(is_positive.sum()), len(is_positive)).proportion_ci(_CONFIDENCE)


if __name__ == "__main__":
    for stated in (1, 4):
        print(audit_membership(stated, 1000, 10))
