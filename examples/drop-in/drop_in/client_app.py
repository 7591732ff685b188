from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from drop_in import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    client = context.node_config["partition-id"]
    rows, labels = task.load_data(client, "train")
    (angles,) = message.content["arrays"].to_numpy_ndarrays()
    angles = task.train(angles, rows, labels)
    server_round = message.content["config"]["server-round"]
    angles, fidelities, latencies = task.transmit_angles(angles, client, server_round)
    metrics = {
        "num-examples": len(rows),
        "fidelity": float(fidelities.mean()),  # added
        "latency": float(latencies.mean()),  # added
        "instability": float(fidelities.var()),  # added
    }
    content = RecordDict({"arrays": ArrayRecord([angles]), "metrics": MetricRecord(metrics)})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    rows, labels = task.load_data(context.node_config["partition-id"], "test")
    (angles,) = message.content["arrays"].to_numpy_ndarrays()
    metrics = {"num-examples": len(rows), "accuracy": task.compute_accuracy(angles, rows, labels)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
