"""The report of `deploy status` on a server."""

from pathlib import Path

from flwr_faaa.deploy.access_control import OFFLINE, ONLINE
from flwr_faaa.deploy.control import connect_to_server
from flwr_faaa.deploy.directories import ServerDirectory
from flwr_faaa.deploy.last_run import load_last_run


def get_server_status(directory: ServerDirectory) -> str:
    """A line for each node, the number of runs in progress, and the latest run's progress."""
    with connect_to_server(directory) as client:
        nodes, run_count = client.get_online_flags(), len(client.list_unfinished_runs())
    lines = [f"{name}: {ONLINE if is_online else OFFLINE}" for name, is_online in nodes.items()]
    lines.append(f"Runs in progress: {run_count}")
    if run := load_last_run(directory):
        lines.append(f"\nRun {run.output_directory or run.app}: {run.state}. {run.reason}".rstrip())
        lines += _format_progress(Path(run.output_directory)) if run.output_directory else []
    return "\n".join(lines)


def _format_progress(output_directory: Path) -> list[str]:
    from flwr_faaa.app.server.status import read_status

    status = read_status(output_directory)
    if status is None:
        return ["No round has ended yet."]
    score = "" if status["value"] is None else f", {status['metric']} {status['value']:.4f}"
    if score and status["scores-simulated"]:
        score += " (scored on the simulator, not on the paid device)"
    lines = [f"Round {status['round']} of {status['round-count']}{score}"]
    for name, site in sorted(status["sites"].items()):
        reply = "no usable reply"
        if "round" in site:
            reply = f"last reply in round {site['round']}, at {site['time']}"
        lines.append(f"{name}: {reply}" + (f"; {site['error']}" if site["error"] else ""))
    return lines
