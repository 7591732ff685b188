import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from flwr_faaa import FAAA
from flwr_faaa.torch import get_periods
from hybrid import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    model = task.create_model()
    strategy = FAAA(periods=get_periods(model), min_train_nodes=5, fraction_evaluate=0)
    num_rounds = context.run_config["num-server-rounds"]
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=num_rounds)

    model.load_state_dict(result.arrays.to_torch_state_dict())
    print(f"Test accuracy {task.compute_accuracy(model, *task.load_data()[2:]):.3f}")
