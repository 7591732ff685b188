"""Four hosts: a network namespace each, joined by a bridge inside the server's."""

import subprocess
import sys
from contextlib import suppress

import pytest
from deploy.harness import NAMES, Federation, assert_same_as_simulation

SERVER = "192.0.2.1"
CALL_CONTROL = """
import ssl, sys, httpx
url, authority, token = sys.argv[1:]
try:
    reply = httpx.post(
        url + "/v1/control/list-runs",
        verify=ssl.create_default_context(cafile=authority),
        headers={"flwr-faaa-operator": token},
        trust_env=False,
    )
    print(reply.status_code)
except httpx.ConnectError:
    print("refused")
"""


def can_create_namespaces():
    with suppress(FileNotFoundError):
        probe = "ip link add hub type bridge && ip link add type veth && nsenter -V"
        command = ["unshare", "--net", "sh", "-c", probe]
        return subprocess.run(command, capture_output=True).returncode == 0
    return False


def create_host(federation, name):
    """The id of a process that holds a new namespace open, and the prefix that enters it."""
    script = "ip link set lo up && echo ready && exec sleep 3600"
    holder = federation.start_process(f"{name}-host", ["unshare", "--net", "sh", "-c", script])
    holder.wait_for_output("ready")
    return holder.popen.pid, ["nsenter", "--net", f"--target={holder.popen.pid}"]


def run_ip(host, *commands):
    subprocess.run([*host, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.mark.slow
def test_separate_hosts_match_the_simulation_and_nodes_cannot_reach_the_control_api(
    tmp_path, monkeypatch
):
    if not can_create_namespaces():
        pytest.skip("needs iproute2 and the privilege to make network namespaces")
    monkeypatch.setenv("no_proxy", SERVER)
    settings = {"num-server-rounds": 3}
    with Federation(tmp_path, host=SERVER) as federation:
        _, server = create_host(federation, "server")
        run_ip(
            server, "link add hub type bridge", f"addr add {SERVER}/24 dev hub", "link set hub up"
        )
        federation.start_server(prefix=server)
        for index, name in enumerate(NAMES, 2):
            pid, lab = create_host(federation, name)
            run_ip(server, f"link add {name} type veth peer name eth0 netns {pid}")
            run_ip(server, f"link set {name} master hub up")
            run_ip(lab, f"addr add 192.0.2.{index}/24 dev eth0", "link set eth0 up")
            federation.start_node(name, prefix=lab)
        federation.submit_run(tmp_path / "run", settings, prefix=server).wait_for_success()

        endpoint = federation.server.read_endpoint()
        for port, expected in ((federation.port, "404"), (endpoint["port"], "refused")):
            arguments = f"https://{SERVER}:{port}", federation.server.authority, endpoint["token"]
            command = [*lab, sys.executable, "-c", CALL_CONTROL, *arguments]
            assert subprocess.check_output(command, text=True).strip() == expected
    assert_same_as_simulation(tmp_path / "run", settings | {"data": federation.data})
