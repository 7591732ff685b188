"""Time a round on a SuperLink and SuperNodes: ours, and stock FedAvg's train-then-evaluate.

    python benchmarks/real_round.py [--nodes forked|flower] [--clients 3] [--rows 100] [--rounds 5]

Both train the same model with the same ClientApp, files and processes. `--nodes flower` starts the
nodes with Flower's own command, and `forked` with `flwr-faaa deploy node`. This file is also the
submitted app, which holds the two ServerApps.
"""

import argparse
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomli_w
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flwr_faaa.app import messages
from flwr_faaa.app.components import Components
from flwr_faaa.app.server import run_federation
from flwr_faaa.app.server.initialization import initialize_run
from flwr_faaa.app.server.runner import RoundRunner
from flwr_faaa.app.settings import Settings
from flwr_faaa.data.bundled import load_bundled
from flwr_faaa.deploy.bundles import CLIENT_APP
from flwr_faaa.deploy.directories import HostDirectory, NodeDirectory, ServerDirectory
from flwr_faaa.deploy.provision import create_federation
from flwr_faaa.flower.records import to_record

TIMESTAMP_FILE = "round-ends.txt"

our_server, stock_server = ServerApp(), ServerApp()


def record_round_end(context: Context) -> None:
    directory = Path(str(context.run_config["out"]))
    directory.mkdir(exist_ok=True)
    with (directory / TIMESTAMP_FILE).open("a") as file:
        print(time.monotonic(), file=file)


@our_server.main()
def run_ours(grid: Grid, context: Context) -> None:
    settings = Settings.from_flat(dict(context.run_config))
    record = run_federation(
        grid, settings, store=True, on_round=lambda *_: record_round_end(context)
    )
    assert not record.summary["left-out"]


@stock_server.main()
def run_stock(grid: Grid, context: Context) -> None:
    run = initialize_run(grid, Settings.from_flat(dict(context.run_config)), Components(), None)
    state, round_count = RoundRunner(run, None).state, run.settings.rounds.num_server_rounds
    clients = {node: index for index, node in run.registry.get_connected_nodes(1).items()}

    def add_job_records(server_round: int, requests: Iterable[Message]) -> list[Message]:
        """Our ClientApp reads the model's description from a record of its own."""
        extra = dict.fromkeys((messages.SCORE_TRAIN_ROWS, messages.SCORE_HELD_OUT_ROWS), False)
        extra[messages.ROUND] = server_round
        requests = list(requests)
        for request in requests:
            job = run.build_job_record(state, clients[request.metadata.dst_node_id], extra)
            request.content = RecordDict({**request.content, messages.JOB: job})
        return requests

    class StockFedAvg(FedAvg):
        def configure_train(self, server_round, *arguments):
            return add_job_records(server_round, super().configure_train(server_round, *arguments))

        def configure_evaluate(self, server_round, *arguments):
            requests = super().configure_evaluate(server_round, *arguments)
            return add_job_records(server_round, requests)

    result = StockFedAvg(min_available_nodes=len(clients)).start(
        grid,
        to_record(state.parameters),
        round_count,
        evaluate_fn=lambda server_round, _: record_round_end(context) if server_round else None,
    )
    assert len(result.train_metrics_clientapp) == round_count
    assert len(result.evaluate_metrics_clientapp) == round_count


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_site_files(root: Path, names: list[str], training_row_count: int) -> None:
    samples = load_bundled()[0]
    rows = [f"{row},{label}" for row, label in zip(samples.values, samples.labels, strict=True)]
    row_count = round(training_row_count / (1 - Settings.from_flat({}).data.test_fraction))
    site_rows = np.random.default_rng(0).choice(rows, (len(names), row_count), replace=False)
    for name, lines in zip(names, site_rows, strict=True):
        (root / f"{name}.csv").write_text("\n".join(["sequence,label", *lines]))


@contextmanager
def start_federation(root: Path, names: list[str], forked: bool) -> Iterator[None]:
    port, server = find_free_port(), ServerDirectory(root / "federation" / "server")
    create_federation(root / "federation", names, "127.0.0.1", port)
    with ExitStack() as stack:

        def start_process(directory: HostDirectory, *command: object) -> None:
            log = stack.enter_context((directory.path / "log").open("w"))
            environment = os.environ | directory.get_environment()
            process = subprocess.Popen(
                [*map(str, command)], stdout=log, stderr=log, env=environment
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)

        start_process(server, "flwr-faaa", "deploy", "server", server.path)
        for _ in range(600):
            if server.endpoint_file.exists():
                break
            time.sleep(0.1)
        for index, name in enumerate(names):
            node, data = NodeDirectory(root / "federation" / name), root / f"{name}.csv"
            if forked:
                start_process(node, "flwr-faaa", "deploy", "node", node.path, "--data", data)
                continue
            start_process(
                node,
                "flower-supernode",
                f"--superlink=127.0.0.1:{port}",
                f"--root-certificates={node.authority}",
                f"--auth-supernode-private-key={node.key}",
                f"--port={find_free_port()}",
                f"--node-config=partition-id={index} data='{data}'",
            )
        yield


def time_rounds(root: Path, client_count: int, round_count: int, stock: bool) -> np.ndarray:
    """The seconds between the ends of rounds, so it runs one more round than it times."""
    name = "stock_server" if stock else "our_server"
    app, output_directory = root / f"{name}-app", root / name
    app.mkdir()
    shutil.copy(__file__, app)
    table = {
        "publisher": "flwr-faaa",
        "components": {"serverapp": f"real_round:{name}", "clientapp": CLIENT_APP},
        "config": {"num-clients": client_count, "num-server-rounds": round_count + 1, "out": ""},
    }
    project = {"name": "real-round", "version": "1.0.0"}
    pyproject = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": table}}})
    (app / "pyproject.toml").write_text(pyproject)
    arguments = [root / "federation" / "server", "--app", app, "--out", output_directory]
    subprocess.run(
        ["flwr-faaa", "deploy", "submit", *arguments], stdout=subprocess.PIPE, check=True
    )
    return np.diff(np.loadtxt(output_directory / TIMESTAMP_FILE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", choices=["forked", "flower"], default="forked")
    parser.add_argument("--clients", type=int, default=3, help="the number of nodes")
    parser.add_argument("--rows", type=int, default=100, help="training rows a node")
    parser.add_argument("--rounds", type=int, default=5, help="rounds to time")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        root, names = Path(directory), [f"lab-{index}" for index in range(options.clients)]
        write_site_files(root, names, options.rows)
        with start_federation(root, names, forked=options.nodes == "forked"):
            ours, stock = (time_rounds(root, len(names), options.rounds, s) for s in (False, True))
    for name, times in (("ours", ours), ("stock FedAvg", stock)):
        print(f"{name:13}{times.mean():5.1f} s a round ({times.min():.1f} to {times.max():.1f})")
    print(f"{'ratio':13}{ours.mean() / stock.mean():6.2f}")


if __name__ == "__main__":
    main()
