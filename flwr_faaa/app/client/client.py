"""A client's replies to the server's three messages."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays, unflatten_arrays
from flwr_faaa.aggregation.limits import (
    ACCURACY_ROWS,
    GLOBAL_ACCURACY,
    GLOBAL_LOSS,
    MINORITY_SHARE,
)
from flwr_faaa.aggregation.weights import ACCURACY
from flwr_faaa.app import messages
from flwr_faaa.app.client.node import NodeContext
from flwr_faaa.app.client.privacy import PrivateRelease
from flwr_faaa.app.client.training import (
    train_local_baseline,
    train_one_round,
    train_personal_model,
)
from flwr_faaa.app.messages import ClientInfo, derive_seed_sequence
from flwr_faaa.channel.transmission import CLASSICAL_TELEMETRY
from flwr_faaa.data import Samples, summarise
from flwr_faaa.flower import records
from flwr_faaa.flower.internals import create_unchecked_record, get_record_values
from flwr_faaa.models.base import Model
from flwr_faaa.models.options import SERVER_ADAM
from flwr_faaa.privacy.scores import compute_private_metrics
from flwr_faaa.tasks.base import Statistics

_MAX_SCORED_TRAIN_ROWS = 512


class QuantumClient:
    """Handles one message, whose `content` has the records that `app.messages` names."""

    def __init__(self, node: NodeContext, content: RecordDict) -> None:
        self._node, self._settings = node, node.settings
        self._content = get_record_values(content)
        self._job = get_record_values(content[messages.JOB])
        self._server_round: int = self._job.get(messages.ROUND, 0)

    def query(self) -> RecordDict:
        """Describe the client or, given the spec, check that its back end can run the model."""
        node, settings = self._node, self._settings
        if settings.privacy.is_enabled:
            node.privacy_ledger.check_run(node.job.run_id, settings.privacy.budget)
        if messages.SPEC in self._job:
            self._get_training_model()
            node.job.models.spec.encoder.encode(node.shard.train)
            return RecordDict()
        if settings.privacy.is_enabled and messages.BUDGET_SHARE in self._job:
            text = self._release.release_statistics().model_dump_json()
            return RecordDict({messages.RESULTS: ConfigRecord({messages.STATISTICS: text})})
        summary = summarise(
            node.shard.train,
            settings.encoding,
            private=settings.privacy.is_enabled,
            data_version=settings.data.data_version,
        )
        if settings.privacy.is_enabled and not settings.is_release_0_1_privacy:
            summary = summary.model_copy(update={"classes": ()})  # one row can add a name
        info = ClientInfo(
            index=node.index,
            name=node.options.name or node.shard.name,
            simulated_node_count=node.options.num_partitions if node.options.is_simulated else None,
            row_count=len(node.shard.train),
            class_counts=summary.class_counts,
            fingerprint=node.fingerprint,
            backend=node.backend.name,
            is_paid=node.is_paid,
            budgets={k: v for k, v in settings.backend.to_flat().items() if k.endswith("-budget")},
            summary=summary,
        )
        results = ConfigRecord({messages.CLIENT_INFO: info.model_dump_json()})
        return RecordDict({messages.RESULTS: results})

    def train(self) -> RecordDict:
        """Train, apply privacy and the link, and score the received model on the way."""
        node, start = self._node, self._read_arrays()
        config = self._read_config()
        model = self._get_training_model()
        if self._settings.privacy.is_enabled:
            trained = self._release.release_parameters(model)
        else:
            trained = train_one_round(node, model, start, self._server_round, config)
        metrics: dict[str, Any] = {messages.NUM_EXAMPLES: len(node.shard.train)}
        reply: dict[str, Any] = {}
        results: dict[str, Any] = {}
        if gpu_name := node.job.models.get_gpu_name(node.backend):
            results[messages.GPU] = gpu_name
        if not self._settings.privacy.is_enabled:
            metrics |= self._score_round(start, trained)
            if self._settings.rounds.is_personalized:
                local = trained
                if self._settings.training.optimizer == SERVER_ADAM:
                    local = train_personal_model(node, start, self._server_round)
                results[messages.LOCAL_MODEL] = flatten_arrays(local).tobytes()
        if results:
            reply[messages.RESULTS] = ConfigRecord(results)
        if self._settings.training.freeze_circuit:
            received, telemetry = trained, CLASSICAL_TELEMETRY  # the angles have not moved
        else:
            received, telemetry = node.job.uplink.send(
                trained, start, node.index, self._server_round
            )
        reply[messages.ARRAYS] = records.to_record(received)
        reply[messages.METRICS] = create_unchecked_record(MetricRecord, metrics | telemetry)
        return create_unchecked_record(RecordDict, reply)

    def evaluate(self) -> RecordDict:
        """Score the final models on the held-out rows."""
        node, parameters, rows = self._node, self._read_arrays(), self._node.shard.held_out
        is_private = self._settings.privacy.is_enabled
        if not len(rows) or (is_private and not self._release.has_scores):
            return RecordDict({messages.METRICS: MetricRecord({messages.NUM_EXAMPLES: 0})})
        if is_private:
            statistics = self._release.release_scores(self._scoring_model)
            scores = self._select_metric(messages.HELD_OUT, statistics)
        else:
            statistics = self._compute_statistics(parameters, rows)
            scores = self._score_held_out(parameters, statistics)
        metrics = {messages.NUM_EXAMPLES: len(rows), messages.HELD_OUT_ROWS: len(rows)} | scores
        if self._settings.rounds.is_personalized:
            alone = self._compute_statistics(train_local_baseline(node), rows, node.personal_offset)
            metrics |= self._select_metric(messages.LOCAL_ONLY, alone)
        text = json.dumps({name: np.asarray(value).tolist() for name, value in statistics.items()})
        results = ConfigRecord({messages.STATISTICS: text})
        return RecordDict({messages.METRICS: MetricRecord(metrics), messages.RESULTS: results})

    def _read_config(self) -> dict[str, Any]:
        """A copy of the strategy's config, which a user's model may change."""
        return dict(self._content.get(messages.CONFIG, {}))

    def _read_arrays(self) -> Arrays:
        self._node.check_unchanged(self._job[messages.FINGERPRINT])
        return records.to_arrays(self._content[messages.ARRAYS])

    @cached_property
    def _release(self) -> PrivateRelease:
        parameters = self._read_arrays() if messages.ARRAYS in self._content else {}
        config = self._read_config()
        return PrivateRelease(self._node, self._job, parameters, config)

    def _get_training_model(self) -> Model:
        ledger = self._node.get_ledger_directory(self._job[messages.LEDGER])
        return self._get_model(messages.TRAINING_SHOTS, ledger)

    @cached_property
    def _scoring_model(self) -> Model:
        """On the node's own back end, unless that is paid for."""
        if self._node.is_paid:
            return self._node.job.models.noiseless_model
        return self._get_model(messages.CLIENT_SHOTS, Path())

    def _get_model(self, purpose: int, ledger: Path) -> Model:
        node = self._node
        if (model := node.job.models.find_exact_model(node.backend)) is not None:
            return model
        seed = derive_seed_sequence(self._settings.seed, purpose, node.index, self._server_round)
        if self._settings.privacy.is_enabled:
            seed = self._release.shot_seed
        return node.job.models.get_model(node.backend, seed, ledger)

    def _score_round(self, start: Arrays, trained: Arrays) -> dict[str, Any]:
        shard = self._node.shard
        scores: dict[str, Any] = {}
        if self._converges_locally:
            largest_count = max(shard.train.class_counts.values(), default=0)
            scores[MINORITY_SHARE] = 1 - largest_count / len(shard.train)
        if self._job[messages.SCORE_HELD_OUT_ROWS] and len(shard.held_out):
            scores |= self._score_held_out(start, self._compute_statistics(start, shard.held_out))
        if self._settings.training.optimizer == SERVER_ADAM:
            scores |= self._score_received_model(start)
        elif self._job[messages.SCORE_TRAIN_ROWS]:
            stride = -(-len(shard.train) // _MAX_SCORED_TRAIN_ROWS)
            offset = self._node.get_output_offset(self._settings.training)
            scores |= self._select_metric(
                "", self._compute_statistics(trained, shard.train, offset, stride)
            )
        return scores

    def _score_received_model(self, start: Arrays) -> dict[str, Any]:
        """One gradient step trains no model of its own, so the received one is scored."""
        node, task = self._node, self._node.job.models.task
        rows, name = node.shard.train, task.primary_metric.name
        stride = -(-len(rows) // ACCURACY_ROWS)
        metrics = task.compute_metrics(self._compute_statistics(start, rows, stride=stride))
        scores = {name: metrics[name], GLOBAL_LOSS: metrics.get("loss")}
        if name == ACCURACY:
            scores[GLOBAL_ACCURACY] = metrics[name]
            # The label check compares clients, so all must score the same classifier.
            if self._has_simulated_noise:
                model = node.job.models.noiseless_model
                statistics = self._compute_statistics(start, rows, stride=stride, model=model)
                scores[GLOBAL_ACCURACY] = task.compute_metrics(statistics)[name]
        return {key: float(value) for key, value in scores.items() if value is not None}

    @property
    def _has_simulated_noise(self) -> bool:
        name, gate_error, readout_error = self._node.backend
        return bool(gate_error or readout_error) or name.startswith("fake_")

    @property
    def _converges_locally(self) -> bool:
        """Adam normalizes its steps, and `server-adam` takes only one."""
        default = "adam" if self._settings.model.is_variational else None
        return (self._settings.training.optimizer or default) not in (SERVER_ADAM, "adam")

    def _score_held_out(self, parameters: Arrays, statistics: Statistics) -> dict[str, Any]:
        rows = self._node.shard.held_out
        scores = self._select_metric(messages.HELD_OUT, statistics)
        if messages.PERSONAL_MODEL in self._job:
            personal = unflatten_arrays(
                np.frombuffer(self._job[messages.PERSONAL_MODEL]), parameters
            )
            statistics = self._compute_statistics(personal, rows, self._node.personal_offset)
            scores |= self._select_metric(messages.PERSONAL, statistics)
        return {messages.HELD_OUT_ROWS: len(rows)} | scores

    def _compute_statistics(
        self,
        parameters: Arrays,
        rows: Samples,
        offset: np.ndarray | float = 0.0,
        stride: int = 1,
        model: Model | None = None,
    ) -> Statistics:
        models = self._node.job.models
        inputs = np.ascontiguousarray(models.spec.encoder.encode(rows)[::stride])
        outputs = (model or self._scoring_model).compute_outputs(parameters, inputs) + offset
        return models.task.compute_statistics(outputs, models.task.encode_targets(rows)[::stride])

    def _select_metric(self, prefix: str, statistics: Statistics) -> dict[str, Any]:
        task = self._node.job.models.task
        if self._settings.privacy.is_enabled:
            metrics = compute_private_metrics(task, statistics, len(self._node.shard.held_out))
        else:
            metrics = task.compute_metrics(statistics)
        value = metrics[task.primary_metric.name]
        return {} if value is None else {prefix + task.primary_metric.name: float(value)}
