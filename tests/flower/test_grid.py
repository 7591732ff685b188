"""`InProcessGrid` isolates nodes and runs from each other, as a network does."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedMedian
from flwr.supercore.task_identity import TaskIdentity

from flwr_faaa.experiment.grid import InProcessGrid


def create_reply(message, arrays):
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


def test_node_that_mutates_its_message_affects_no_other_node():
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays, config = message.content["arrays"], message.content["config"]
        assert (config.pop("rate"), config["steps"].pop()) == (0.1, 5)
        arrays["0"].data = ArrayRecord([arrays["0"].numpy() + 1])["0"].data
        return create_reply(message, arrays)

    initial, config = ArrayRecord([np.zeros(1)]), ConfigRecord({"rate": 0.1, "steps": [5]})
    result = FedAvg(fraction_evaluate=0).start(
        InProcessGrid(app, 4), initial, 2, train_config=config
    )
    assert (initial["0"].numpy(), result.arrays["0"].numpy()) == (0, 2)


def test_strategy_that_empties_replies_leaves_the_node_state_intact():
    app = ClientApp()

    @app.train()
    def train(message, context):
        return create_reply(message, context.state.setdefault("model", ArrayRecord([np.ones(1)])))

    grid = InProcessGrid(app, 2)
    result = FedMedian(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(1)]), 2)
    assert result.arrays["0"].numpy() == 1


@pytest.mark.parametrize("enclosing_run_id", [None, 12345])
def test_each_grid_has_its_own_run_and_keeps_an_enclosing_one(monkeypatch, enclosing_run_id):
    monkeypatch.setattr(TaskIdentity, "_run_id", enclosing_run_id)
    app = ClientApp()
    app.query()(lambda message, context: Message(RecordDict(), reply_to=message))
    grids = [InProcessGrid(app, 1), InProcessGrid(app, 1)]
    replies = [grid.send_and_receive([Message(RecordDict(), 100, "query")])[0] for grid in grids]
    assert [reply.metadata.run_id for reply in replies] == [grid.run.run_id for grid in grids]
    assert grids[0].run.run_id != grids[1].run.run_id
    assert enclosing_run_id in (None, TaskIdentity.run_id)
