"""One round through a real ClientApp, for each pairing of a strategy and a kind of client."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager

from flwr_faaa import FAAA, LegacyFAAA
from flwr_faaa.experiment.grid import InProcessGrid

GOOD_TELEMETRY = {"fidelity": 0.99, "latency": 0.01, "instability": 1e-5}
ZERO_EXPONENTS = {"alpha": 0, "gamma": 0, "delta": 0}


def to_named_arrays(arrays):
    """A dict of arrays stays as it is; anything else is the model's one float array."""
    return arrays if isinstance(arrays, dict) else {"0": np.atleast_1d(np.array(arrays, float))}


def to_array_record(arrays):
    return ArrayRecord({name: Array(array) for name, array in to_named_arrays(arrays).items()})


@dataclass
class Reply:
    arrays: object
    example_count: int = 100
    metrics: dict = field(default_factory=GOOD_TELEMETRY.copy)


@dataclass
class RunResult:
    """`weights` and `left_out` are by the position of the reply."""

    arrays: dict | None
    metrics: dict
    weights: dict
    left_out: dict

    @property
    def model(self):
        (array,) = self.arrays.values()
        return array


def _create_result(strategy, arrays, metrics, clients):
    report = strategy.reports[1]
    weights, left_out = (
        {i: by_id[str(client)] for i, client in enumerate(clients) if str(client) in by_id}
        for by_id in (report.weights, report.left_out)
    )
    return RunResult(arrays, dict(metrics), weights, left_out)


def create_message_app(replies, mods=None):
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        reply = replies[context.node_config["partition-id"]]
        metrics = MetricRecord({"num-examples": reply.example_count, **reply.metrics})
        content = RecordDict({"arrays": to_array_record(reply.arrays), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


class StubClient(NumPyClient):
    def __init__(self, reply):
        self.reply = reply

    def fit(self, parameters, config):
        return (
            list(to_named_arrays(self.reply.arrays).values()),
            self.reply.example_count,
            self.reply.metrics,
        )

    def evaluate(self, parameters, config):
        return float(parameters[0].sum()), self.reply.example_count, self.reply.metrics


def create_numpy_app(replies, mods=None):
    def client_fn(context):
        return StubClient(replies[context.node_config["partition-id"]]).to_client()

    return ClientApp(client_fn, mods)


def collect_replies(strategy, app, nodes, start, server_round=1):
    """The replies to one training round, in the order of the nodes."""
    strategy.min_train_nodes = strategy.min_available_nodes = 1
    grid = InProcessGrid(app, nodes)
    messages = strategy.configure_train(server_round, to_array_record(start), ConfigRecord(), grid)
    return grid.send_and_receive(sorted(messages, key=lambda m: m.metadata.dst_node_id))


def _run_on_grid(strategy, app, nodes, start):
    reply_messages = collect_replies(strategy, app, nodes, start)
    arrays, metrics = strategy.aggregate_train(1, reply_messages)
    arrays = arrays and {name: array.numpy() for name, array in arrays.items()}
    return _create_result(
        strategy, arrays, metrics, [m.metadata.src_node_id for m in reply_messages]
    )


def run_message_round(start, replies, mods=None, **keywords):
    return _run_on_grid(FAAA(**keywords), create_message_app(replies, mods), len(replies), start)


def run_numpy_round(start, replies, mods=None, **keywords):
    strategy = FAAA(numpy_clients=True, **keywords)
    return _run_on_grid(strategy, create_numpy_app(replies, mods), len(replies), start)


def to_parameters(arrays):
    return ndarrays_to_parameters(list(to_named_arrays(arrays).values()))


def create_fit_results(replies):
    return [
        (
            SimpleNamespace(cid=str(i)),
            FitRes(
                Status(Code.OK, ""), to_parameters(reply.arrays), reply.example_count, reply.metrics
            ),
        )
        for i, reply in enumerate(replies)
    ]


def run_legacy_round(start, replies, **keywords):
    strategy = LegacyFAAA(**keywords)
    strategy.min_fit_clients = strategy.min_available_clients = 0
    strategy.configure_fit(1, to_parameters(start), SimpleClientManager())
    result, metrics = strategy.aggregate_fit(1, create_fit_results(replies), [])
    arrays = result and dict(
        zip(to_named_arrays(start), parameters_to_ndarrays(result), strict=False)
    )
    return _create_result(strategy, arrays, metrics, range(len(replies)))
