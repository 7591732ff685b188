"""`faaa` against Flower's strategies, over paired seeds, as Markdown tables.

    python benchmarks/accuracy.py [STUDY...] [--seeds N] [--rules RULE...] [--select REGEX]

Without a study, all run. Each finished run is stored in --out, so a repeated command continues.
"""

import argparse
import hashlib
import itertools
import json
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import attacks
import numpy as np
from flwr.serverapp import strategy as flower
from joblib import Parallel, delayed

from flwr_faaa import FAAA
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import collect_federation, create_dataset
from flwr_faaa.experiment import simulate
from flwr_faaa.files import write_json
from flwr_faaa.strategy.rules import RULES

BASELINES = ("fedavg", "fedmedian", "fedtrimmedavg", "fedavgm", "fedadam", "fedprox")
LINKS = ("ideal", "metro", "two-bad", "mostly-bad")
PARTITIONS = {
    "Dirichlet(0.5)": {},
    "Dirichlet(0.1)": {"dirichlet-alpha": 0.1},
    "by-class": {"partition": "by-class"},
}
STAR = {"classes": "0,1,2,3,4,5,6,7", "partition": "star", "num-clients": 7}


class Cell(NamedTuple):
    """One row of a table. `reference` holds the settings that its losses are measured against."""

    name: str
    settings: dict
    seed_count: int
    fault: str = ""
    reference: dict | None = None


def vary_links(name: str, settings: dict, seed_count: int) -> Iterator[Cell]:
    for uplink, links in itertools.product(("scaled", "phase"), LINKS):
        values = settings | {"uplink": uplink, "links": links}
        reference = values | {"links": "ideal"}
        yield Cell(f"{name}, {links}, {uplink}", values, seed_count, reference=reference)


def list_dna_cells(options: argparse.Namespace) -> Iterator[Cell]:
    for name, settings in PARTITIONS.items():
        yield from vary_links(name, settings, 5)


def list_image_cells(options: argparse.Namespace) -> Iterator[Cell]:
    yield from vary_links("digits vqc", STAR | {"data": "digits", "model": "vqc"}, 1)
    for name, data in (("MNIST", options.mnist), ("Fashion-MNIST", options.fashion_mnist)):
        for model in ("vqc", "qnn"):
            yield from vary_links(f"{name} {model}", STAR | {"data": data, "model": model}, 1)


def list_mix_cells(options: argparse.Namespace) -> Iterator[Cell]:
    """Five links, with each property drawn log-uniformly."""
    for index, (name, settings) in itertools.product(range(5), PARTITIONS.items()):
        rng = np.random.default_rng(index)
        links = np.exp(rng.uniform(np.log([0.005, 8, 0.005]), np.log([0.5, 4096, 0.5]), (5, 3)))
        path = options.out / f"mix-{index}.toml"
        template = "[[link]]\ndepolarizing = {}\ncopies = {:.0f}\ndrift = {}\n"
        path.write_text("".join(template.format(*link) for link in links))
        reference = settings | {"uplink": "scaled", "links": "ideal"}
        yield Cell(f"{name}, mix {index}", reference | {"links": str(path)}, 3, "", reference)


def list_fault_cells(options: argparse.Namespace) -> Iterator[Cell]:
    values = {"uplink": "scaled", "links": "metro"}
    for fault in ("", *attacks.FAULTS):
        yield Cell(f"1 of 5: {fault or 'none'}", values, 10, fault)


def list_attack_cells(options: argparse.Namespace) -> Iterator[Cell]:
    for name in ("Dirichlet(0.5)", "Dirichlet(0.1)"):
        values = PARTITIONS[name] | {"num-clients": 10}
        for attack in ("", *attacks.ATTACKS, attacks.LABEL_FLIPPING):
            yield Cell(f"2 of 10, {name}: {attack or 'none'}", values, 4, attack)


def list_file_cells(options: argparse.Namespace) -> Iterator[Cell]:
    for path, k in itertools.product(options.files, (2, 4)):
        yield Cell(f"{Path(path).name}, k={k}", {"data": path, "k": k}, 3)


def list_setting_cells(options: argparse.Namespace) -> Iterator[Cell]:
    for settings in (
        {"shots": 1024},
        {"model": "vqc"},
        {"model": "pegasos"},
        {"clients-per-round": 2},
        {"links": "slow-clean", "round-deadline": 3000},
        *({"optimizer": name} for name in ("adam", "gradient-descent", "l-bfgs", "spsa", "cobyla")),
    ):
        yield Cell(", ".join(f"{key}={value}" for key, value in settings.items()), settings, 5)


STUDIES = {
    "dna": list_dna_cells,
    "images": list_image_cells,
    "mixes": list_mix_cells,
    "faults": list_fault_cells,
    "attacks": list_attack_cells,
    "files": list_file_cells,
    "settings": list_setting_cells,
}


def run_once(settings: dict, fault: str, rule: str, keywords: dict) -> dict:
    logging.getLogger("flwr").disabled = True
    attacker_count, objects = settings.get("num-clients", 5) // 5, {}
    if forge := (attacks.ATTACKS | attacks.FAULTS).get(fault):
        name = RULES[rule].flower_class
        strategy = getattr(flower, name)(**RULES[rule].keywords | keywords) if name else FAAA()
        objects["strategy"] = attacks.ForgeUpdates(strategy, forge, attacker_count)
    else:
        settings = settings | {"rule": rule, "rule-options": json.dumps(keywords)}
    if fault == attacks.LABEL_FLIPPING:
        dataset = collect_federation(create_dataset(Settings.from_flat(settings).data))
        objects["data"] = attacks.flip_labels(dataset, attacker_count)
    start = time.process_time()
    run = simulate(settings, **objects)
    return {
        "accuracy": 100 * run.accuracy,
        "cpu-seconds": time.process_time() - start,
        "limited": sorted({row["client"] for row in run.clients if "limited" in row}),
        "curve": [(row["round"], 100 * row["accuracy"]) for row in run.rounds if "accuracy" in row],
        "summary": {key: value for key, value in run.summary.items() if key.endswith("-accuracy")},
        "settings": run.settings,
    }


def load_or_run(directory: Path, *arguments) -> dict:
    key = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:24]
    path = directory / f"{key}.json"
    if not path.exists():
        write_json(path, run_once(*arguments))
    return json.loads(path.read_text())


def run_seeds(cell: Cell, rule: str, options: argparse.Namespace) -> list[dict]:
    settings, keywords = cell.settings, {}
    if rule == "fedadam":
        # It replaces the server's optimizer, so it gets the values that were tuned for that.
        tuned = run_seeds(cell, "faaa", options)[0]["settings"]
        if tuned["optimizer"] == "server-adam":
            keywords = {"eta": tuned["learning-rate"], "beta_1": 0.7, "beta_2": 0.9, "tau": 1e-9}
            decay = {"optimizer": "server-adam", "server-final-rate": tuned["final-rate"]}
            settings = settings | decay
    if rule == "faaa" and options.baselines:
        settings = settings | {"baselines": options.baselines}
    return Parallel(options.jobs)(
        delayed(load_or_run)(options.out, settings | {"seed": seed}, cell.fault, rule, keywords)
        for seed in range(options.seeds or cell.seed_count)
    )


def measure_rules(cell: Cell, options: argparse.Namespace) -> dict[str, float]:
    rules = ("faaa", *options.rules)
    return {r: np.mean([run["accuracy"] for run in run_seeds(cell, r, options)]) for r in rules}


def format_row(cell: Cell, options: argparse.Namespace) -> str:
    means, runs = measure_rules(cell, options), run_seeds(cell, "faaa", options)
    columns = [cell.name, len(runs), f"{min(run['accuracy'] for run in runs):.1f}"]
    columns += [f"{mean:.1f}" for mean in means.values()]
    notes = []
    if options.rules:
        best = max(options.rules, key=means.get)
        notes.append(f"{means['faaa'] - means[best]:+.1f} against {best}")
        if cell.reference:
            ideal = measure_rules(cell._replace(settings=cell.reference), options)
            if (loss := ideal[best] - means[best]) > 3:
                notes.append(f"it loses {loss:.1f}, and faaa {ideal['faaa'] - means['faaa']:.1f}")
    if count := sum(bool(run["limited"]) for run in runs):
        notes.append(f"a client is limited in {count} runs")
    for key in ("logistic-regression-accuracy", "pooled-accuracy", "frozen-circuit-accuracy"):
        if key in runs[0]["summary"]:
            notes.append(f"{key} {100 * np.mean([run['summary'][key] for run in runs]):.1f}")
    return "| " + " | ".join(map(str, [*columns, "; ".join(notes)])) + " |"


def draw_figure(options: argparse.Namespace) -> None:
    """Test accuracy by round. At one local step, `fedprox` is FedAvg on unwrapped angles."""
    from matplotlib.figure import Figure

    cells = {cell.name: cell for cell in (*list_image_cells(options), *list_fault_cells(options))}
    panels = {
        "MNIST, ideal links": "MNIST vqc, ideal, scaled",
        "MNIST, two bad links": "MNIST vqc, two-bad, scaled",
        "DNA, one client negates its update": "1 of 5: negated",
    }
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    for axes, (title, name) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        for rule, label in (("faaa", "FAAA"), ("fedprox", "FedAvg"), ("fedmedian", "FedMedian")):
            curves = [run["curve"] for run in run_seeds(cells[name], rule, options)]
            axes.plot(*np.mean(curves, axis=0).T, label=label, lw=2.4 if rule == "faaa" else 1.2)
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="round", ylabel="test accuracy (%)", ylim=(60, 100))
        axes.label_outer()
    figure.axes[0].legend(loc="lower right", frameon=False)
    figure.savefig(options.figure, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=", ".join(STUDIES))
    parser.add_argument("--seeds", type=int, help="by default from 1 to 10, by a run's cost")
    parser.add_argument("--rules", nargs="*", default=BASELINES, help="those to compare faaa with")
    parser.add_argument("--select", default="", help="a regular expression for row names")
    parser.add_argument("--baselines", help="the setting, for the runs of faaa")
    parser.add_argument("--files", nargs="+", default=[], help="DNA files for the study `files`")
    parser.add_argument("--mnist", default="mnist", help="or a directory of IDX files")
    parser.add_argument("--fashion-mnist", default="fashion-mnist")
    parser.add_argument("--figure", type=Path, help="draw only docs/accuracy.svg, to this path")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args()
    if unknown := set(options.studies) - STUDIES.keys():
        parser.error(f"unknown study: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.figure:
        draw_figure(options)
        return
    header = ["", "seeds", "worst of faaa", "faaa", *options.rules, "notes"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for study in options.studies or STUDIES:
        for cell in STUDIES[study](options):
            if re.search(options.select, cell.name):
                print(format_row(cell, options), flush=True)


if __name__ == "__main__":
    main()
