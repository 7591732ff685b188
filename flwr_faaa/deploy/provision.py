"""Creating a federation's directories, and adding and revoking its nodes."""

import re
import shlex
from ipaddress import ip_address
from pathlib import Path

from flwr_faaa.config.toml_files import read_toml
from flwr_faaa.deploy import certificates
from flwr_faaa.deploy.directories import (
    LOOPBACK,
    NodeDirectory,
    ServerDirectory,
    format_address,
    write_private,
    write_toml,
)
from flwr_faaa.errors import InputError

_LABEL_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"


def create_federation(root: Path, names: list[str], host: str, port: int) -> None:
    """Write `root/server`, and `root/<name>` for each node.

    Args:
        root: A new or empty directory.
        names: The nodes. They are numbered in sorted order, as a simulation numbers its files.
        host: The name or address by which the nodes reach the server.
        port: The server's port for the nodes.
    """
    _check_names(names)
    listen = _get_listen_address(host)
    _check_new_directory(root)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / ".gitignore").write_text("*\n")

    identity = certificates.create_server_identity([host, LOOPBACK])
    server = ServerDirectory(root / "server")
    write_toml(server.settings_file, {"listen": listen, "port": port})
    write_private(server.authority, identity.authority)
    write_private(server.certificate, identity.certificate)
    write_private(server.key, identity.key)
    for name in sorted(names):
        add_node(server, name, NodeDirectory(root / name))


def add_node(
    server: ServerDirectory, name: str, node: NodeDirectory, partition_id: int | None = None
) -> None:
    """Write a directory with a new key for the node `name`, and admit that key.

    Args:
        server: The federation to join.
        name: A name that no admitted node has.
        node: A new or empty directory.
        partition_id: By default the one that `name` had before, or else the next unused one.
    """
    port = server.read_settings()["port"]
    address = format_address(certificates.read_host(server.certificate), port)
    _check_names([*server.list_node_names(), name])
    _check_new_directory(node.path)
    partition_ids = _read_partition_ids(server)
    if partition_id is None:
        partition_id = partition_ids.get(name, max(partition_ids.values(), default=-1) + 1)
    write_toml(server.partition_ids_file, partition_ids | {name: partition_id})

    private_key, public_key = certificates.create_node_key_pair()
    node.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    config = {"name": name, "partition-id": partition_id}
    write_toml(node.settings_file, {"server": address, "config": config})
    write_private(node.authority, server.authority.read_bytes())
    write_private(node.key, private_key)
    write_private(server.get_public_key_file(name), public_key)


def admit_public_key(server: ServerDirectory, name: str, key_file: Path) -> None:
    """Admit the node `name` with the OpenSSH public key in `key_file`, and with no other key."""
    server.read_settings()
    other_names = [other for other in server.list_node_names() if other != name]
    _check_names([*other_names, name])
    public_key = certificates.read_public_key(key_file)
    for other in other_names:
        if certificates.read_public_key(server.get_public_key_file(other)) == public_key:
            raise InputError(f"{key_file} is the key of {other}; each node needs its own.")
    write_private(server.get_public_key_file(name), key_file.read_bytes())


def revoke_node(server: ServerDirectory, name: str) -> None:
    """Delete the public key of the node `name`. Its `partition-id` stays reserved."""
    server.read_settings()
    if name not in (names := server.list_node_names()):
        raise InputError(f"{name!r} is not an admitted node. The nodes are: {', '.join(names)}.")
    write_toml(server.partition_ids_file, _read_partition_ids(server))
    server.get_public_key_file(name).unlink()


def replace_node_key(node: NodeDirectory) -> Path:
    """Give `node` a new private key, and return the file of its public key."""
    node.read_settings()
    private_key, public_key = certificates.create_node_key_pair()
    public_key_file = node.key.with_suffix(".key.pub")
    write_private(public_key_file, public_key)
    write_private(node.key, private_key)
    return public_key_file


def read_admitted_keys(server: ServerDirectory) -> tuple[dict[bytes, str], list[str]]:
    """The nodes' names by PEM public key, and an error message for each unusable key file."""
    names: dict[bytes, str] = {}
    errors = []
    for name in server.list_node_names():
        try:
            key = certificates.read_public_key(server.get_public_key_file(name))
        except (InputError, OSError) as error:
            errors.append(str(error))
            continue
        if names.setdefault(key, name) != name:
            errors.append(f"The nodes {names[key]} and {name} have the same key.")
    return names, errors


def format_node_command(directory: Path) -> str:
    """The shell command that starts the node of `directory`."""
    return f"  flwr-faaa deploy node {shlex.quote(str(directory))} --data FILE"


def format_instructions(root: Path, names: list[str], host: str, port: int) -> str:
    """The commands to run on each machine of a new federation."""
    server = shlex.quote(str(root / "server"))
    return "\n".join(
        [
            f"Wrote {root}. Each directory holds a private key: give it to its own machine only.",
            f"\nOn {host}, with port {port} open to the nodes:",
            f"  flwr-faaa deploy server {server}",
            "\nOn each node, with its own data file:",
            *(format_node_command(root / name) for name in sorted(names)),
            f"\nThen on {host}, for each run:",
            f"  flwr-faaa deploy submit {server} --out runs/first",
        ]
    )


def _read_partition_ids(server: ServerDirectory) -> dict[str, int]:
    """The stored ids. A node without one is looked up beside `server`, or numbered as by `init`."""
    file = server.partition_ids_file
    partition_ids = read_toml(file) if file.exists() else {}
    unknown_names = [name for name in server.list_node_names() if name not in partition_ids]
    for name in unknown_names:
        node = NodeDirectory(server.path.resolve().parent / name)
        if node.settings_file.is_file():
            partition_ids[name] = int(node.read_settings()["config"]["partition-id"])
    for name in unknown_names:
        unused_ids = set(range(len(partition_ids) + 1)) - set(partition_ids.values())
        partition_ids.setdefault(name, min(unused_ids))
    return partition_ids


def _check_new_directory(path: Path) -> None:
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} already exists, and keys are never overwritten. Name another.")


def _check_names(names: list[str]) -> None:
    used_names = {"server"}
    for name in names:
        if not re.fullmatch(_LABEL_PATTERN, name):
            raise InputError(f"{name!r} cannot name a node: use up to 63 letters, digits, - and _.")
        if name.lower() in used_names:
            raise InputError(f"The name {name!r} is in use: each machine needs its own.")
        used_names.add(name.lower())


def _get_listen_address(host: str) -> str:
    """Loopback for a federation on one machine, else every interface of the host's family."""
    try:
        ip = ip_address(host)
    except ValueError:
        if not re.fullmatch(rf"{_LABEL_PATTERN}(\.{_LABEL_PATTERN})*", host):
            raise InputError(
                f"{host!r} is not a host name or an IP address. Give the port with --port."
            ) from None
        return LOOPBACK if host == "localhost" else "0.0.0.0"
    if ip.is_unspecified:
        raise InputError(f"Nodes cannot connect to {host}. Give the name or address they can.")
    return host if ip.is_loopback else "::" if ip.version == 6 else "0.0.0.0"
