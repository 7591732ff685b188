"""FAAA-β: validate the replies, weight them, and reduce them on the circle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flwr_faaa.aggregation.angles import (
    TWO_PI,
    compute_mean_delta,
    compute_phase_means,
    compute_wrapped_delta,
    wrap_angle,
)
from flwr_faaa.aggregation.arrays import Arrays, cast_like, flatten_arrays, unflatten_arrays
from flwr_faaa.aggregation.calibration import compute_calibrated_weights
from flwr_faaa.aggregation.periods import Periods, resolve_periods
from flwr_faaa.aggregation.reducers import Mean, Reducer
from flwr_faaa.aggregation.report import RoundReport, compute_diagnostics
from flwr_faaa.aggregation.updates import (
    STALENESS,
    ClientUpdate,
    get_content_key,
    to_float_or_nan,
    validate_updates,
)
from flwr_faaa.aggregation.weights import Cohort, WeightFunction, Weights
from flwr_faaa.errors import InputError


class _Reduction(NamedTuple):
    model: Arrays
    dispersion: float
    undefined_count: int


@dataclass(frozen=True)
class CircularAggregator:
    """θ' = θ + β·atan2(Σ w sin d, Σ w cos d) + (1 - β)·Σ w d, with d = wrap(θᵢ - θ).

    The weigher's gain scales that step. With `anchored=False`, d is measured from zero, which is
    the paper's Eq. (2) and (3). Another `reducer` replaces the two means.
    """

    weigher: WeightFunction = compute_calibrated_weights
    beta: float = 1.0
    periods: Periods = "auto"
    anchored: bool = True
    reducer: Reducer = Mean()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        if not 0 <= to_float_or_nan(self.beta) <= 1:
            raise InputError(f"beta must be a number from 0 to 1, not {self.beta!r}.")
        if self.reducer != Mean() and (self.beta != 1 or not self.anchored):
            raise InputError("beta and anchored apply only to the mean, not to another reducer.")

    def aggregate(
        self, model: Arrays, updates: Sequence[ClientUpdate]
    ) -> tuple[Arrays | None, RoundReport]:
        """Return the next model, or None if no update is valid, and the round's report."""
        return self.aggregate_valid(model, *validate_updates(updates, model))

    def aggregate_valid(
        self, model: Arrays, updates: Sequence[ClientUpdate], left_out: dict[str, str]
    ) -> tuple[Arrays | None, RoundReport]:
        """`aggregate`, given the result of `validate_updates`."""
        metrics: dict[str, float] = {"clients": len(updates), "left-out": len(left_out)}
        if not updates:
            return None, RoundReport({}, left_out, metrics)

        periods = resolve_periods(self.periods, model)
        cohort = Cohort(sorted(updates, key=get_content_key), model, periods)
        weights = self._compute_weights(cohort)
        # The mean is accumulated block by block, so it needs no (clients, size) matrix.
        reduce = self._average_arrays if self.reducer == Mean() else self._apply_reducer
        reduction = reduce(cohort, weights)

        reported = weights.angles if cohort.has_angles else weights.linear
        metrics |= compute_diagnostics(cohort, reported)
        metrics["dispersion"] = reduction.dispersion
        metrics |= {"undefined-angles": reduction.undefined_count, "gain": weights.gain}
        by_client = cohort.key_by_client(reported)
        return reduction.model, RoundReport(by_client, left_out, metrics, dict(weights.limited))

    def _compute_weights(self, cohort: Cohort) -> Weights:
        discount = 1 / (1 + np.nan_to_num(cohort.metric(STALENESS)))
        raw = self.weigher(cohort)
        angles, linear = (w * discount / (w @ discount) for w in (raw.angles, raw.linear))
        return Weights(angles, linear, raw.gain if self.anchored else 1.0, raw.limited)

    def _apply_reducer(self, cohort: Cohort, weights: Weights) -> _Reduction:
        base, periods = flatten_arrays(cohort.model), flatten_arrays(cohort.periods)
        result, is_angle, dispersion = base.copy(), np.isfinite(periods), 0.0
        groups = [(is_angle, weights.angles, weights.gain), (~is_angle, weights.linear, 1.0)]
        for mask, client_weights, gain in groups:
            if not mask.any():
                continue
            origin, group_periods = base[mask], periods[mask]
            deltas = np.empty((len(cohort.updates), len(origin)))
            for row, update in zip(deltas, cohort.updates, strict=True):
                values = flatten_arrays({name: update.arrays[name] for name in cohort.model})
                row[:] = compute_wrapped_delta(origin, values[mask], group_periods)
                dispersion = max(dispersion, TWO_PI * float(np.abs(row / group_periods).max()))
            step = np.asarray(self.reducer.reduce_deltas(deltas, client_weights, group_periods))
            if step.shape != origin.shape or not np.isfinite(step).all():
                raise InputError(
                    f"{type(self.reducer).__name__}.reduce_deltas must return a finite array of "
                    f"shape {origin.shape}; it returned one of shape {step.shape}."
                )
            result[mask] += gain * step
        return _Reduction(unflatten_arrays(result, cohort.model), dispersion, 0)

    def _average_arrays(self, cohort: Cohort, weights: Weights) -> _Reduction:
        model, dispersion, undefined_count = {}, 0.0, 0
        for name, base in cohort.model.items():
            values = [update.arrays[name].ravel() for update in cohort.updates]
            flat_base = base.ravel().astype(np.float64)
            mean, max_phase, count = self._average(flat_base, values, cohort.periods[name], weights)
            dispersion, undefined_count = max(dispersion, max_phase), undefined_count + count
            model[name] = cast_like(mean, base)
        return _Reduction(model, dispersion, undefined_count)

    def _average(
        self, base: np.ndarray, values: list[np.ndarray], periods: np.ndarray, weights: Weights
    ) -> tuple[np.ndarray, float, int]:
        """Return one array's mean, its dispersion, and how many angles have no circular mean."""
        is_angle = np.isfinite(periods)
        mean = base.copy()
        if not is_angle.all():
            mean += compute_mean_delta(values, base, weights.linear)
        if not is_angle.any():
            return mean, 0.0, 0

        scale = TWO_PI / periods
        means = compute_phase_means(values, base, scale, weights.angles)
        dispersion, origin = means.max_abs_phase, base
        if not self.anchored:
            origin = np.zeros_like(base)
            means = compute_phase_means(values, origin, scale, weights.angles)
        base_phase = wrap_angle((base - origin) * scale)
        circular = np.where(means.is_undefined, base_phase, means.circular)
        phase = weights.gain * (self.beta * circular + (1 - self.beta) * means.linear)
        mean[is_angle] = origin[is_angle] + phase[is_angle] / scale[is_angle]
        return mean, dispersion, int(means.is_undefined.sum())
