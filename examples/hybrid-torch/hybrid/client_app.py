from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_faaa.channel import Uplink
from flwr_faaa.torch import get_periods
from hybrid import task

# The link teleports the angles and adds its telemetry. The other layers are sent classically.
app = ClientApp(mods=[Uplink("two-bad", periods=get_periods(task.create_model()), seed=0)])


@app.train()
def train(message: Message, context: Context) -> Message:
    shard = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    images, labels = (values[shard] for values in task.load_data()[:2])
    model = task.create_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    task.train_model(model, images, labels, seed=message.content["config"]["server-round"])
    metrics = MetricRecord({"num-examples": len(images)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
