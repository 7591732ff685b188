"""This checkout beside another one, in alternating whole processes; and `flwr run` beside a no-op.

git worktree add ../earlier COMMIT
python benchmarks/releases.py ../earlier [commands] [clients] [ray]
"""

import os
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from process_usage import FLWR_FAAA, measure

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from flower_cli import simulator  # noqa: E402
from toy import make_gc_dataset, write_csv  # noqa: E402

REPETITIONS = 5
MANY_CLIENTS = """
import time
from flwr_faaa.experiment import simulate
simulate({"num-server-rounds": 1})
start = time.perf_counter()
run = simulate({"data": "../huge.csv", "num-clients": 1000})
print(time.perf_counter() - start, len(run.rounds))
"""
NO_OP_APP = """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
import numpy as np

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"a": message.content["arrays"], "m": metrics}), reply_to=message)

@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0, min_available_nodes=5).start(grid, ArrayRecord([np.zeros(50)]), 15)
"""
NO_OP_PROJECT = """
[project]
name = "no-op"
version = "1.0.0"
license = "Apache-2.0"
[tool.flwr.app]
publisher = "flwr-faaa"
components = { serverapp = "no_op:server", clientapp = "no_op:client" }
"""


def measure_in(checkout: Path, directory: Path, command: list[str]):
    (cwd := directory / str(checkout == ROOT)).mkdir(exist_ok=True)
    return measure(command, cwd=cwd, env=os.environ | {"PYTHONPATH": str(checkout)})


def compare_commands(checkouts: list[Path], directory: Path) -> None:
    write_csv(directory / "rows.csv", *make_gc_dataset(2000))
    for checkout in checkouts:
        measure_in(checkout, directory, [*FLWR_FAAA, "run", "--out=stored"])
    for arguments in (["run"], ["predict", "stored", "../rows.csv"], ["report", "stored"]):
        pairs = [
            [measure_in(checkout, directory, [*FLWR_FAAA, *arguments]) for checkout in checkouts]
            for _ in range(REPETITIONS)
        ]
        earlier, now = (sorted(each)[REPETITIONS // 2] for each in zip(*pairs, strict=True))
        print(
            f"{arguments[0]}: {earlier} -> {now}; {earlier.seconds / now.seconds:.2f}x", flush=True
        )


def compare_many_clients(checkouts: list[Path], directory: Path) -> None:
    write_csv(directory / "huge.csv", *make_gc_dataset(125_000))
    for checkout in checkouts:
        usage = measure_in(checkout, directory, [sys.executable, "-c", MANY_CLIENTS])
        seconds, round_count = map(float, usage.output.split())
        print(f"{checkout}: {seconds:.1f} s, {round_count:.0f} rounds, {usage.megabytes:.0f} MB")
        print(f"    {seconds / round_count:.2f} ms a client and round", flush=True)


def compare_with_no_op_app(checkouts: list[Path], directory: Path) -> None:
    (no_op := directory / "no-op").mkdir()
    (no_op / "no_op.py").write_text(NO_OP_APP)
    (no_op / "pyproject.toml").write_text(NO_OP_PROJECT)
    durations: dict[Path, list[float]] = {no_op: [], ROOT: []}
    with simulator(directory) as flower:
        for app in [*durations] * 3:
            start = time.perf_counter()
            status, log = flower.run(app)
            if status != "finished:completed":
                raise SystemExit(log)
            durations[app].append(time.perf_counter() - start)
    empty, ours = map(statistics.median, durations.values())
    print(f"flwr run: no-op app {empty:.1f} s, ours {ours:.1f} s; {ours / empty:.2f}x; {durations}")


if __name__ == "__main__":
    jobs = {
        "commands": compare_commands,
        "clients": compare_many_clients,
        "ray": compare_with_no_op_app,
    }
    for name in sys.argv[2:] or jobs:
        with TemporaryDirectory() as scratch:
            jobs[name]([Path(sys.argv[1]).resolve(), ROOT], Path(scratch))
