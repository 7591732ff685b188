"""Line and scatter charts as SVG text, for the report that every run writes.

Importing matplotlib and drawing these with it takes longer than a default run trains. Figures for
publication are in `figures`.
"""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#8C6D31", "#000000")
"""Okabe and Ito's palette, which is distinguishable under the common color vision deficiencies."""

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 68, 440, 12, 242
_CHARACTER_WIDTH, _LINE_HEIGHT = 6.8, 17
_MAX_LABEL_LENGTH, _MAX_MARKED_POINTS, _MAX_TICK_INTERVALS = 50, 40, 6


class Series(NamedTuple):
    """Points in one color.

    Attributes:
        label: The legend entry, or empty for none.
        points: Pairs (x, y). Those that are not finite are skipped.
        style: Whether the points are connected, unconnected, or a dashed reference line.
        areas: For a scatter series, each marker's area relative to the largest.
    """

    label: str
    points: Sequence[tuple[float, float]]
    style: Literal["line", "scatter", "dashed"] = "line"
    areas: Sequence[float] = ()


class Axis(NamedTuple):
    """An axis label, and the constraints on its ticks."""

    label: str
    includes_zero: bool = False
    is_integer: bool = False


def draw_chart(x_axis: Axis, y_axis: Axis, series: Sequence[Series]) -> str | None:
    """An SVG document with at most `len(COLORS)` series, or None if they have no finite point."""
    series = [s._replace(points=[p for p in s.points if math.isfinite(sum(p))]) for s in series]
    if not (series := [s for s in series if s.points]):
        return None
    x_values, y_values = zip(*(point for s in series for point in s.points), strict=True)
    x_ticks, y_ticks = compute_ticks(x_axis, x_values), compute_ticks(y_axis, y_values)

    def project_x(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * _normalize_value(x, x_ticks), 1)

    def project_y(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * _normalize_value(y, y_ticks), 1)

    parts: list[str] = []
    for x, label in zip(map(project_x, x_ticks), _format_ticks(x_ticks), strict=True):
        parts += _draw_grid_line(f"M{x} {_TOP}V{_BOTTOM}"), _draw_text(x, _BOTTOM + 17, label)
    for y, label in zip(map(project_y, y_ticks), _format_ticks(y_ticks), strict=True):
        parts += (
            _draw_grid_line(f"M{_LEFT} {y}H{_RIGHT}"),
            _draw_text(_LEFT - 6, y + 4, label, "end"),
        )
    y_label = _draw_text(-(_TOP + _BOTTOM) / 2, 14, y_axis.label)
    parts += [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#444"/>',
        _draw_text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, x_axis.label),
        f'<g transform="rotate(-90)">{y_label}</g>',
    ]
    legend_x, legend_y = _LEFT, _BOTTOM + 58
    for each, color in zip(series, COLORS[: len(series)], strict=True):
        pixels = [(project_x(x), project_y(y)) for x, y in each.points]
        parts += _draw_series(each._replace(points=pixels), color)
        if label := each.label[:_MAX_LABEL_LENGTH]:
            entry_width = 28 + round(_CHARACTER_WIDTH * len(label))
            if legend_x > _LEFT and legend_x + entry_width > _WIDTH:
                legend_x, legend_y = _LEFT, legend_y + _LINE_HEIGHT
            parts.append(f'<circle cx="{legend_x + 4}" cy="{legend_y - 4}" r="4" fill="{color}"/>')
            parts.append(_draw_text(legend_x + 13, legend_y, label, "start"))
            legend_x += entry_width
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {legend_y + 14}" '
        f'font-family="sans-serif" font-size="12" fill="#1c2330">{"".join(parts)}</svg>'
    )


def compute_ticks(axis: Axis, values: Sequence[float]) -> list[float]:
    """Evenly spaced multiples of 1, 2 or 5 times a power of ten that enclose `values`."""
    low, high = min(values), max(values)
    if axis.includes_zero:
        low, high = min(low, 0), max(high, 0)
    if high - low <= 1e-6 * max(abs(low), abs(high)) + 1e-30:
        padding = abs(high) / 10 if abs(high) > 1e-20 else 1
        low, high = low - padding * (not axis.includes_zero), high + padding
    min_step = max((high - low) / _MAX_TICK_INTERVALS, axis.is_integer)
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= min_step)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _normalize_value(value: float, ticks: Sequence[float]) -> float:
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _format_ticks(ticks: Sequence[float]) -> list[str]:
    """Decimal labels if they are short, and otherwise all in scientific notation."""
    labels = [f"{tick:.8g}" for tick in ticks]
    if all(len(label) <= 6 and "e" not in label for label in labels):
        return labels
    parts = (f"{tick:.7e}".split("e") for tick in ticks)
    return [f"{float(m):.8g}e{int(exponent)}" if float(m) else "0" for m, exponent in parts]


def _draw_series(series: Series, color: str) -> Iterator[str]:
    if series.style != "scatter":
        coordinates = " ".join(f"{x},{y}" for x, y in series.points)
        dashes = ' stroke-dasharray="5 4"' if series.style == "dashed" else ' stroke-width="2"'
        yield f'<polyline points="{coordinates}" fill="none" stroke="{color}"{dashes}/>'
    if series.style == "dashed" or (
        series.style == "line" and len(series.points) >= _MAX_MARKED_POINTS
    ):
        return
    yield f'<g fill="{color}" fill-opacity="{0.6 if series.style == "scatter" else 1}">'
    radii = [max(1.5, 7 * area**0.5) for area in series.areas] or [3] * len(series.points)
    for (x, y), radius in zip(series.points, radii, strict=False):
        yield f'<circle cx="{x}" cy="{y}" r="{radius:.1f}"/>'
    yield "</g>"


def _draw_grid_line(path: str) -> str:
    return f'<path d="{path}" stroke="#e6e6e6"/>'


def _draw_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    printable = "".join(filter(str.isprintable, text))  # XML forbids control characters
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable)}</text>'
