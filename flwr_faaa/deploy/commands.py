"""`flwr-faaa deploy`. Each command imports what it needs, so that `--help` returns at once."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flwr_faaa.errors import InputError

app = typer.Typer(help="Run a federation on several machines.", no_args_is_help=True)

Directory = Annotated[Path, typer.Argument(help="This machine's directory, as written by init.")]
NodeName = Annotated[str, typer.Argument(help="The node's name.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="One setting; `flwr-faaa settings` lists them."
    ),
]


@app.command("init")
def init_federation(
    root: Annotated[Path, typer.Argument(help="A new directory for the federation.")],
    nodes: Annotated[list[str], typer.Argument(help="A name for each node.")],
    host: Annotated[str, typer.Option(help="The server's name or address, as nodes reach it.")] = (
        "127.0.0.1"
    ),
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port for the nodes.")] = 8000,
) -> None:
    """Write certificates, keys and settings, and print what to run on each machine."""
    from flwr_faaa.deploy.provision import create_federation, format_instructions

    create_federation(root, nodes, host, port)
    print(format_instructions(root, nodes, host, port))


@app.command("server")
def start_server(directory: Directory) -> None:
    """Run the SuperLink, with TLS and node authentication, and continue an interrupted run."""
    from flwr_faaa.deploy.directories import ServerDirectory

    # Flower reads its telemetry variable when it is imported.
    os.environ.update(ServerDirectory(directory).get_environment())
    from flwr_faaa.deploy.server import run_server

    run_server(ServerDirectory(directory))


@app.command("node")
def start_node(
    directory: Directory,
    data: Annotated[Path | None, typer.Option(help="This node's own data file.")] = None,
    assignments: Assignments = None,
) -> None:
    """Run a SuperNode beside its data, and keep it connected."""
    from flwr_faaa.deploy.directories import NodeDirectory

    node = NodeDirectory(directory)
    os.environ.update(node.get_environment())
    from flwr_faaa.config.sources import merge_setting_sources
    from flwr_faaa.deploy.node import build_node_config, check_node_config, run_node

    overrides = merge_setting_sources(None, assignments or [])
    config, allowed_apps = build_node_config(
        node, overrides | ({"data": str(data)} if data else {})
    )
    print(check_node_config(config), flush=True)
    run_node(node, config, allowed_apps)


@app.command("submit")
def submit_run(
    directory: Directory,
    out: Annotated[
        Path | None, typer.Option(help="A new directory for the results, on this machine.")
    ] = None,
    config: Config = None,
    assignments: Assignments = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    allow_plugin: Annotated[
        bool, typer.Option("--allow-plugin", help="Import the classes that a resumed run names.")
    ] = False,
    app_directory: Annotated[
        Path | None, typer.Option("--app", help="Your own Flower app, for nodes that allow it.")
    ] = None,
) -> None:
    """On the server's machine: train on the nodes. Exits with 1 unless the run completes."""
    from flwr_faaa.config.sources import merge_setting_sources
    from flwr_faaa.deploy import control
    from flwr_faaa.deploy.directories import ServerDirectory

    server, values = ServerDirectory(directory), merge_setting_sources(config, assignments or [])
    out = out.expanduser().resolve() if out else None
    if resume and out and control.follow_active_run(server, out, values):
        return
    from flwr_faaa.deploy.planning import plan_run

    values |= {"allow-plugin": True} if allow_plugin else {}
    control.submit_run(server, plan_run(server, values, out, resume, app_directory))


@app.command("status")
def print_status(directory: Directory) -> None:
    """Report on this machine's server or node. Exits with 1 if it is down, offline or revoked."""
    from flwr_faaa.deploy.directories import NodeDirectory, ServerDirectory

    if NodeDirectory(directory).settings_file.exists():
        from flwr_faaa.deploy.health import get_node_status

        print(get_node_status(NodeDirectory(directory)))
    else:
        from flwr_faaa.deploy.status import get_server_status

        print(get_server_status(ServerDirectory(directory)))


@app.command("stop")
def stop_run(directory: Directory) -> None:
    """Stop the run in progress. The server and the nodes stay up."""
    from flwr_faaa.deploy.control import stop_runs
    from flwr_faaa.deploy.directories import ServerDirectory

    print(f"Runs stopped: {stop_runs(ServerDirectory(directory))}")


@app.command("add")
def add_node(
    directory: Directory,
    name: NodeName,
    out: Annotated[
        Path | None, typer.Option(help="The node's new directory; by default beside the server's.")
    ] = None,
    public_key: Annotated[
        Path | None, typer.Option(help="Write no directory, and admit this key from `deploy key`.")
    ] = None,
    partition_id: Annotated[
        int | None, typer.Option(min=0, help="The node's index; by default the next unused one.")
    ] = None,
) -> None:
    """On the server's machine: admit a node. A running server needs no restart."""
    from flwr_faaa.deploy import control, provision
    from flwr_faaa.deploy.directories import NodeDirectory, ServerDirectory

    server = ServerDirectory(directory)
    if public_key and (out or partition_id is not None):
        raise InputError(
            "--public-key writes no directory, so it takes no --out or --partition-id."
        )
    if public_key:
        provision.admit_public_key(server, name, public_key)
    else:
        node = NodeDirectory(out or directory.resolve().parent / name)
        provision.add_node(server, name, node, partition_id)
        print(f"Wrote {node.path}, which holds a private key. On that node's machine only:")
        print(provision.format_node_command(node.path))
    control.wait_for_admission(server, name, is_admitted=True)
    print(f"{name} is admitted.")


@app.command("revoke")
def revoke_node(directory: Directory, name: NodeName) -> None:
    """On the server's machine: reject a node's key from now on. A run continues without it."""
    from flwr_faaa.deploy import control, provision
    from flwr_faaa.deploy.directories import ServerDirectory

    provision.revoke_node(ServerDirectory(directory), name)
    control.wait_for_admission(ServerDirectory(directory), name, is_admitted=False)
    print(f"{name} is revoked.")


@app.command("key")
def replace_key(directory: Directory) -> None:
    """On a node: replace its private key with one that the operator has never seen."""
    from flwr_faaa.deploy.directories import NodeDirectory
    from flwr_faaa.deploy.provision import replace_node_key

    public_key_file = replace_node_key(NodeDirectory(directory))
    print(f"Send {public_key_file} to the operator, for `flwr-faaa deploy add --public-key`.")


@app.command("digest")
def print_digest(
    app_directory: Annotated[Path, typer.Argument(help="A Flower app's directory.")],
) -> None:
    """Print the digest of an app's code, for a node's allowed-apps."""
    from flwr_faaa.deploy.bundles import build_bundle

    print(build_bundle(app_directory).digest)
