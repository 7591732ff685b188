"""The strategy-only distribution holds what it imports, and needs only Flower and NumPy."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT_DIRECTORY = ROOT / "distributions" / "strategy"
PROJECT = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())
PUBLIC_FLOWER_MODULES = {
    "flwr.app",
    "flwr.common",
    "flwr.server.client_manager",
    "flwr.server.client_proxy",
    "flwr.server.strategy",
    "flwr.serverapp",
    "flwr.serverapp.strategy",
}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_strategies_run_from_the_included_files_on_public_apis(tmp_path):
    included = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    for source, target in included.items():
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (PROJECT_DIRECTORY / source).is_dir() else shutil.copy
        copy(PROJECT_DIRECTORY / source, tmp_path / target)
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("use_strategies.py")],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    loaded_files = [Path(line) for line in output.splitlines()]
    assert len(loaded_files) > 10 and all(path.is_relative_to(tmp_path) for path in loaded_files)

    allowed_packages = {*sys.stdlib_module_names, "numpy", "flwr_faaa"}
    modules = {module for path in loaded_files for module in iter_imported_modules(path)}
    others = {module for module in modules if module.partition(".")[0] not in allowed_packages}
    assert others <= PUBLIC_FLOWER_MODULES


def test_version_is_that_of_the_full_distribution():
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for key in ("version", "license", "requires-python"):
        assert PROJECT["project"][key] == full[key]
