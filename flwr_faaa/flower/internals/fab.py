"""Building and loading Flower app bundles (FABs), which are ZIP archives."""

from collections.abc import Mapping
from pathlib import Path

from flwr.cli.build import build_fab_from_files
from flwr.cli.install import install_from_fab
from flwr.cli.utils import collect_files
from flwr.clientapp import ClientApp
from flwr.supercore.object_ref import load_app

__all__ = ["collect_files"]

MANIFEST_PATH = ".info/CONTENT"


def build_fab(files: Mapping[str, bytes | Path]) -> bytes:
    """The archive of those `files`, by relative path, that Flower's rules include."""
    return build_fab_from_files({**files})[0]


def load_client_app(fab: bytes, reference: str, directory: Path) -> ClientApp:
    """Extract `fab` below `directory`, and import `reference` (`module:attribute`) from it."""
    return load_app(reference, ImportError, install_from_fab(fab, directory, skip_prompt=True))
