"""The Flower app that a run sends to the server and its nodes."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any

import tomli_w

from flwr_faaa.config.toml_files import parse_toml, read_toml
from flwr_faaa.errors import InputError
from flwr_faaa.flower.internals.fab import MANIFEST_PATH, build_fab, collect_files

SERVER_APP = "flwr_faaa.app.server:app"
CLIENT_APP = "flwr_faaa.app.client:app"
PYPROJECT = "pyproject.toml"


@dataclass(frozen=True)
class Bundle:
    """A Flower app bundle. Reading its properties extracts no file and imports nothing."""

    content: bytes

    @property
    def name(self) -> str:
        return self._pyproject["project"]["name"]

    @property
    def server_app(self) -> str:
        """The reference to the ServerApp, as `module:attribute`."""
        return self._pyproject["tool"]["flwr"]["app"]["components"]["serverapp"]

    @property
    def client_app(self) -> str:
        """The reference to the ClientApp, as `module:attribute`."""
        return self._pyproject["tool"]["flwr"]["app"]["components"]["clientapp"]

    @property
    def run_config(self) -> dict[str, Any]:
        return self._pyproject["tool"]["flwr"]["app"].get("config", {})

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the code that a node would run. The run config does not change it."""
        digests = []
        with zipfile.ZipFile(BytesIO(self.content)) as archive:
            for member in archive.infolist():
                if member.filename not in (PYPROJECT, MANIFEST_PATH):
                    with archive.open(member) as file:
                        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
                    digests.append((member.filename, digest.hexdigest()))
        return hashlib.sha256(json.dumps([self.client_app, digests]).encode()).hexdigest()

    @cached_property
    def _pyproject(self) -> dict[str, Any]:
        with zipfile.ZipFile(BytesIO(self.content)) as archive:
            return parse_toml(archive.read(PYPROJECT), f"The bundle's {PYPROJECT}")


def build_bundle(app_directory: Path | None, run_config: Mapping[str, Any] | None = None) -> Bundle:
    """Bundle a Flower app.

    Args:
        app_directory: A directory with a `pyproject.toml`. None gives a bundle without code, which
            refers to the installed ServerApp and ClientApp.
        run_config: Replaces the app's `[tool.flwr.app.config]`.
    """
    files: dict[str, bytes | Path] = {}
    if app_directory is None:
        components = {"serverapp": SERVER_APP, "clientapp": CLIENT_APP}
        pyproject: dict[str, Any] = {
            "project": {"name": "flwr-faaa-run", "version": version("flwr-faaa")},
            "tool": {"flwr": {"app": {"publisher": "flwr-faaa", "components": components}}},
        }
    else:
        pyproject = read_toml(app_directory / PYPROJECT)
        files.update(collect_files(app_directory))
    if run_config is not None:
        pyproject["tool"]["flwr"]["app"]["config"] = dict(run_config)
    try:
        return Bundle(build_fab(files | {PYPROJECT: tomli_w.dumps(pyproject).encode()}))
    except ValueError as error:
        raise InputError(f"Cannot bundle {app_directory or 'the run'}: {error}") from None
