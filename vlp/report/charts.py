"""Draw curves and bars as SVG, whose size does not grow with the length of the log."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from vlp.evaluate.settings import EvalSettings
from vlp.report.names import data_names, main_metric, metric_title, task_title
from vlp.report.runs import Run
from vlp.tools.page import data_url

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
    "text.parse_math": False,  # A class name may hold a dollar sign.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3b2",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebf0",
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#4b5563"),
}


class Chart(NamedTuple):
    """A drawn chart, as a URL that holds its SVG."""

    title: str
    url: str


class Bar(NamedTuple):
    """One run's score on one data set."""

    run: int
    score: float
    interval: Sequence[float] | None


class _Line(NamedTuple):
    run: int
    points: np.ndarray
    label: str = ""


def colour(number: int) -> str:
    """Return the colour of the run with this number, which is the same in every chart."""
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
    """Thin a series to its bins' steps, means, lows and highs. The last two keep every spike."""
    starts = np.unique(np.linspace(0, points.shape[1], _POINTS, endpoint=False).astype(int))
    steps, means = np.add.reduceat(points, starts, 1) / np.diff([*starts, points.shape[1]])
    return (
        steps,
        means,
        np.minimum.reduceat(points[1], starts),
        np.maximum.reduceat(points[1], starts),
    )


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _plot(axes: Axes, lines: list[_Line]) -> None:
    for line in lines:
        steps, means, lows, highs = binned(line.points)
        dashes = ("-", "--", ":")[line.run // len(COLOURS) % 3]
        dots = "o" if len(steps) < 20 else ""
        axes.plot(steps, means, dashes + dots, color=colour(line.run), lw=1.4, ms=3.5)
        if line.points.shape[1] > _POINTS:
            axes.fill_between(steps, lows, highs, color=colour(line.run), alpha=0.18, lw=0)
    axes.grid()
    axes.set_xlim(left=0)
    axes.set_xlabel("step")
    axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))


def _start_at_zero(axes: Axes, as_percent: bool) -> None:
    axes.set_ylim(0, 1.06 * axes.dataLim.ymax or 1)
    if as_percent:
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")


def curve(runs: Sequence[Run], name: str, title: str) -> Chart:
    """Draw one logged value against the step, with a line for each run that logged it."""
    lines = [_Line(n, run.series[name]) for n, run in enumerate(runs) if name in run.series]
    with _figure(3.7, 2.3) as figure:
        _plot(axes := figure.add_subplot(), lines)
        is_share = name == "data_wait" or name.startswith("eval/")
        if is_share or name in ("lr", "samples_per_s"):
            _start_at_zero(axes, is_share)
        return Chart(title, _url(figure))


def _evaluation_curves(runs: Sequence[Run]) -> list[Chart]:
    """Draw one chart for each task that was scored during training, and name each line's data."""
    sets = [
        (number, f"eval/{name}/" if name else "eval/", each)
        for number, run in enumerate(runs)
        if (section := run.recipe.get("eval"))
        for name, each in ({"": section} | section.get("sets", {})).items()
    ]
    data = data_names(str(each.get("data", "")) for *_, each in sets)
    by_task: dict[str, list[_Line]] = defaultdict(list)
    for number, prefix, each in sets:
        series = runs[number].series
        task = each.get("task", EvalSettings.model_fields["task"].default)
        logged = [name.removeprefix(prefix) for name in series if name.startswith(prefix)]
        best_by = each.get("keep_best")
        if metric := best_by if best_by in logged else main_metric(task, logged):
            label = f"{metric_title(metric)} on {data[str(each.get('data', ''))]}"
            by_task[task].append(_Line(number, series[prefix + metric], label))
    drawn = []
    for task, lines in by_task.items():
        if all(line.points.shape[1] == 1 for line in lines):
            continue  # A score that was taken once makes no curve.
        labels = [_printable(line.label) for line in lines]
        title = task_title(task)
        with _figure(3.7, 2.3) as figure:
            _plot(axes := figure.add_subplot(), lines)
            _start_at_zero(axes, as_percent=True)
            if len(set(labels)) == 1:
                title += f": {labels[0]}"
            else:
                axes.legend(axes.lines, labels, frameon=False, fontsize=8)
            drawn.append(Chart(title, _url(figure)))
    return drawn


def curves(runs: Sequence[Run]) -> tuple[list[Chart], list[Chart]]:
    """Return the main curves, which begin with the scores, and those of all other logged values."""
    logged = dict.fromkeys(name for run in runs for name in run.series)
    main = [curve(runs, name, title) for name, title in _MAIN.items() if name in logged]
    others = [
        curve(runs, name, name)
        for name in logged
        if name not in (*_MAIN, *_COUNTERS) and not name.startswith("eval/")
    ]
    return _evaluation_curves(runs) + main, others


def score_bars(groups: dict[str, list[Bar]]) -> str:
    """Draw a group of bars for each named data set, with each score and its interval."""
    labels = [textwrap.fill(_printable(name), 24) for name in groups]
    heights = [
        max(len(group), 0.7 * len(label.splitlines())) + 0.7
        for group, label in zip(groups.values(), labels, strict=True)
    ]
    centres = np.cumsum(heights) - np.divide(heights, 2)
    with _figure(5.2, 0.4 + 0.24 * sum(heights)) as figure:
        axes = figure.add_subplot()
        reach = 0.0
        for centre, group in zip(centres, groups.values(), strict=True):
            for place, bar in enumerate(group):
                row = centre + place - (len(group) - 1) / 2
                axes.barh(row, bar.score, 0.86, color=colour(bar.run))
                if bar.interval:
                    axes.plot(bar.interval, [row, row], "|-", color="#1c2330", lw=1, ms=5)
                end = max([bar.score, *(bar.interval or ())])
                axes.annotate(
                    f"{bar.score:.1%}", (end, row), (5, 0), textcoords="offset points", va="center"
                )
                reach = max(reach, end)
        axes.set_yticks(centres, labels)
        axes.tick_params(axis="y", length=0)
        axes.set_ylim(sum(heights), 0)
        # The axis leaves room for the last label, and has no tick above 100% unless a score is.
        axes.set_xlim(0, 1.2 * reach or 1)
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(*axes.get_xlim())
        axes.set_xticks([t for t in ticks if t <= min(axes.get_xlim()[1], max(1, reach))])
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        axes.grid(axis="x")
        return _url(figure)


def bars(names: list[str], scores: dict[int, list[float]]) -> str:
    """Draw a row for each name, with a bar for each run. `scores` is keyed by the run's number."""
    with _figure(5.2, 0.45 + len(names) * (0.1 + 0.1 * len(scores))) as figure:
        axes = figure.add_subplot(xlim=(0, 1))
        height = 0.76 / len(scores)
        for place, (number, values) in enumerate(scores.items()):
            rows = np.arange(len(names)) + (place - (len(scores) - 1) / 2) * height
            axes.barh(rows, values, height, color=colour(number))
        labels = map(_printable, names)
        axes.set_yticks(range(len(names)), [n if len(n) < 29 else f"{n[:27]}…" for n in labels])
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x")
        return _url(figure)


def reliability(bins: dict[int, list[dict[str, float]]]) -> str | None:
    """Draw each run's share of right tags against their probability, if any run has tags."""
    if not bins:
        return None
    with _figure(3.2, 3.0) as figure:
        axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1.02))
        axes.plot([0, 1], [0, 1], "--", color="#9aa3b2", lw=1)
        for number, groups in bins.items():
            points = [(group["probability"], group["precision"]) for group in groups]
            axes.plot(*zip(*points, strict=True), "o-", color=colour(number), lw=1.4, ms=3.5)
        axes.set(xlabel="probability", ylabel="share of the tags that are right")
        axes.grid()
        return _url(figure)
