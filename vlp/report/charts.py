"""Curves and bars as SVG, small whatever the length of the log."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from vlp.report.page import data_url
from vlp.report.runs import Run

COLOURS = ("#2563eb", "#e8590c", "#0f9d6b", "#a23bc4", "#c99700", "#0e8fa8", "#d6336c", "#5c677d")
_POINTS = 400
_MAIN = {
    "loss": "Loss",
    "lr": "Learning rate",
    "samples_per_s": "Samples a second",
    "data_wait": "Share of the time spent waiting for data",
}
_COUNTERS = ("samples", "damaged", "captions_cut")
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "svg.fonttype": "none",
    "svg.hashsalt": "vlp",
    "text.parse_math": False,  # a class name may hold a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3b2",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebf0",
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#4b5563"),
}


class Chart(NamedTuple):
    title: str
    url: str


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    # The browser draws the text, so a glyph that matplotlib's font lacks is no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure((width, height), layout="constrained")


def _url(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return data_url(buffer.getvalue(), "svg+xml")


def binned(points: np.ndarray) -> tuple[np.ndarray, ...]:
    """Steps, means, lows and highs. The band between those two keeps every spike."""
    starts = np.unique(np.linspace(0, points.shape[1], _POINTS, endpoint=False).astype(int))
    steps, means = np.add.reduceat(points, starts, 1) / np.diff([*starts, points.shape[1]])
    return (
        steps,
        means,
        np.minimum.reduceat(points[1], starts),
        np.maximum.reduceat(points[1], starts),
    )


def curve(runs: Sequence[Run], name: str, title: str) -> Chart:
    with _figure(3.7, 2.3) as figure:
        axes = figure.add_subplot(xlabel="step")
        for number, run in enumerate(runs):
            if name in run.series:
                steps, means, lows, highs = binned(run.series[name])
                dashes, dots = ("-", "--", ":")[number // len(COLOURS) % 3], "o" * (len(steps) < 20)
                axes.plot(steps, means, dashes + dots, color=colour(number), lw=1.4, ms=3.5)
                if run.series[name].shape[1] > _POINTS:
                    axes.fill_between(steps, lows, highs, color=colour(number), alpha=0.18, lw=0)
        axes.grid()
        axes.set_xlim(left=0)
        axes.xaxis.set(
            major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep="")
        )
        is_share = name == "data_wait" or name.startswith("eval/")
        if is_share or name in ("lr", "samples_per_s"):
            axes.set_ylim(0, 1.06 * axes.dataLim.ymax or 1)
        if is_share:
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        return Chart(title, _url(figure))


def curves(runs: Sequence[Run]) -> tuple[list[Chart], list[Chart]]:
    """The main ones, and all others that were logged."""
    logged = dict.fromkeys(name for run in runs for name in run.series)
    main = {name: title for name, title in _MAIN.items() if name in logged}
    # A score that was taken once is no curve.
    repeated = {name for run in runs for name, points in run.series.items() if points.shape[1] > 1}
    main |= {n: f"Evaluation: {n[5:]}" for n in logged if n.startswith("eval/") and n in repeated}
    others = [name for name in logged if name not in main and name not in _COUNTERS]
    return [curve(runs, *pair) for pair in main.items()], [curve(runs, n, n) for n in others]


def bars(names: list[str], scores: dict[int, list[float]]) -> str:
    """A row for each name, with a bar for each run, by its number."""
    with _figure(5.2, 0.45 + len(names) * (0.1 + 0.1 * len(scores))) as figure:
        axes, height = figure.add_subplot(xlim=(0, 1)), 0.76 / len(scores)
        for place, (number, values) in enumerate(scores.items()):
            rows = np.arange(len(names)) + (place - (len(scores) - 1) / 2) * height
            axes.barh(rows, values, height, color=colour(number))
        labels = ["".join(c if c.isprintable() else " " for c in name) for name in names]
        axes.set_yticks(range(len(names)), [n if len(n) < 29 else f"{n[:27]}…" for n in labels])
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x")
        return _url(figure)
