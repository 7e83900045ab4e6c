"""Write the table of a sweep or a suite as Markdown, CSV and JSON."""

import statistics
from pathlib import Path
from typing import Any

from vlp.studies.study_file import COSTS
from vlp.utils import files, tables

VERSION = 1

Figures = dict[str, float]
"""One run's scores and costs, by name."""


def mean_and_deviation(by_seed: dict[int, Figures], column: str) -> tuple[float, float | None]:
    """Return a column's mean over the seeds, and its standard deviation if there are several."""
    values = [figures[column] for figures in by_seed.values()]
    return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None


def write_sweep_tables(out: Path, runs: dict[str, dict[int, Figures]], columns: list[str]) -> str:
    """Write a sweep's table from its figures by row and seed, and return the Markdown."""
    shown = [["", "seeds", "samples", *columns]]
    exact: list[list[Any]] = [["row", "seeds", "samples"]]
    exact[0] += [f"{column} {part}" for column in columns for part in ("mean", "deviation")]
    for name, by_seed in runs.items():
        samples = next(iter(by_seed.values()))["samples"]
        shown.append([name, str(len(by_seed)), f"{samples:,}"])
        exact.append([name, len(by_seed), samples])
        for column in columns:
            mean, deviation = mean_and_deviation(by_seed, column)
            exact[-1] += [mean, deviation]
            score = f"{mean:.1%}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")
            shown[-1].append(f"{mean:.3g}" if column in COSTS else score)
    return _write(out, "vlp-ablation", {"runs": runs}, exact, shown)


def write_suite_tables(out: Path, rows: list[dict[str, Any]], columns: dict[str, list[str]]) -> str:
    """Write a suite's table, and return the Markdown. `columns` lists the metrics to show."""
    exact: list[list[Any]] = [
        ["model", "column", "metric", "score", "low", "high", "samples", "rejected"]
    ]
    cells: dict[tuple[str, str, str], str] = {}
    for row in rows:
        if "skipped" in row:
            cells |= {(row["model"], row["column"], name): "n/a" for name in columns[row["column"]]}
        for metric, score in row.get("metrics", {}).items():
            bounds = row["intervals"].get(metric)
            cell = (row["model"], row["column"], metric)
            exact.append([*cell, score, *(bounds or ("", "")), row["samples"], row["rejected"]])
            half_width = f" ± {50 * (bounds[1] - bounds[0]):.1f}" if bounds else ""
            cells[cell] = f"{100 * score:.1f}{half_width}"
    titles = {
        (column, metric): f"{column} {metric}" if len(metrics) > 1 else column
        for column, metrics in columns.items()
        for metric in metrics
    }
    shown = [["", *titles.values()]]
    for model in dict.fromkeys(row["model"] for row in rows):
        shown.append([model, *(cells.get((model, *key), "") for key in titles)])
    return _write(out, "vlp-suite", {"rows": rows}, exact, shown)


def _write(
    out: Path, kind: str, content: dict[str, Any], exact: list[list[Any]], shown: list[list[str]]
) -> str:
    markdown = tables.markdown(shown)
    files.write_json(out / "table.json", kind, VERSION, content)
    files.write_text(out / "table.csv", tables.csv_text(exact))
    files.write_text(out / "table.md", markdown)
    return markdown
