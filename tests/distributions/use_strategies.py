"""Aggregates one round with each exported strategy, and prints the files of ours that it loaded."""

import sys
from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp.strategy import FedMedian

from flwr_faaa import FAAA, EuclideanAdapter, LegacyFAAA, ServerMomentum

START, ANGLES = [np.array([3.0])], [[np.array([3.1])], [np.array([-3.1])]]
NO_MINIMUM = {"min_train_nodes": 0, "min_available_nodes": 0}


def create_reply(node_id, arrays):
    metrics = MetricRecord({"num-examples": 10, "fidelity": 0.9})
    content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics})
    return Message(content=content, metadata=Metadata(1, "", node_id, 1, "", "", 0, 1, "train"))


for strategy in (
    FAAA(**NO_MINIMUM),
    ServerMomentum(EuclideanAdapter(FedMedian(**NO_MINIMUM)), momentum=0.5),
):
    grid = SimpleNamespace(get_node_ids=list)
    strategy.configure_train(1, ArrayRecord(START), ConfigRecord(), grid)
    record, _ = strategy.aggregate_train(1, [create_reply(*item) for item in enumerate(ANGLES)])
    np.testing.assert_allclose(record["0"].numpy(), np.pi)

results = [
    (SimpleNamespace(cid=str(i)), FitRes(Status(Code.OK, ""), ndarrays_to_parameters(a), 10, {}))
    for i, a in enumerate(ANGLES)
]
legacy = LegacyFAAA(initial_parameters=ndarrays_to_parameters(START))
np.testing.assert_allclose(parameters_to_ndarrays(legacy.aggregate_fit(1, results, [])[0]), np.pi)

for name, module in sys.modules.items():
    if name.partition(".")[0] == "flwr_faaa":
        print(module.__file__)
