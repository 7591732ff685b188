"""A report in a real browser."""

import json
import os
import re
import shutil
import subprocess

import pytest
from toy import FAST_SETTINGS, make_gc_dataset

from flwr_faaa.experiment import simulate, sweep

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PROBE = """<script>addEventListener("load", () => document.title = JSON.stringify({
  drawn: [...document.images].map(image => image.naturalWidth > 0),
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  fetched: performance.getEntriesByType("resource").length,
  injected: window.injected ?? false,
}))</script>"""


def write_run_report(directory):
    labels = ("<script>injected = true</script>", "W" * 90)
    simulate(FAST_SETTINGS, data=make_gc_dataset(labels=labels), out=directory)


def write_sweep_report(directory):
    links = directory.with_name("<img src=x onerror='injected = true'>.toml")
    links.write_text("[[link]]\ndepolarizing = 0.01\ncopies = 64\n")
    sweep({"links": ["ideal", str(links)]}, FAST_SETTINGS, seeds=2, out=directory, jobs=1)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize(
    ("write_report", "image_count"), [(write_run_report, 7), (write_sweep_report, 2)]
)
def test_report_is_self_contained_fits_the_window_and_runs_no_label(
    tmp_path, write_report, image_count
):
    write_report(tmp_path / "out")
    page = tmp_path / "page.html"
    page.write_text((tmp_path / "out" / "report.html").read_text() + PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    for width in (500, 1400):
        command = [CHROMIUM, *flags, f"--window-size={width},900", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        state = json.loads(re.search("<title>(.*)</title>", dom)[1])
        assert state == {
            "drawn": [True] * image_count,
            "overflow": 0,
            "fetched": 0,
            "injected": False,
        }
