"""The paper's experiments, and the evaluation of its claims."""

from typing import Any

import numpy as np
from scipy import stats

from flwr_faaa.channel.topology import PRESETS
from flwr_faaa.experiment.reproduction.study import Arm, Claim, Results, evaluate_claim
from flwr_faaa.experiment.run_groups import RunGroup
from flwr_faaa.experiment.statistics import Estimate, estimate_mean, estimate_variance_change

FEDAVG, FULL, BLEND = "FedAvg", "FAAA-full", "FAAA-blend"
ANCHORED_FEDAVG, ANCHORED_BLEND, DEFAULT = "FedAvg, anchored", "FAAA-blend, anchored", "FAAA()"
LINEAR, SCALED = "quantum-linear", "FAAA(), scaled uplink"
REGIMES, UNEVEN = ("low", "medium", "high"), ("metro", "two-bad")
ALPHAS = {"α = 0.5": 0.5, "α = 2": 2, "α = 4": 4}
DEADLINE = "slow-clean, deadline"
_QUALITIES = (("instability", "medium"), ("latency", "medium"), ("latency", "slow-clean"))

# The paper gives no ε, and means it only to keep the division defined.
_AS_WRITTEN = {"anchored": False, "epsilon": 1e-12}
RULES: dict[str, dict[str, Any]] = {
    FEDAVG: {"rule": "fedavg"},
    "FAAA-F": {"rule": "faaa-f"} | _AS_WRITTEN,
    "FAAA-FL": {"rule": "faaa-fl"} | _AS_WRITTEN,
    "FAAA-FI": {"rule": "faaa-fi"} | _AS_WRITTEN,
    FULL: {"rule": "faaa-full"} | _AS_WRITTEN,
    BLEND: {"rule": "faaa-blend"} | _AS_WRITTEN,
    ANCHORED_FEDAVG: {"rule": "fedavg-anchored"},
    DEFAULT: {"rule": "faaa"},
    ANCHORED_BLEND: {"rule": "faaa-blend"},
}
# A fast link of slow-clean needs about 64 s a round and a slow one 6,400 s, which is 2 deadlines.
_WITH_DEADLINE = {"links": "slow-clean", "round-deadline": 3000}
ARMS: dict[Arm, dict[str, Any]] = {
    **{(name, links): rule | {"links": links} for name, rule in RULES.items() for links in PRESETS},
    (LINEAR, "medium"): RULES[FULL] | {"beta": 0, "links": "medium"},
    **{(n, "medium"): RULES[BLEND] | {"alpha": a, "links": "medium"} for n, a in ALPHAS.items()},
    **{(SCALED, n): {"links": n, "uplink": "scaled", "copies-scale": 0.05} for n in UNEVEN},
    **{(n, DEADLINE): RULES[n] | _WITH_DEADLINE for n in (ANCHORED_FEDAVG, DEFAULT, FULL)},
}


def _estimate_gain(group: RunGroup, reference: RunGroup) -> Estimate:
    return estimate_mean(group.get_percentages() - reference.get_percentages())


def _estimate_relative_change(group: RunGroup, reference: RunGroup, key: str) -> Estimate:
    """The change of the mean of `key` over the rounds, in per cent of that of `reference`."""
    return estimate_mean(
        100 * (group.get_curves(key).mean(1) / reference.get_curves(key).mean(1) - 1)
    )


def _estimate_trust_correlation(group: RunGroup) -> Estimate:
    pairs = (np.array(result["trust"]).T for result in group.results.values())
    return estimate_mean([stats.spearmanr(*pair).statistic for pair in pairs])


def _evaluate_headline_claims(name: str, group: RunGroup, reference: RunGroup) -> list[Claim]:
    variance_change = estimate_variance_change(group.get_percentages(), reference.get_percentages())
    return [
        evaluate_claim(
            f"{name}: 4.2 points above FedAvg",
            _estimate_gain(group, reference),
            "points",
            threshold=4.2,
        ),
        evaluate_claim(
            f"{name}: 37 % less variance than FedAvg", variance_change, "%", threshold=37, sign=-1
        ),
    ]


def evaluate_claims(results: Results) -> list[Claim]:
    """The paper's claims, about its rules as written; then its headline for our default."""
    blend, fedavg = results[BLEND, "medium"], results[FEDAVG, "medium"]
    circular, with_deadline = results[FULL, "medium"], results[FULL, DEADLINE]
    return [
        *_evaluate_headline_claims(f"{BLEND} at medium noise", blend, fedavg),
        evaluate_claim(
            f"{BLEND} loses under 1 point from low to high noise",
            _estimate_gain(results[BLEND, "high"], results[BLEND, "low"]),
            "points",
            threshold=-1,
        ),
        evaluate_claim(
            "The circular mean beats the linear one",
            _estimate_gain(circular, results[LINEAR, "medium"]),
            "points",
        ),
        evaluate_claim(
            "The quantum channel beats FedAvg on a classical one",
            _estimate_gain(circular, results[FEDAVG, "ideal"]),
            "points",
        ),
        evaluate_claim(
            "Trust rises with fidelity", _estimate_trust_correlation(blend), "(Spearman’s ρ)"
        ),
        *(
            evaluate_claim(
                f"Weighted {key} on {links} links is lower than under FedAvg",
                _estimate_relative_change(
                    results[BLEND, links], results[FEDAVG, links], f"weighted-{key}"
                ),
                "%",
                sign=-1,
            )
            for key, links in _QUALITIES
        ),
        evaluate_claim(
            "Weighting raises K_eff", _estimate_relative_change(blend, fedavg, "k-eff"), "%"
        ),
        evaluate_claim(
            "Latency weighting lowers the weighted staleness",
            _estimate_relative_change(
                with_deadline, results[ANCHORED_FEDAVG, DEADLINE], "staleness"
            ),
            "%",
            sign=-1,
        ),
        *(
            claim
            for links in ("medium", *UNEVEN)
            for claim in _evaluate_headline_claims(
                f"{DEFAULT} on {links}", results[DEFAULT, links], results[FEDAVG, links]
            )
        ),
    ]
