"""Line plots as inline SVG. Colour is never the only cue: each line also has its own dashes and marker."""

import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#777777"
DASHES = "-", "--", "-.", ":"
MARKERS = "osD^vP*X"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "qpnet",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def line_plot(
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    x_label: str,
    y_label: str,
    *,
    percent: bool = False,
    curves: bool = False,
    mark: float | None = None,
) -> Markup:
    """`curves` draws no markers, on a continuous x axis. `mark` is an x to draw a vertical line at."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The reader's browser sets the text, with its own fonts.
        height = 3.1 + 0.22 * -(-len(series) // 2)  # The legend stands above the axes, in two columns.
        figure = Figure((4.4, height))
        axes = figure.add_axes((0.2, 0.5 / height, 0.78, 2.45 / height))
        styles = zip(*map(itertools.cycle, (COLOURS, DASHES, [None] if curves else MARKERS)), strict=False)
        lines = [
            axes.plot(*points, color=colour, linestyle=dashes, marker=marker, markersize=4)[0]
            for points, (colour, dashes, marker) in zip(series.values(), styles, strict=False)
        ]
        if mark is not None:
            axes.axvline(mark, color="#bbbbbb", linewidth=6, alpha=0.5, zorder=0)
        if not curves:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(color="#eeeeee")
        axes.legend(
            lines, list(series), frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0
        )
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    drawing = text.getvalue()
    return Markup(drawing[drawing.index("<svg") :])
