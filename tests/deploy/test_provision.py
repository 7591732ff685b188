import shlex
import shutil
import ssl
import stat
import subprocess
import sys
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from flwr_faaa.deploy.certificates import derive_public_key
from flwr_faaa.deploy.directories import NodeDirectory, ServerDirectory
from flwr_faaa.deploy.node import build_node_config
from flwr_faaa.deploy.provision import (
    add_node,
    admit_public_key,
    create_federation,
    format_instructions,
    read_admitted_keys,
    replace_node_key,
    revoke_node,
)
from flwr_faaa.deploy.server import run_server
from flwr_faaa.errors import InputError


@pytest.fixture
def root(tmp_path):
    create_federation(tmp_path / "federation", ["west", "east"], "hub.example", 8443)
    return tmp_path / "federation"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_nothing_is_readable_by_others_and_each_directory_has_one_private_key(root):
    for path in root.rglob("[!.]*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    keys = {path: text for path, text in read_files(root).items() if b"PRIVATE KEY" in text}
    assert sorted(path.parent.name for path in keys) == ["east", "server", "west"]
    assert len(set(keys.values())) == 3


def test_federation_is_never_overwritten(root):
    before = read_files(root)
    with pytest.raises(InputError, match="never overwritten"):
        create_federation(root, ["north"], "hub.example", 8443)
    assert read_files(root) == before


def test_certificate_passes_strict_verification_for_its_host_only(root):
    server = ServerDirectory(root / "server")
    authority = x509.load_pem_x509_certificate(NodeDirectory(root / "east").authority.read_bytes())
    certificate = x509.load_pem_x509_certificate(server.certificate.read_bytes())
    policy = PolicyBuilder().store(Store([authority]))
    for name in (x509.DNSName("hub.example"), x509.IPAddress(ip_address("127.0.0.1"))):
        assert policy.build_server_verifier(name).verify(certificate, [])[-1] == authority
    with pytest.raises(VerificationError):
        policy.build_server_verifier(x509.DNSName("other.example")).verify(certificate, [])
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(server.certificate, server.key)


@pytest.mark.parametrize(
    ("host", "listen", "address"),
    [
        ("localhost", "127.0.0.1", "localhost:1"),
        ("::1", "::1", "[::1]:1"),
        ("192.0.2.7", "0.0.0.0", "192.0.2.7:1"),
        ("hub.example", "0.0.0.0", "hub.example:1"),
    ],
)
def test_only_a_server_with_a_network_address_listens_beyond_loopback(
    tmp_path, host, listen, address
):
    create_federation(tmp_path, ["a"], host, 1)
    assert ServerDirectory(tmp_path / "server").read_settings()["listen"] == listen
    assert NodeDirectory(tmp_path / "a").read_settings()["server"] == address


@pytest.mark.parametrize(
    ("names", "host", "message"),
    [
        (["../a"], "hub", "cannot name a node"),
        (["a", "A"], "hub", "is in use"),
        (["Server"], "hub", "is in use"),
        (["a"], "hub:8000", "--port"),
        (["a"], "0.0.0.0", "cannot connect"),
    ],
)
def test_bad_names_and_hosts_are_refused_before_anything_is_written(tmp_path, names, host, message):
    with pytest.raises(InputError, match=message):
        create_federation(tmp_path / "federation", names, host, 8000)
    assert not any(tmp_path.iterdir())


def test_printed_commands_keep_a_directory_with_shell_syntax_as_one_argument(tmp_path):
    root = tmp_path / "my labs; $HOME"
    lines = format_instructions(root, ["a"], "hub", 8000).splitlines()
    directorys = [shlex.split(line)[3] for line in lines if line.startswith("  flwr-faaa")]
    assert directorys == [str(root / name) for name in ("server", "a", "server")]


def test_node_config_has_sorted_ids_absolute_paths_and_a_persistent_secret(
    root, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").touch()
    configs, secrets = [], []
    for name in ("east", "west", "east"):
        configs.append(build_node_config(NodeDirectory(root / name), {"data": "rows.csv"})[0])
        secrets.append((root / configs[-1]["secret-file"]).read_bytes())
    assert [config["partition-id"] for config in configs] == [0, 1, 0]
    assert configs[0]["data"] == str(tmp_path.resolve() / "rows.csv")
    assert secrets[0] == secrets[2] != secrets[1]


@pytest.mark.parametrize(
    ("directory", "overrides", "message"),
    [
        ("east", {}, "--data"),
        ("east", {"data": "absent.csv"}, "absent.csv does not exist"),
        ("server", {}, "not a node's directory"),
        ("east", {"allowed-apps": "drop-in"}, "deploy digest"),
        ("east", {"allowed-apps": "any", "max-epsilon": "4"}, "ignores max-epsilon"),
    ],
)
def test_node_does_not_start_with_an_invalid_config(root, directory, overrides, message):
    with pytest.raises(InputError, match=message):
        build_node_config(NodeDirectory(root / directory), overrides)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("east/node.toml", 'servr = "hub:1"', "Did you mean 'server'"),
        ("east/node.toml", 'server = "https://hub"\n[config]', "node.toml: server ="),
        ("east/node.key", "key", "node.key is not an ECDSA key"),
        ("east/ca.crt", "certificate", "Cannot use .*ca.crt"),
        ("server/server.toml", 'listen = "::"\nport = 80000', "server.toml: port = 80000"),
        ("server/nodes/east.pub", "key", "east.pub is not an ECDSA key"),
    ],
)
def test_damaged_file_is_named_before_anything_starts(root, file, content, message):
    (root / file).write_text(content)
    server, node = ServerDirectory(root / "server"), NodeDirectory(root / "east")
    with pytest.raises(InputError, match=message):
        server.read_settings(), node.read_settings()
        node.create_ssl_context(), derive_public_key(node.key)
        run_server(server)


def test_two_nodes_cannot_share_a_key(root):
    server = ServerDirectory(root / "server")
    shutil.copy(server.get_public_key_file("east"), server.get_public_key_file("north"))
    with pytest.raises(InputError, match="east and north have the same key"):
        run_server(server)


def test_listing_the_commands_imports_no_large_library():
    """The server also relies on this to switch telemetry off before Flower reads the switch."""
    script = (
        "import sys, flwr_faaa.deploy.commands, flwr_faaa.deploy.directories; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"flwr", "numpy", "cryptography", "httpx"}.isdisjoint(loaded)


def test_node_config_joins_lists_and_withholds_allowed_apps_from_flower(root):
    node, digest = NodeDirectory(root / "east"), "a" * 64
    with node.settings_file.open("a") as file:
        file.write(f'allowed_apps = ["{digest}"]\nallowed-plugins = ["x", "y"]\nmax-epsilon = 4\n')
    config, allowed_apps = build_node_config(node, {})
    assert allowed_apps == {digest}
    assert (config["allowed-plugins"], config["max-epsilon"]) == ("x,y", 4)
    assert "allowed-apps" not in config


def add_and_get_partition_id(server, name, path):
    add_node(server, name, NodeDirectory(path))
    return NodeDirectory(path).read_settings()["config"]["partition-id"]


def test_added_node_gets_the_address_and_never_a_revoked_nodes_id(root, tmp_path):
    server = ServerDirectory(root / "server")
    revoke_node(server, "west")
    assert add_and_get_partition_id(server, "north", tmp_path / "north") == 2
    assert add_and_get_partition_id(server, "west", tmp_path / "west") == 1
    north = NodeDirectory(tmp_path / "north")
    assert north.read_settings()["server"] == "hub.example:8443"
    assert read_admitted_keys(server)[0][derive_public_key(north.key)] == "north"


@pytest.mark.parametrize("has_node_directories", [True, False])
def test_server_directory_without_stored_ids_adds_an_unused_id(
    root, tmp_path, has_node_directories
):
    server = ServerDirectory(root / "server")
    server.partition_ids_file.unlink()  # as written by 0.1.0
    if has_node_directories:
        server.get_public_key_file("east").unlink()  # how 0.1.0 removed a node
    else:
        server = ServerDirectory(shutil.move(server.path, tmp_path / "moved"))
    assert add_and_get_partition_id(server, "north", tmp_path / "north") == 2


def test_replaced_key_is_the_only_one_admitted_for_its_node(root):
    server, node = ServerDirectory(root / "server"), NodeDirectory(root / "east")
    old_key = derive_public_key(node.key)
    admit_public_key(server, "east", public_key_file := replace_node_key(node))
    names = read_admitted_keys(server)[0]
    assert names[derive_public_key(node.key)] == "east"
    assert old_key not in names
    with pytest.raises(InputError, match="is the key of east"):
        admit_public_key(server, "north", public_key_file)


def test_invalid_membership_changes_write_nothing(root):
    server, before = ServerDirectory(root / "server"), read_files(root)
    with pytest.raises(InputError, match="is in use"):
        add_node(server, "East", NodeDirectory(root / "new"))
    with pytest.raises(InputError, match="never overwritten"):
        add_node(server, "north", NodeDirectory(root / "west"))
    with pytest.raises(InputError, match="The nodes are: east, west"):
        revoke_node(server, "north")
    with pytest.raises(InputError, match="not an ECDSA key"):
        admit_public_key(server, "north", root / "east" / "node.key")
    assert read_files(root) == before
