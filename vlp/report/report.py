"""`write_report`: put the scores, curves and pictures of some runs on one page."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlp.errors import InputError, VlpError
from vlp.report import charts, pictures, scores
from vlp.report.names import metric_title
from vlp.report.runs import Run, differences, read_runs
from vlp.tools import page
from vlp.utils import console, host
from vlp.utils.arguments import as_strings
from vlp.utils.typed_result import TypedResult

_Path = str | os.PathLike[str]


class ReportResult(TypedResult):
    """The page that `write_report` wrote."""

    out: Path
    bytes: int
    runs: list[str]
    """The runs' names on the page."""
    notes: list[str]
    """What the page could not show, and why."""


@host.library_call()
def write_report(
    paths: _Path | Iterable[_Path],
    out: _Path,
    words: str | Iterable[str] = (),
    data: _Path | None = None,
    with_pictures: bool = True,
    *,
    allow_import: str | Iterable[str] = (),
) -> ReportResult:
    """Write one HTML page with the scores, curves and pictures of some runs.

    Args:
        paths: One run folder or several. A run may still be training, and is not changed.
        out: The HTML file to write.
        words: The words of the heat maps. By default they come from the captions.
        data: The training shards, if they have moved since the runs were trained.
        with_pictures: False leaves out the pictures, and so loads no model.
        allow_import: The modules that may be imported for a run's own tower, head or objective.
    """
    folders = [Path(path) for path in as_strings("paths", paths)]
    if not folders:
        raise InputError("A report needs a run. Name the run_dir of one or more.")
    heat_words = as_strings("words", words or ())
    modules = as_strings("allow_import", allow_import)
    out_file = Path(out).expanduser()
    page.check_out(out_file)
    runs = read_runs(folders)
    shards = os.fspath(data) if data else None
    main_curves, more_curves = charts.curves(runs)
    page.write(
        out_file,
        "report.html",
        "vlp.report",
        runs=runs,
        colours=[charts.colour(number) for number in range(len(runs))],
        tasks=scores.by_task(scores.sections(runs, with_pictures)),
        metric_title=metric_title,
        curves=main_curves,
        more_curves=more_curves,
        differences=differences(runs),
        pictures=[_pictures(run, heat_words, shards, modules) for run in runs if with_pictures],
    )
    notes = [f"{run.name}: {note}" for run in runs for note in run.notes]
    for note in notes:
        console.warn(note)
    names = [run.name for run in runs]
    return ReportResult(out=str(out_file), bytes=out_file.stat().st_size, runs=names, notes=notes)


def _pictures(
    run: Run, words: list[str], data: str | None, allow_import: list[str]
) -> dict[str, Any] | None:
    """Draw a run's pictures, or note why not. The rest of the page needs no model or shards."""
    try:
        return pictures.of_run(run, words, data, allow_import)
    except (VlpError, OSError) as error:
        run.notes.append(f"No pictures: {error}")
        return None
