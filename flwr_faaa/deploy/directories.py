"""The directory that each machine is given, and the files in it."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tomli_w
from pydantic import Field

from flwr_faaa.config.group import SettingsGroup
from flwr_faaa.config.toml_files import read_toml
from flwr_faaa.errors import FaaaError, InputError

LOOPBACK = "127.0.0.1"


class NotRunningError(FaaaError):
    """The server or node of a directory does not respond on this machine."""

    def __init__(self, directory: "HostDirectory") -> None:
        super().__init__(
            f"The {directory.role} of {directory.path} is not running on this machine. "
            f"Start it with `flwr-faaa deploy {directory.role}`."
        )


def write_private(path: Path, content: bytes) -> None:
    """Atomically write a file that only its owner can read, from the moment that it exists."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.unlink(missing_ok=True)
    with open(temporary_path, "xb", opener=open_private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates files that only their owner can read."""
    return os.open(path, flags, 0o600)


def write_toml(path: Path, table: dict[str, Any]) -> None:
    """Write a private TOML file."""
    write_private(path, tomli_w.dumps(table).encode())


def format_address(host: str, port: int) -> str:
    """`host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class ServerFile(SettingsGroup):
    listen: str
    port: int = Field(ge=1, le=65535)


class NodeFile(SettingsGroup):
    server: str = Field(pattern=r"^(\[[0-9a-fA-F:.]+\]|[\w.-]+):\d{1,5}$")
    config: dict[str, str | int | float | bool | list[str] | dict[str, Any]]


@dataclass(frozen=True)
class HostDirectory:
    """What the server's directory and a node's have in common.

    No file in `state/` that holds a secret or data ends in `.toml` or `.json`, because `flwr run`
    bundles every such file below the directory of an app.
    """

    path: Path
    role: ClassVar[str]
    schema: ClassVar[type[SettingsGroup]]

    @property
    def settings_file(self) -> Path:
        """The connection settings."""
        return self.path / f"{self.role}.toml"

    @property
    def authority(self) -> Path:
        """The certificate that the server's certificate is checked against."""
        return self.path / "ca.crt"

    @property
    def key(self) -> Path:
        """This machine's private key."""
        return self.path / f"{self.role}.key"

    @property
    def state(self) -> Path:
        """The directory of the files that the launchers and Flower write while they run."""
        return self.path.resolve() / "state"

    @property
    def endpoint_file(self) -> Path:
        """The loopback port, and on a server the token, of the process last started from here."""
        return self.state / "running"

    @property
    def audit_file(self) -> Path:
        """The log of runs and messages."""
        return self.state / "audit.log"

    def read_settings(self) -> dict[str, Any]:
        """The validated content of `settings_file`."""
        file = self.settings_file
        if not file.is_file():
            raise InputError(
                f"{self.path} is not a {self.role}'s directory: it has no {file.name}. "
                "`flwr-faaa deploy init` writes one for each machine."
            )
        return self.schema.parse(read_toml(file), str(file)).model_dump()

    def read_endpoint(self) -> dict[str, Any]:
        """The content of `endpoint_file`."""
        self.read_settings()
        if not self.endpoint_file.is_file():
            raise NotRunningError(self)
        return read_toml(self.endpoint_file)

    def create_ssl_context(self) -> ssl.SSLContext:
        """A TLS context that accepts only this federation's server."""
        try:
            return ssl.create_default_context(cafile=self.authority)
        except OSError as error:
            raise InputError(f"Cannot use {self.authority}: {error.strerror}.") from None

    def get_environment(self) -> dict[str, str]:
        """Variables for Flower's processes: no telemetry, no downloads, and files in `state/`."""
        no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        return {
            "FLWR_HOME": str(self.state / "flower"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            # A file in the working directory must not shadow a module.
            "PYTHONSAFEPATH": "1",
            # Workers reach the SuperLink or SuperNode over loopback HTTP.
            "no_proxy": f"{LOOPBACK},{no_proxy}",
        }


class ServerDirectory(HostDirectory):
    """The operator's directory."""

    role = "server"
    schema = ServerFile

    @property
    def certificate(self) -> Path:
        """The server's TLS certificate."""
        return self.path / "server.crt"

    @property
    def partition_ids_file(self) -> Path:
        """The `partition-id` of every node that was ever given a directory."""
        return self.path / "partition-ids.toml"

    def get_public_key_file(self, name: str) -> Path:
        """The file whose presence admits the node `name`."""
        return self.path / "nodes" / f"{name}.pub"

    def list_node_names(self) -> list[str]:
        """The names of the admitted nodes."""
        return sorted(file.stem for file in (self.path / "nodes").glob("*.pub"))


class NodeDirectory(HostDirectory):
    """One site's directory."""

    role = "node"
    schema = NodeFile
