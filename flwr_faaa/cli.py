"""The flwr-faaa command. Each command imports what it needs, so that --help answers at once."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from flwr_faaa.deploy.commands import Assignments, Config
from flwr_faaa.deploy.commands import app as deploy_app
from flwr_faaa.errors import FaaaError, InputError
from flwr_faaa.gc_tuning import tune_garbage_collector

app = typer.Typer(
    help="Quantum federated learning for Flower, over noisy teleportation links.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(deploy_app, name="deploy")

Jobs = Annotated[int, typer.Option(min=0, help="Worker processes; 0 is one per core.")]
RayAddress = Annotated[str, typer.Option(metavar="HOST:PORT", help="Run on this Ray cluster.")]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR")]
AllowPlugin = Annotated[
    bool, typer.Option("--allow-plugin", help="Import the python: references that the run stored.")
]
Metric = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column of results.csv to compare, such as auc."),
]
Reference = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Compare with the runs that have this value."),
]
Client = Annotated[str, typer.Option(help="Use this client's personalised model.")]


@app.command()
def run(
    config: Config = None,
    assignments: Assignments = None,
    out: Annotated[
        Path | None, typer.Option(help="The run directory; by default under runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    allow_plugin: AllowPlugin = False,
) -> None:
    """Train one federation and write its report."""
    from flwr_faaa.app.server import run_in_process
    from flwr_faaa.app.server.run_directory import load_settings
    from flwr_faaa.config.sources import merge_setting_sources
    from flwr_faaa.results.console import list_summary_lines

    flags = {"out": out, "resume": resume, "allow-plugin": allow_plugin}
    values = merge_setting_sources(config, assignments or [])
    settings = load_settings(values | {key: value for key, value in flags.items() if value})
    gc.freeze()  # each round ends with a collection, which need not scan the imported modules
    with _show_progress("Training") as advance:
        record = run_in_process(settings, store=True, on_round=advance)
    for line in record.summary["preprocessing"]:
        typer.echo(line)
    _print_table(list_summary_lines(record))


@app.command()
def sweep(
    out: Annotated[Path, typer.Option(help="The sweep's directory. Repeat the command to resume.")],
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,...", help="A setting to vary.")
    ] = None,
    seeds: Annotated[
        int | None,
        typer.Option(min=1, help="Seeds, counted from the setting seed; 10 unless it is a list."),
    ] = None,
    config: Config = None,
    assignments: Assignments = None,
    metric: Metric = None,
    reference: Reference = None,
    jobs: Jobs = 0,
    ray_address: RayAddress = "",
    plugin_path: Annotated[
        list[Path] | None, typer.Option(help="A directory with the modules of python: references.")
    ] = None,
) -> None:
    """Run a grid of settings on paired seeds. A list in the --config file is varied too."""
    from flwr_faaa.config.sources import merge_setting_sources, parse_assignment
    from flwr_faaa.experiment import sweeps

    values = merge_setting_sources(config, assignments or [])
    varied = {key: values.pop(key) for key in list(values) if isinstance(values[key], list)}
    listed_seeds = varied.pop("seed", None)
    if listed_seeds and seeds:
        values["seed"] = listed_seeds[0]
    varied |= {
        k: [v.strip() for v in text.split(",")] for k, text in map(parse_assignment, grid or [])
    }
    with _show_progress("Runs") as advance:
        result = sweeps.sweep(
            varied,
            values,
            seeds=seeds or (10 if listed_seeds is None else listed_seeds),
            out=out,
            metric=metric,
            reference=reference,
            jobs=jobs or -1,
            ray_address=ray_address,
            plugin_paths=plugin_path or (),
            progress=advance,
        )
    if result.table:
        _print_table(result.table)
        typer.echo(f"Table: {out / 'table.csv'}, {out / 'table.tex'}")
    typer.echo(f"Results: {out / 'results.csv'}\nReport: {out / 'report.html'}")
    if failed := result.failures:
        raise InputError(f"{len(failed)} of {len(result.rows)} runs failed: {failed[0]['error']}")


@app.command()
def reproduce(
    selection: Annotated[Literal["all", "paper", "poster"], typer.Argument()] = "all",
    out: Annotated[Path, typer.Option(help="Repeat the command to resume.")] = Path(
        "runs/reproduce"
    ),
    seeds: Annotated[int, typer.Option(min=2, help="The paper's; the poster gets 2 in 5.")] = 50,
    jobs: Jobs = 0,
    ray_address: RayAddress = "",
) -> None:
    """Reproduce the paper's figures and the poster's experiments, with intervals."""
    from flwr_faaa.experiment.reproduction import reproduce_studies

    with _show_progress("Runs") as advance:
        claims = reproduce_studies(
            selection, out, seeds, jobs=jobs or -1, ray_address=ray_address, progress=advance
        )
    for claim, measured, verdict in claims:
        typer.echo(f"{claim}\n    {measured}: {verdict}")
    typer.echo(f"Report: {out / 'report.html'}")


@app.command()
def report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or one sweep.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A new page for the comparison; comparison.html for several runs."),
    ] = None,
    metric: Metric = None,
    reference: Reference = None,
) -> None:
    """Rewrite the report of a run or a sweep, or compare several runs. Nothing is run again."""
    first, *others = directories
    if not others and (first / "sweep.json").exists():
        from flwr_faaa.experiment.reports import regenerate_report

        _print_table(regenerate_report(first, metric, reference, out).table)
        out = out or first / "report.html"
    elif others or metric or reference or out:
        from flwr_faaa.experiment.reports import compare_runs

        out = out or Path("comparison.html")
        _print_table(compare_runs(directories, out, metric, reference))
    else:
        from flwr_faaa.experiment.run_report import regenerate_run_report

        out = regenerate_run_report(first)
    typer.echo(f"Report: {out}")


@app.command()
def predict(
    run_dir: RunDir,
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    client: Client = "",
    assignments: Assignments = None,
    allow_plugin: AllowPlugin = False,
) -> None:
    """Predict the rows of a file, as CSV on standard output. --set says how to read it."""
    from flwr_faaa.config.sources import merge_setting_sources
    from flwr_faaa.experiment import load_model
    from flwr_faaa.results.prediction import predict_file, read_label_column_number

    model = load_model(run_dir, allow_plugin=allow_plugin)
    model = model.for_client(client) if client else model
    values = merge_setting_sources(None, assignments or [])
    if model.spec.encoder.modality == "numbers":
        values.setdefault("label-column", read_label_column_number(run_dir))
    sys.stdout.writelines(predict_file(model, file, values))


@app.command()
def export(
    run_dir: RunDir,
    file: Annotated[Path, typer.Argument(metavar="FILE.qasm|FILE.qpy")],
    client: Client = "",
) -> None:
    """Write the trained circuit as OpenQASM 3 or QPY."""
    from flwr_faaa.models.trained import TrainedModel

    model = TrainedModel.load(run_dir)
    (model.for_client(client) if client else model).export(file)


@app.command()
def data(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A file, a directory or a set's name.")
    ],
    assignments: Assignments = None,
) -> None:
    """Show what is read from a file: rows, classes, lengths and columns."""
    from flwr_faaa.app.settings import Settings
    from flwr_faaa.config.sources import merge_setting_sources
    from flwr_faaa.data import describe

    _print_table(
        describe(file, Settings.from_flat(merge_setting_sources(None, assignments or [])).data)
    )


@app.command()
def settings() -> None:
    """List every setting with its default, as Markdown."""
    from flwr_faaa.app.settings_docs import format_settings_reference

    typer.echo(format_settings_reference(), nl=False)


@contextmanager
def _show_progress(title: str) -> Iterator[Callable[[int, int], object]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _print_table(rows: list[Any]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def main() -> None:
    os.environ.update(
        FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0"
    )
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # their lookup reads every distribution
    sys.path.append(str(Path.cwd()))  # for python:module:Name; last, so that it shadows nothing
    # Redirected output on Windows would be cp1252, which lacks Greek letters and users' labels.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    tune_garbage_collector()
    try:
        app()
    except (FaaaError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
