"""The poster's experiments, over ideal links: models and encodings, rules, personalisation."""

from pathlib import Path
from typing import Any

from flwr_faaa.experiment.comparison_figures import plot_mean_curve
from flwr_faaa.experiment.reproduction.study import (
    Arm,
    Claim,
    Results,
    evaluate_claim,
    format_accuracy_table,
    plot_estimates,
    save_section,
)
from flwr_faaa.experiment.statistics import estimate_mean
from flwr_faaa.results.figures import create_panels, label_axes
from flwr_faaa.results.html import Section

_MODELS, _ENCODINGS = ("qnn", "vqc", "pegasos"), ("kmer", "one-hot", "z", "zz", "pauli")
_RULES = ("mean", "accuracy-weighted", "best-pick")
_PERSONALIZATIONS = ("weighted", "euclidean")
_SKEWS = {"IID": 1e6, "α = 0.5": 0.5, "α = 0.1": 0.1}
_STRONG_SKEW = "α = 0.1"
_BASELINE = "logistic-regression-accuracy"

_ARMS: dict[Arm, dict[str, Any]] = {
    **{(m, e): {"model": m, "encoding": e} for m in _MODELS for e in _ENCODINGS},
    **{(r, s): {"rule": r, "dirichlet-alpha": a} for r in _RULES for s, a in _SKEWS.items()},
    **{
        (p, s): {"personalize": p, "dirichlet-alpha": a}
        for p in _PERSONALIZATIONS
        for s, a in _SKEWS.items()
    },
}
ARMS = {
    arm: settings | {"links": "ideal", "baselines": "linear"} for arm, settings in _ARMS.items()
}


def evaluate_claims(results: Results) -> list[Claim]:
    claims = []
    for model in _MODELS:
        group = results[model, "kmer"]
        text = f"{model} on k-mer amplitudes is within 2 points of logistic regression"
        difference = estimate_mean(group.get_percentages() - group.get_percentages(_BASELINE))
        claims.append(evaluate_claim(text, difference, "points", threshold=-2))
    gain = estimate_mean(
        results["vqc", "kmer"].get_percentages() - results["vqc", "zz"].get_percentages()
    )
    claims.append(
        evaluate_claim("vqc does better on amplitudes than on the ZZ map", gain, "points")
    )
    for name in _PERSONALIZATIONS:
        group = results[name, _STRONG_SKEW]
        for baseline, key in (("the global one", "held-out"), ("training alone", "local-only")):
            gain = estimate_mean(
                group.get_percentages("personal-accuracy")
                - group.get_percentages(f"{key}-accuracy")
            )
            claims.append(
                evaluate_claim(f"Under strong skew, {name} models beat {baseline}", gain, "points")
            )
    return claims


def save_sections(results: Results, directory: Path) -> list[Section]:
    return [
        _save_encodings_section(results, directory),
        _save_rules_section(results, directory),
        _save_personalization_section(results, directory),
    ]


def _save_encodings_section(results: Results, directory: Path) -> Section:
    (axes,) = create_panels(1)
    series = {
        m: [estimate_mean(results[m, e].get_percentages()) for e in _ENCODINGS] for m in _MODELS
    }
    baseline = [results["qnn", encoding].get_percentages(_BASELINE) for encoding in _ENCODINGS]
    plot_estimates(
        axes, _ENCODINGS, series | {"logistic regression": list(map(estimate_mean, baseline))}
    )
    label_axes(axes, "encoding", "final test accuracy (%)")
    axes.legend(loc="lower right")
    table = format_accuracy_table(results, _MODELS, _ENCODINGS)
    table.append(
        ["logistic regression", *(f"{b.mean():.1f} ± {b.std(ddof=1):.1f}" for b in baseline)]
    )
    text = (
        "Logistic regression has the same features, and all clients’ rows pooled. The windows of "
        "this set are not aligned, so a base’s position, which one-hot encodes, says little."
    )
    return save_section(axes, directory / "encodings", "Models by encodings", text, table=table)


def _save_rules_section(results: Results, directory: Path) -> Section:
    all_axes = create_panels(3, sharey=True)
    for axes, skew in zip(all_axes, _SKEWS, strict=True):
        for rule in _RULES:
            plot_mean_curve(axes, results[rule, skew], "accuracy", 100, label=rule)
        baseline = results["mean", skew].get_percentages(_BASELINE).mean()
        axes.axhline(baseline, color="black", linestyle="--", lw=1, label="logistic regression")
        axes.set_title(skew)
        label_axes(axes, "round", "test accuracy (%)")
        axes.label_outer()
    all_axes[0].legend(loc="lower right")
    text = "α is the concentration of the Dirichlet partition: the smaller, the more label skew."
    table = format_accuracy_table(results, _RULES, list(_SKEWS))
    return save_section(axes, directory / "rules", "The poster’s three rules", text, table=table)


def _save_personalization_section(results: Results, directory: Path) -> Section:
    columns = {
        "global": ("weighted", "held-out-accuracy"),
        "weighted": ("weighted", "personal-accuracy"),
        "euclidean": ("euclidean", "personal-accuracy"),
        "local only": ("weighted", "local-only-accuracy"),
    }
    series = {
        name: [estimate_mean(results[method, skew].get_percentages(key)) for skew in _SKEWS]
        for name, (method, key) in columns.items()
    }
    (axes,) = create_panels(1)
    plot_estimates(axes, list(_SKEWS), series)
    label_axes(axes, "label skew", "accuracy on own held-out rows (%)")
    axes.legend(loc="upper left")
    table = [["accuracy (%)", *_SKEWS]]
    table += [[name, *(f"{mean:.1f}" for mean in means)] for name, means in series.items()]
    text = "Personalised and local models also use their client’s own class shares."
    return save_section(axes, directory / "personalisation", "Personalised QFL", text, table=table)
