"""The user's secret, from which a private run without a node secret derives its own."""

import hmac
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from platformdirs import user_state_path

_SECRET_BYTES = 32


def get_secret_path() -> Path:
    """The secret's file, which lies outside every run directory."""
    return user_state_path("flwr-faaa") / "secret"


def derive_run_secret(run_id: str) -> bytes:
    """A secret for the run `run_id`. The user's secret is created on first use."""
    path = get_secret_path()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # A temporary file is private to its owner, and a hard link is atomic and never replaces.
        with NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
            file.write(secrets.token_bytes(_SECRET_BYTES))
            file.flush()
            path.hardlink_to(file.name)
    return hmac.digest(path.read_bytes(), run_id.encode(), "sha256")
