"""Rewriting the report of one stored run. This imports neither Flower nor matplotlib."""

from pathlib import Path

from flwr_faaa.results.provenance import NON_DEFAULT_KEYS
from flwr_faaa.results.record import RunRecord
from flwr_faaa.results.report import write_report


def regenerate_run_report(directory: Path) -> Path:
    """Write the report of the run in `directory`, and return its path."""
    record = RunRecord.load(directory)
    if NON_DEFAULT_KEYS not in record.summary:  # format 1
        from flwr_faaa.app.migration import get_stored_defaults

        defaults = get_stored_defaults(record.summary["format"])
        keys = [key for key, value in record.settings.items() if value != defaults.get(key)]
        record.summary[NON_DEFAULT_KEYS] = keys
    return write_report(record, directory)
