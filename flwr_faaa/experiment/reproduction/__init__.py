"""The paper's figures and the poster's experiments, over paired seeds."""

from pathlib import Path
from typing import Any

from flwr_faaa.experiment.reproduction import paper, paper_figures, poster
from flwr_faaa.experiment.reproduction.study import Claim, run_study, save_table
from flwr_faaa.experiment.sweeps import prepare_output_directory
from flwr_faaa.files import write_json
from flwr_faaa.results.figures import use_figure_style
from flwr_faaa.results.html import REPORT_FILE, Section, create_mapping_section, write_page
from flwr_faaa.results.provenance import get_dependency_versions

FORMAT = 1
_MARKER_FILE = "reproduction.json"
_SUBTITLE = (
    "Five clients of 100 rows and ten rounds, on a small stand-in for Genomic Benchmarks’ "
    "human-or-worm set. Brackets and bands are 95 % intervals, and differences are paired by seed."
)


def reproduce_studies(selection: str, out: Path, seed_count: int, **options: Any) -> list[Claim]:
    """Execute the runs that `out` lacks, then write the tables, the figures and the report.

    Args:
        selection: `paper`, `poster` or `all`.
        out: The output directory.
        seed_count: The paper's number of seeds; the poster gets two fifths of it.
        options: Keyword arguments of `run_batch`.
    """
    claims: list[Claim] = []
    sections: list[Section] = []
    with prepare_output_directory(out, _MARKER_FILE), use_figure_style():
        write_json(out / _MARKER_FILE, {"format": FORMAT})
        if selection != "poster":
            results = run_study(paper.ARMS, seed_count, out / "paper", **options)
            claims += paper.evaluate_claims(results)
            sections += paper_figures.save_sections(results, out / "paper")
        if selection != "paper":
            results = run_study(poster.ARMS, max(2, seed_count * 2 // 5), out / "poster", **options)
            claims += poster.evaluate_claims(results)
            sections += poster.save_sections(results, out / "poster")
        table = [Claim._fields, *claims]
        save_table(out / "claims", table, len(Claim._fields))
        versions = create_mapping_section("Versions", "package", get_dependency_versions())
        sections = [Section("Claims", table=table), *sections, versions]
        write_page(out / REPORT_FILE, "The paper and the poster", _SUBTITLE, sections)
    return claims
