"""`vlp report`: the runs' curves, scores and pictures as one page."""

from pathlib import Path
from typing import Any

from vlp.errors import VlpError
from vlp.report import charts, page, pictures, scores
from vlp.report.runs import Run, differences, read_runs
from vlp.utils import console


def write_report(
    paths: list[Path], out: Path, words: list[str], data: str | None, with_pictures: bool
) -> dict[str, Any]:
    page.check_out(out)
    runs = read_runs(paths)
    main, others = charts.curves(runs)
    page.write(
        out,
        "report.html",
        colours=[charts.colour(number) for number in range(len(runs))],
        differences=differences(runs),
        curves=main,
        more_curves=others,
        scores=scores.sections(runs, with_pictures),
        pictures=[_pictures(run, words, data) if with_pictures else None for run in runs],
        runs=runs,
    )
    notes = [f"{run.name}: {note}" for run in runs for note in run.notes]
    for note in notes:
        console.warn(note)
    return {
        "out": str(out),
        "bytes": out.stat().st_size,
        "runs": [r.name for r in runs],
        "notes": notes,
    }


def _pictures(run: Run, words: list[str], data: str | None) -> dict[str, Any] | None:
    """The curves are worth having even where the model or the shards are out of reach."""
    try:
        return pictures.of_run(run, words, data)
    except (VlpError, OSError) as error:
        run.notes.append(f"No pictures: {error}")
        return None
