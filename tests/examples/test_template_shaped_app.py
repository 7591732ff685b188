"""The swap in an app shaped like Flower's PyTorch template: a state dict and no angles."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flwr_faaa import FAAA
from flwr_faaa.experiment.grid import InProcessGrid

torch = pytest.importorskip("torch")
app = ClientApp()


def make_net():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))


def compute_loss(message, context):
    net, client = make_net(), context.node_config["partition-id"]
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    torch.manual_seed(client)
    images = torch.randn(10 + 20 * client, 1, 4, 4)
    return (
        net,
        torch.nn.functional.cross_entropy(net(images), images[:, 0, 0, :3].argmax(1)),
        images,
    )


@app.train()
def train(message, context):
    net, loss, images = compute_loss(message, context)
    loss.backward()
    torch.optim.SGD(net.parameters(), lr=message.content["config"]["lr"]).step()
    metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(images)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    _, loss, images = compute_loss(message, context)
    metrics = MetricRecord({"eval_loss": loss.item(), "num-examples": len(images)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def run(strategy):
    arrays = ArrayRecord(make_net().state_dict())
    return strategy.start(InProcessGrid(app, 3), arrays, train_config=ConfigRecord({"lr": 0.5}))


@pytest.mark.parametrize("options", [{}, {"periods": None}])
def test_classical_model_trains_as_under_fedavg(options):
    ours, stock = run(FAAA(**options)), run(FedAvg())
    for name, array in make_net().state_dict().items():
        assert ours.arrays[name].numpy().dtype == array.numpy().dtype
        if array.is_floating_point():
            np.testing.assert_allclose(
                ours.arrays[name].numpy(), stock.arrays[name].numpy(), 0, 1e-5
            )
    for stage, key in [("train", "train_loss"), ("evaluate", "eval_loss")]:
        first, second = (getattr(r, f"{stage}_metrics_clientapp")[3][key] for r in (ours, stock))
        assert first == pytest.approx(second, rel=1e-5)
