"""The commands of docker-compose.yml and the Dockerfile, as plain processes."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from deploy.harness import COMMAND, NAMES, Federation, assert_same_as_simulation, format_assignments
from processes import wait_until

REPOSITORY = Path(__file__).parents[2]
COMPOSE = (REPOSITORY / "docker-compose.yml").read_text()
DOCKERFILE = (REPOSITORY / "Dockerfile").read_text()
SETTINGS = {"optimizer": "server-adam", "num-server-rounds": 2}
SERVICES = yaml.safe_load(COMPOSE)["services"]


def find_group(pattern, text):
    return re.search(pattern, text, re.MULTILINE)[1]


def mount_volumes(service, project, home):
    """Link the service's volumes into `home`, which stands for the image's working directory."""
    home.mkdir()
    for volume in service["volumes"]:
        target = Path(volume["target"]).relative_to(find_group(r"^WORKDIR (.*)", DOCKERFILE))
        (home / target).symlink_to((project / volume["source"]).resolve(strict=True))
    return home


def is_healthy(service, home):
    command = service["healthcheck"]["test"][1:]
    return subprocess.run(command, cwd=home, capture_output=True).returncode == 0


def test_each_service_gets_only_its_own_files_and_no_privileges():
    assert sorted(SERVICES) == [*NAMES, "superlink"]
    for name, service in SERVICES.items():
        sources = [volume["source"] for volume in service["volumes"]]
        expected = [f"./federation/{name}", f"./data/{name}.csv"]
        assert sources == (expected if name in NAMES else ["./federation/server"])
        assert service["user"] == find_group(r"^USER (.*)", DOCKERFILE) != "root"
        assert "ports" not in service
        # A name without a value passes the host's variable on, and only if it is set.
        account = [
            "QISKIT_IBM_TOKEN",
            "QISKIT_IBM_INSTANCE",
            "QISKIT_IBM_CHANNEL",
            "QISKIT_IBM_URL",
        ]
        assert service.get("environment") == (account if name in NAMES else None)


def test_image_has_the_python_version_of_the_project():
    version = (REPOSITORY / ".python-version").read_text().strip()
    assert find_group(r"^FROM python:([\d.]+)", DOCKERFILE) == version


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_docker_compose_accepts_the_file():
    subprocess.run(["docker-compose", "config", "--quiet"], cwd=REPOSITORY, check=True)


@pytest.mark.slow
def test_services_become_healthy_and_train_without_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(COMMAND).parent), prepend=os.pathsep)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(kernels := tmp_path / "kernels"))
    warm_up = find_group(r"^RUN (flwr-faaa .*)", DOCKERFILE)
    subprocess.run(warm_up, shell=True, cwd=tmp_path, check=True)
    compiled = set(kernels.rglob("*.nbc"))

    with Federation(tmp_path) as federation:
        homes = {
            name: mount_volumes(SERVICES[name], tmp_path, tmp_path / name) for name in SERVICES
        }
        for name, service in SERVICES.items():
            assert not is_healthy(service, homes[name])
            federation.start_process(name, service["command"], homes[name])
            wait_until(lambda: is_healthy(service, homes[name]), name)  # noqa: B023
        submit = shlex.split(find_group(r"docker compose exec superlink (.*)", COMPOSE))
        federation.start_process(
            "submit", submit + format_assignments(SETTINGS), homes["superlink"]
        ).wait_for_success()
        for name in [*NAMES, "superlink"]:
            federation.processes[name].terminate()
            assert not is_healthy(SERVICES[name], homes[name])

    assert set(kernels.rglob("*.nbc")) == compiled != set()
    assert_same_as_simulation(
        federation.root / "server/runs/first", SETTINGS | {"data": federation.data}
    )
