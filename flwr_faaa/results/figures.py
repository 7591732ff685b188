"""Figures for publication, drawn with matplotlib and saved as PDF and SVG."""

import io
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from flwr_faaa.files import write_atomically
from flwr_faaa.results.charts import COLORS

_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
    "svg.hashsalt": "flwr-faaa",
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    # Users' names may contain dollar signs and backslashes.
    "text.parse_math": False,
    "text.usetex": False,
}


def use_figure_style() -> Any:
    """A context manager within which figures must be created and saved."""
    return mpl.rc_context(_STYLE)


def create_panels(
    count: int, height: float = 3.3, width: float = 10, *, sharey: bool = False
) -> list[Axes]:
    """A row of `count` axes in a new figure, whose size is in inches."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return list(figure.subplots(1, count, squeeze=False, sharey=sharey)[0])


def label_axes(axes: Axes, x_label: str, y_label: str) -> None:
    """Set both labels. An x axis labelled `round` gets integer ticks."""
    axes.set(xlabel=x_label, ylabel=y_label)
    if x_label == "round":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def save_figure(axes: Axes, stem: Path) -> str:
    """Write the figure of `axes` to `stem`.pdf and `stem`.svg, and return the SVG document."""
    figure: Any = axes.figure
    # Without timestamps, equal figures are equal files.
    for suffix, metadata in (("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        stream = io.BytesIO()
        figure.savefig(stream, format=suffix, metadata=metadata)
        figure.set_layout_engine("none")  # the first save computed the layout
        write_atomically(Path(f"{stem}.{suffix}"), stream.getvalue())
    return stream.getvalue().decode()
