"""Each page's `python` and `sh` blocks run in order, in an empty directory.

A `toml` block that begins with `# NAME` is saved under that name. `console` blocks need a
checkout, servers or minutes: CI, tests/deploy, test_flwr_run.py and the benchmarks run those.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from flower_cli import create_environment

from flwr_faaa.app.settings_docs import format_settings_reference

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_program(page):
    steps = []
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            steps.append(text)
        elif language == "sh":
            steps.append(f"__import__('subprocess').run(['bash', '-euc', {text!r}], check=True)")
        elif name := re.match(r"# (\S+\.toml)\n", text):
            steps.append(f"__import__('pathlib').Path({name[1]!r}).write_text({text!r})")
    return "\n".join(steps)


@pytest.mark.parametrize("page", [*filter(extract_program, PAGES)], ids=lambda page: page.name)
def test_page_runs(page, tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", extract_program(page)],
        cwd=tmp_path,
        env=create_environment(),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr


def test_every_link_target_exists():
    for page in [*PAGES, *ROOT.glob("examples/*/README.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {target}#{anchor}"


def test_settings_page_equals_the_schema():
    assert (ROOT / "docs" / "settings.md").read_text() == format_settings_reference()


def test_api_page_equals_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
    assert (ROOT / "docs" / "api.md").read_text() == generator["format_api_reference"]()
