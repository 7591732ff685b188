"""The run directory: its lock, and run.json, which says what run it holds."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from flwr_faaa.app.components import PLUGIN_KEYS
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.migration import migrate_settings
from flwr_faaa.app.options import RunOptions
from flwr_faaa.app.server.defaults import RESOLVED_KEYS
from flwr_faaa.app.settings import KEYS_MUTABLE_ON_RESUME, Settings
from flwr_faaa.config.plugins import PYTHON_PREFIX
from flwr_faaa.config.sources import normalize_keys
from flwr_faaa.errors import InputError, JobFailedError
from flwr_faaa.files import (
    is_unused_directory,
    lock_directory,
    read_checksummed_json,
    write_checksummed_json,
)
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.tasks.factories import BUILTIN_TASKS

FORMAT = 2
IDENTITY_FILE, HISTORY_FILE = "run.json", "history.jsonl"
LEDGER_DIRECTORY = "ledger"


class RunIdentity(BaseModel):
    """The content of run.json. Format 1 had only `settings` and `contents`.

    Attributes:
        run_id: Random; it keys the run's secret and the nodes' ledgers.
        settings: Flat, with the defaults that depend on the data resolved.
        contents: A digest of each input other than the clients', by description.
        objects: The description of each setting that an object replaced.
        preprocessing: The columns that are used and left out, as lines of text.
        non_default_keys: The settings that the user changed, as opposed to those resolved.
    """

    model_config = ConfigDict(extra="forbid")

    format: int = FORMAT
    run_id: str
    settings: dict[str, Any]
    contents: dict[str, str]
    objects: dict[str, str] = {}
    spec: ModelSpec | None = None
    clients: list[ClientInfo] = []
    preprocessing: list[str] = []
    non_default_keys: list[str] | None = None


class RunDirectory:
    """A locked directory. `stored_identity` is that of the run that is being resumed."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.stored_identity = read_identity(path) if resume else None

    def count_saved_rounds(self) -> int:
        path = self.path / HISTORY_FILE
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def write_identity(self, identity: RunIdentity) -> None:
        document = identity.model_dump(mode="json", exclude={"clients": {"__all__": {"summary"}}})
        write_checksummed_json(self.path / IDENTITY_FILE, document)

    def update_clients(self, identity: RunIdentity, clients: Mapping[int, ClientInfo]) -> None:
        """Record the clients that have joined since `identity` was written."""
        if identity.format == FORMAT and len(clients) != len(identity.clients):
            identity.clients = list(clients.values())
            self.write_identity(identity)


@contextmanager
def open_run_directory(options: RunOptions) -> Iterator[RunDirectory]:
    """Create and lock the directory. If nothing gets written, a new one is removed again."""
    path = Path(options.out).expanduser() if options.out else _create_timestamped_directory()
    path, is_new = path.resolve(), not (options.out and path.exists())
    check_output_directory(options)
    try:
        with lock_directory(path):
            check_output_directory(options)  # another process may have run here meanwhile
            yield RunDirectory(path, options.resume)
    except OSError as error:
        if isinstance(error, TimeoutError) or not (path / IDENTITY_FILE).exists():
            raise
        raise JobFailedError(
            f"{error.filename or path}: {error.strerror}. Finished rounds are saved; remove the "
            f"cause, then continue with --out {path} --resume."
        ) from error
    finally:
        if is_new:
            with suppress(OSError):
                path.rmdir()


def check_output_directory(options: RunOptions) -> None:
    """Raise `InputError` unless `out` holds a run to resume or, without `resume`, nothing."""
    if options.out is None:
        return
    path = Path(options.out).expanduser()
    has_run = (path / IDENTITY_FILE).exists()
    if options.resume and not has_run:
        raise InputError(f"{path} holds no run to resume: it has no {IDENTITY_FILE}.")
    if not options.resume and not is_unused_directory(path):
        advice = "add --resume to continue that run, or " if has_run else ""
        raise InputError(f"{path} is not empty, and is never overwritten: {advice}choose another.")


def read_identity(directory: Path) -> RunIdentity:
    """Read run.json, with its settings migrated to today's keys."""
    path = directory / IDENTITY_FILE
    document = read_checksummed_json(path, FORMAT)
    try:
        if document["format"] == 1:  # nodes named their ledgers after this path
            ledger = str(directory.resolve() / LEDGER_DIRECTORY)
            document["run_id"] = hashlib.sha256(ledger.encode()).hexdigest()[:16]
        identity = RunIdentity.model_validate(document)
        identity.settings = migrate_settings(identity.settings, identity.format)
    except (ValidationError, KeyError):
        raise InputError(f"{path} is damaged: a field is missing or invalid.") from None
    # Only the settings are checked for plugins, so the spec may name no other.
    if (spec := identity.spec) and not (
        spec.model == identity.settings["model"]
        and spec.task.name in (identity.settings["task"], *BUILTIN_TASKS)
    ):
        raise InputError(f"{path} is damaged: its model or task differs from its settings.")
    return identity


def read_stored_settings(directory: Path) -> dict[str, Any]:
    """The flat settings of the run in `directory`."""
    check_output_directory(RunOptions(out=str(directory), resume=True))
    return read_identity(directory).settings


def load_settings(values: Mapping[str, Any]) -> Settings:
    """Validate a user's flat `values`. With `resume`, they must agree with the stored ones."""
    given = normalize_keys(values)
    options = RunOptions.parse({k: given[k] for k in RunOptions.get_field_names() if k in given})
    check_output_directory(options)
    if not options.resume:
        return Settings.from_flat(given)
    stored = read_stored_settings(Path(str(options.out)).expanduser())
    for key in PLUGIN_KEYS:
        if PYTHON_PREFIX in stored.get(key, "") and key not in given and not options.allow_plugin:
            raise InputError(
                f"The run in {options.out} has {key} = {stored[key]!r}, and importing that runs "
                "its code. If you trust it, add --allow-plugin, or repeat the setting."
            )
    # A key that is given as unset was resolved when the run started.
    unset = Settings.from_flat(stored | given, reset_inactive=True).get_unset_keys()
    resolved = {key: stored[key] for key in unset if key in RESOLVED_KEYS}
    settings = Settings.from_flat(stored | given | resolved, reset_inactive=True)
    differences = [
        f"{key} was {stored[key]!r} and is now {value!r}"
        for key, value in settings.to_stored().items()
        if key not in KEYS_MUTABLE_ON_RESUME and value != stored[key]
    ]
    if differences:
        raise InputError(f"The run cannot be resumed: {'; '.join(differences)}.")
    return Settings.from_flat(stored | given | resolved)


def _create_timestamped_directory() -> Path:
    timestamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = Path("runs", timestamp if attempt == 1 else f"{timestamp}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
