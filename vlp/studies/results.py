"""What `sweep`, `suite`, `compare` and `blend` return."""

from pathlib import Path
from typing import Any, Literal

from vlp.utils.typed_result import TypedResult


class TableResult(TypedResult):
    """A table of scores, with an account of the work that failed and is missing from it."""

    out: Path
    """The folder that holds `table.md`, `table.csv` and `table.json`."""
    table: str
    """The table as Markdown."""
    failures: dict[str, str]
    """The error of each run, model or cell that failed. Each was also logged as a warning."""
    exit_code: int
    """The command's exit code: 0 if nothing failed, 2 if only bad input did, and otherwise 1."""


class SweepResult(TableResult):
    """The scores of a sweep's runs, with their means and standard deviations over the seeds."""

    means: dict[str, dict[str, float]]
    """The mean over the seeds, by row and then by column."""
    deviations: dict[str, dict[str, float | None]]
    """The sample standard deviation, by row and then by column. It is None with one seed."""
    runs: list[dict[str, Any]]
    """Each run's `row`, `seed`, `run_dir` and figures. `pandas.DataFrame` takes it as it is."""


class SuiteResult(TableResult):
    """The scores of a suite's models on its tasks."""

    scores: dict[str, dict[str, dict[str, float]]]
    """The scores as fractions of 1, by model, then by column, then by metric."""
    rows: list[dict[str, Any]]
    """Each cell's `model`, `column`, `metrics`, `intervals` and result `file` below `out`.

    A cell whose model cannot do the task has only the first two, and the reason as `skipped`.
    """


class Comparison(TypedResult):
    """Two models give the fields up to `verdict`, and a task with classes gives the rest."""

    first: str
    second: str
    task: str
    data: str
    samples: int
    rejected: int
    differences: dict[str, dict[str, Any]]
    """By metric, the `first` and `second` score, their `gap`, and its paired 95% `interval`."""
    metric: str
    """The metric that the verdict goes by."""
    better: Literal["first", "second"] | None
    """It is None where that metric's interval holds 0."""
    verdict: str
    wins: int
    """How many classes the first model scores higher on."""
    losses: int
    ties: int
    unshared: int
    """How many classes are left out, because only one of the results has them."""
    largest_gaps: list[dict[str, Any]]
    """The ten classes that differ most, each with `class`, `first`, `second` and `gap`."""


class BlendResult(TypedResult):
    """The scores of some mixes of two models, and the one that was chosen."""

    mix: float
    """The tuned model's share in the chosen mix."""
    mixes: list[dict[str, Any]]
    """Each scored `mix` with its `metrics`, and those that have `fallen` too far."""
    best_by: str | None
    out: Path | None
