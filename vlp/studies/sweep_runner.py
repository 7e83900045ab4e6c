"""The function `sweep`, which trains a study's rows and tabulates their scores."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vlp.config.recipe_files import Overrides
from vlp.errors import InputError, VlpError
from vlp.evaluate.runner import Evaluation
from vlp.evaluate.settings import EvalSettings
from vlp.inference import load
from vlp.models.io import checkpoint
from vlp.studies import paths
from vlp.studies.results import SweepResult
from vlp.studies.run_folders import RunPlace, RunPlaces
from vlp.studies.study_file import (
    Study,
    StudyLike,
    Variant,
    build_study,
    checked_columns,
    train_words,
)
from vlp.studies.tables import Figures, mean_and_deviation, write_sweep_tables
from vlp.train.monitor import metrics
from vlp.train.monitor.metrics import read_history
from vlp.train.recipe import Recipe
from vlp.train.resolve import resolve
from vlp.utils import console, files, host
from vlp.utils.arguments import check_count
from vlp.utils.parallel import cores

_RECORD_KIND = "vlp-ablation-run"
_RECORD_VERSION = 1
_scoring = threading.Lock()  # Threads that score at once would share their progress bars.


@host.library_call()
def sweep(
    study: StudyLike | None = None,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str],
    recipes: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    vary: Variant | Sequence[Variant] = (),
    seeds: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
    jobs: int = 1,
) -> SweepResult:
    """Train variants of recipes over several seeds, and tabulate their means and deviations.

    `study` is a built-in name such as "dcl", a YAML file, or a dict with the same keys. `recipes`
    adds a row for each recipe and each item of `vary`, as in `vary=[{"optimizer.lr": 1e-3}]`.
    `overrides` changes every run, and `seeds` and `columns` replace the study's. The runs and the
    tables go into the folder `out`.

    Each run is a process of its own, and `jobs` of them share the cores at a time. A run is scored
    by its recipe's `eval` section. Finished runs are not repeated, and an interrupted one resumes.
    A run that fails does not stop the others, so look at the result's `failures`.
    """
    checked = build_study(study, overrides, recipes, vary, seeds, columns)
    folder = paths.output_folder(out)
    check_count("jobs", jobs)
    columns = checked_columns(checked)
    finder = RunPlaces(folder)
    places = {
        (name, seed): finder.of(name, _recipe(train_words(checked, name, seed)))
        for seed in checked.seeds
        for name in checked.rows
    }
    runs, errors = _measure_all(checked, columns, places, jobs)
    means: dict[str, dict[str, float]] = {name: {} for name in runs}
    deviations: dict[str, dict[str, float | None]] = {name: {} for name in runs}
    records = []
    for name, by_seed in runs.items():
        for column in columns:
            means[name][column], deviations[name][column] = mean_and_deviation(by_seed, column)
        for seed, figures in by_seed.items():
            run_dir = places[name, seed].folder
            records.append({"row": name, "seed": seed, "run_dir": str(run_dir), **figures})
    return SweepResult(
        out=str(folder),
        table=write_sweep_tables(folder, runs, columns) if runs else "",
        means=means,
        deviations=deviations,
        runs=records,
        failures={run: str(error) for run, error in errors.items()},
        exit_code=min((error.exit_code for error in errors.values()), default=0),
    )


def _measure_all(
    study: Study, columns: list[str], places: dict[tuple[str, int], RunPlace], jobs: int
) -> tuple[dict[str, dict[int, Figures]], dict[str, VlpError]]:
    """Return the figures by row and seed, and the error of each run that failed."""
    threads = max(1, cores() // jobs)
    runs: dict[str, dict[int, Figures]] = {}
    errors: dict[str, VlpError] = {}
    pool = ThreadPoolExecutor(jobs)
    try:
        pending = {
            (name, seed): pool.submit(
                _measure, name, train_words(study, name, seed), columns, place, threads
            )
            for (name, seed), place in places.items()
        }
        for (name, seed), future in pending.items():
            try:
                figures = future.result()
            except VlpError as error:
                errors[f"{name}, seed {seed}"] = error
                console.warn(f"Not in the table: {name}, seed {seed}: {error}")
            else:
                runs.setdefault(name, {})[seed] = figures
    finally:
        pool.shutdown(cancel_futures=True)
    return runs, errors


def _recipe(words: list[str]) -> Recipe:
    return resolve(words[0], words[1:])


def measure(name: str, words: list[str], columns: list[str], out: Path, threads: int) -> Figures:
    """Train one run unless it has finished, and return its scores and costs."""
    return _measure(name, words, columns, RunPlaces(out).of(name, _recipe(words)), threads)


def _measure(
    name: str, words: list[str], columns: list[str], place: RunPlace, threads: int
) -> Figures:
    recipe, folder = _recipe(words), place.folder
    assert recipe.eval is not None
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "figures.json"
    log = folder / "output.txt"
    figures = files.read_json(record, _RECORD_KIND, _RECORD_VERSION) if record.exists() else {}
    scored_on = figures.pop("scored_on", None)
    if not figures:
        console.note(f"Training {name}, seed {recipe.train.seed}")
        train_in_subprocess([*words, f"run_dir={folder}"], log, threads)
        figures = logged_figures(folder, recipe.eval, _modules_named_by(recipe))
    elif scored_on != place.scored_on:
        console.note(f"Scoring {name}, seed {recipe.train.seed}, on the data as it is now")
        stale = ("start/",) if scored_on else ()  # The weights of step 0 are gone.
        figures = {key: value for key, value in figures.items() if not key.startswith(stale)}
        figures |= _scored_again(folder, recipe.eval, _modules_named_by(recipe))
    if "gflop_per_sample" in set(columns) - figures.keys():
        estimate = train_in_subprocess([*words, "--dry-run"], log, threads)
        figures["gflop_per_sample"] = estimate["flops_per_sample"] / 1e9
    files.write_json(
        record, _RECORD_KIND, _RECORD_VERSION, figures | {"scored_on": place.scored_on}
    )
    if absent := set(columns) - figures.keys():
        raise VlpError(f"{folder} logged no {min(absent)}. Remove that folder to train it anew.")
    return figures


def _modules_named_by(recipe: Recipe) -> list[str]:
    """Return the modules of a custom tower or objective, which the user chose by naming them."""
    names = (recipe.model.image.name or "", recipe.objective.name)
    return [name.partition(":")[0] for name in names if ":" in name]


def train_in_subprocess(words: list[str], log: Path, threads: int) -> dict[str, Any]:
    """Run `vlp train` with its messages appended to `log`, and return its JSON result."""
    environment = {"OMP_NUM_THREADS": str(threads)} | os.environ
    command = [sys.executable, "-m", "vlp", "train", *words, "--json"]
    with log.open("a") as messages:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=messages, env=environment)
    if done.returncode:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        kind = InputError if done.returncode == InputError.exit_code else VlpError
        raise kind(f"{last_line} (from {log})")
    return json.loads(done.stdout)


def logged_figures(
    folder: Path, settings: EvalSettings, allow_import: Iterable[str] = ()
) -> Figures:
    """Read a finished run's scores, training minutes and number of samples from its log."""
    newest = checkpoint.newest_whole(folder / "checkpoints", needed=())
    if newest and not metrics.starts_as(folder, newest.run.get("log")):
        raise InputError(f"{folder / metrics.FILE} is damaged. Remove its folder to train it anew.")
    lines = read_history(folder)
    figures = _scores_in(lines[-1])
    if "eval_error" in lines[-1]:  # The cause may be fixed by now, and the model is still there.
        figures = _scored_again(folder, settings, allow_import)
    if lines[0]["step"] == 0:
        figures |= {f"start/{name}": score for name, score in _scores_in(lines.pop(0)).items()}
    # The log's rates survive a kill, and they leave out starting, saving and evaluating.
    seen = [0, *(line["samples"] for line in lines)]
    seconds = sum((seen[i + 1] - seen[i]) / line["samples_per_s"] for i, line in enumerate(lines))
    return figures | {"minutes": seconds / 60, "samples": seen[-1]}


def _scored_again(folder: Path, settings: EvalSettings, allow_import: Iterable[str]) -> Figures:
    with _scoring:
        model = load(folder, image_size=settings.image_size, allow_import=allow_import)
        return Evaluation(settings).run(model).metrics


def _scores_in(line: dict[str, Any]) -> Figures:
    return {key.removeprefix("eval/"): line[key] for key in line if key.startswith("eval/")}
