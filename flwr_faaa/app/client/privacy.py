"""What a client sends in a private run. Every reply passes through its ledger."""

import hmac
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays, unflatten_arrays
from flwr_faaa.app import messages
from flwr_faaa.app.client.node import NodeContext
from flwr_faaa.app.client.training import create_training_context, fit_checked_parameters
from flwr_faaa.app.settings import KEYS_MUTABLE_ON_RESUME
from flwr_faaa.data import Samples
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import Model
from flwr_faaa.models.context import TrainingContext
from flwr_faaa.privacy.accounting import PrivacyCost
from flwr_faaa.privacy.mechanism import GaussianMechanism, sum_clipped_rows
from flwr_faaa.privacy.scores import is_builtin_task, release_scores
from flwr_faaa.privacy.statistics import PrivateStatistics, release_statistics
from flwr_faaa.privacy.training import fit_with_private_gradients
from flwr_faaa.tasks.base import Statistics

_TRAINING_ROWS, _HELD_OUT_ROWS = "training", "held-out"


class PrivateRelease:
    """One reply of a private client.

    Args:
        node: The client.
        job: The message's JOB record, which names the share of the budget to spend.
        parameters: The model in the message.
        config: The strategy's config in the message.
    """

    def __init__(
        self,
        node: NodeContext,
        job: Mapping[str, Any],
        parameters: Arrays,
        config: Mapping[str, Any],
    ) -> None:
        self._node, self._job, self._parameters, self._config = node, job, parameters, config
        self._options, self._budget = node.settings.privacy, node.settings.privacy.budget
        # If two different requests could share their noise, equal replies would reveal equal
        # values. So the key covers all that can change a value.
        flat = node.settings.to_stored()
        request = [
            {key: value for key, value in flat.items() if key not in KEYS_MUTABLE_ON_RESUME},
            [node.job.run_id, node.index, node.fingerprint],
            [job.get(key) for key in (messages.SPEC, messages.ROUND, messages.BUDGET_SHARE)],
            sorted(config.items()),
            [[name, array.shape, array.dtype.str] for name, array in parameters.items()],
        ]
        content = json.dumps(request, default=repr).encode()
        content += b"".join(array.tobytes() for array in parameters.values())
        key = hmac.digest(node.secret, content, "sha256")
        self._mechanism = GaussianMechanism(key)
        self.shot_seed = np.random.SeedSequence(int.from_bytes(hmac.digest(key, b"", "sha512")))
        """Secret, since with known draws one row's shots would shift those of the later rows."""

    @property
    def has_scores(self) -> bool:
        """Noise for a whole client would hide any score, and a user's task has no known bounds."""
        return self._options.is_per_record and is_builtin_task(self._node.job.models.task)

    def release_statistics(self) -> PrivateStatistics:
        """Noisy statistics of the training rows."""
        cost = replace(self._compute_cost(), delta=self._budget.delta)
        rows, unit = self._node.shard.train, self._options.dp_unit
        statistics = release_statistics(rows, unit, cost, self._mechanism)
        self._record_cost(_TRAINING_ROWS, cost)
        return statistics

    def release_parameters(self, model: Model) -> Arrays:
        """The result of one round's training."""
        node, start, cost = self._node, self._parameters, self._compute_cost()
        context = create_training_context(node, start, self._job[messages.ROUND], self._config)
        is_used = self._find_usable_rows(node.shard.train, context.task.spec.classes)
        context = replace(context, inputs=context.inputs[is_used], targets=context.targets[is_used])
        fit = self._fit_records if self._options.dp_unit == "record" else self._fit_client
        trained = fit(model, context, cost.mu)
        self._record_cost(_TRAINING_ROWS, cost)
        return trained

    def release_scores(self, model: Model) -> Statistics:
        """Noisy scores of the held-out rows. No training used them, so they get a whole budget."""
        models, rows = self._node.job.models, self._node.shard.held_out
        inputs, targets = models.spec.encoder.encode(rows), models.task.encode_targets(rows)
        is_used = self._find_usable_rows(rows, self._node.settings.data.selected_classes)
        outputs = np.empty((0, models.task.output_count))
        if is_used.any():
            outputs = model.compute_outputs(self._parameters, inputs[is_used])
        cost = PrivacyCost(self._budget.mu_squared)
        scores = release_scores(models.task, outputs, targets[is_used], cost.mu, self._mechanism)
        self._record_cost(_HELD_OUT_ROWS, cost)
        return scores

    def _fit_records(self, model: Model, context: TrainingContext, mu: float) -> Arrays:
        return fit_with_private_gradients(
            model,
            self._parameters,
            context,
            self._mechanism,
            max_norm=self._options.max_norm,
            mu=mu,
            row_count=len(self._node.shard.train),
            is_separable=is_builtin_task(context.task),
        )

    def _fit_client(self, model: Model, context: TrainingContext, mu: float) -> Arrays:
        start, max_norm = self._parameters, self._options.max_norm
        trained = fit_checked_parameters(model, start, context) if len(context.targets) else start
        base = flatten_arrays(start)
        delta = sum_clipped_rows((flatten_arrays(trained) - base)[None], max_norm)
        sensitivity = 2 * max_norm  # two clipped updates can lie a whole diameter apart
        return unflatten_arrays(base + self._mechanism.add_noise(delta, sensitivity / mu), start)

    def _find_usable_rows(self, rows: Samples, classes: Sequence[str]) -> np.ndarray:
        """A mask of the rows that the model can take, since an error would reveal the others.

        Args:
            classes: The labels to keep; empty for all.
        """
        encoder = self._node.job.models.spec.encoder
        norms = np.linalg.norm(encoder.encode(rows), axis=1)
        is_usable = np.isfinite(norms) & ((norms > 0) | (not encoder.amplitude))
        return is_usable & np.isin(np.asarray(rows.labels), classes) if classes else is_usable

    def _compute_cost(self) -> PrivacyCost:
        share = self._job.get(messages.BUDGET_SHARE)
        if not isinstance(share, float) or not 0 < share <= 1:
            raise InputError(f"{messages.BUDGET_SHARE} = {share!r}; expected a number in (0, 1].")
        return PrivacyCost(share * self._budget.mu_squared)

    def _record_cost(self, side: str, cost: PrivacyCost) -> None:
        node, release_id = self._node, self._mechanism.release_id
        rows = node.fingerprint, side
        node.privacy_ledger.record_release(node.job.run_id, self._budget, rows, release_id, cost)
