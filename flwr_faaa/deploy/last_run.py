"""The server's record of its latest run, from which it continues that run after a restart."""

from dataclasses import asdict, dataclass

from flwr_faaa.config.toml_files import read_toml
from flwr_faaa.deploy.bundles import SERVER_APP, Bundle
from flwr_faaa.deploy.directories import ServerDirectory, write_private, write_toml

RUNNING = "running"
_RECORD_NAME, _BUNDLE_NAME = "last-run", "last-run.fab"


@dataclass(frozen=True)
class LastRun:
    """A run and its state.

    Attributes:
        app: The name of its bundle.
        output_directory: Empty for a ServerApp other than ours, which has no checkpoints.
        state: `running`, `completed`, `failed` or `stopped`.
        reason: Why it failed.
    """

    app: str
    output_directory: str
    state: str = RUNNING
    reason: str = ""

    def save(self, directory: ServerDirectory) -> None:
        write_toml(directory.state / _RECORD_NAME, asdict(self))


def save_new_run(directory: ServerDirectory, bundle: Bundle) -> LastRun:
    """Store `bundle` as the run in progress."""
    output_directory = bundle.run_config.get("out", "") if bundle.server_app == SERVER_APP else ""
    run = LastRun(bundle.name, output_directory)
    write_private(directory.state / _BUNDLE_NAME, bundle.content)
    run.save(directory)
    return run


def load_last_run(directory: ServerDirectory) -> LastRun | None:
    """None if the server has had no run."""
    path = directory.state / _RECORD_NAME
    return LastRun(**read_toml(path)) if path.exists() else None


def load_last_bundle(directory: ServerDirectory) -> Bundle:
    return Bundle((directory.state / _BUNDLE_NAME).read_bytes())
