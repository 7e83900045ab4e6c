"""Train variants of recipes over seeds, and write the table of their means and spreads.

    python eval/ablate.py --study eval/studies/superclass.yaml --out DIR key=value ...
    python eval/ablate.py --recipes cpu/clip cpu/siglip --seeds 0 1 --out DIR \\
        --vary optimizer.lr=1e-3 --vary optimizer.lr=3e-3 data.train=SHARDS eval.data=DATA

Each run is scored by its recipe's `eval` section. Finished runs are not repeated, and one that was
cut short resumes.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from vlp.cli.parsing import positive
from vlp.cli.scripts import run_script, script_parser
from vlp.config import recipe_files
from vlp.config.settings import Settings
from vlp.errors import InputError, VlpError, did_you_mean, first_line
from vlp.evaluate.runner import Evaluation
from vlp.evaluate.settings import METRICS, EvalSettings
from vlp.inference import load
from vlp.train.resolve import resolve
from vlp.utils import console, files, tables
from vlp.utils.parallel import cores

VERSION = 1
COSTS = ("minutes", "gflop_per_sample")


class Study(Settings):
    rows: dict[str, list[str]] = Field(default_factory=dict)  # a recipe, then its overrides
    overrides: list[str] = Field(default_factory=list)  # of every row; a row's own come later
    seeds: list[int] = Field(default=[0, 1], min_length=1)
    columns: list[str] | None = None  # metrics; `start/METRIC`, before step 1; or one of COSTS


def read_study(options: argparse.Namespace) -> Study:
    if options.study and not options.study.is_file():
        raise InputError(f"The study {options.study} does not exist. Check the path.")
    if options.vary and not options.recipes:
        raise InputError("--vary changes the recipes of --recipes. Name some.")
    try:
        study = Study.model_validate(recipe_files.read(str(options.study)) if options.study else {})
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InputError(f"{options.study}: {where}: {problem['msg']}.") from None
    for recipe in options.recipes:
        for variant in options.vary or [""]:
            try:
                study.rows[f"{recipe} {variant}".strip()] = [recipe, *shlex.split(variant)]
            except ValueError as error:
                raise InputError(f"Cannot read --vary {variant}: {first_line(error)}.") from None
    if not (study.rows and all(study.rows.values())):
        raise InputError("Each row needs a recipe. Give --study or --recipes.")
    study.overrides += options.overrides
    study.seeds = list(dict.fromkeys(options.seeds or study.seeds))
    study.columns = options.columns or study.columns
    return study


def checked_columns(study: Study) -> list[str]:
    """Every row is resolved now, so that a slip in the last does not wait for the first."""
    columns = study.columns
    for name in study.rows:
        recipe_name, *overrides = words_of(study, name, study.seeds[0])
        if not (settings := resolve(recipe_name, overrides).eval):
            raise InputError(f"The row '{name}' would get no score. Add eval.data=DATA.")
        metrics = METRICS[settings.task]
        columns = columns or [*metrics, "minutes"]
        known = [*metrics, *COSTS, *(f"start/{each}" for each in metrics if settings.at_start)]
        for column in set(columns) - set(known):
            raise InputError(
                f"The row '{name}' has no column '{column}'. {did_you_mean(column, known)}"
            )
    return columns or []


def words_of(study: Study, name: str, seed: int) -> list[str]:
    recipe, *own = study.rows[name]
    return [recipe, *study.overrides, *own, f"train.seed={seed}"]


def vlp_train(words: list[str], log: Path, threads: int) -> dict[str, Any]:
    environment = {"OMP_NUM_THREADS": str(threads)} | os.environ
    with log.open("a") as errors:
        command = [sys.executable, "-m", "vlp", "train", *words, "--json"]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
    if done.returncode:
        said = log.read_text(errors="replace").strip().rpartition("\n")[2]
        kind = InputError if done.returncode == InputError.exit_code else VlpError
        raise kind(f"{said} (from {log})")
    return json.loads(done.stdout)


def measure(name: str, words: list[str], columns: list[str], out: Path, threads: int) -> dict:
    """One run's figures. Its folder is named by its whole recipe, so a changed one runs anew."""
    recipe = resolve(words[0], words[1:])
    stem = f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:60]}-{recipe.train.seed}"
    folder = out / "runs" / f"{stem}-{files.digest(recipe.as_dict())[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    record, log = folder / "figures.json", folder / "output.txt"
    figures = files.read_json(record, "vlp-ablation-run", VERSION) if record.exists() else {}
    if not figures:
        console.note(f"Training {name}, seed {recipe.train.seed}")
        vlp_train([*words, f"run_dir={folder}"], log, threads)
        assert recipe.eval is not None
        figures = logged_figures(folder, recipe.eval)
    if "gflop_per_sample" in set(columns) - figures.keys():
        counted = vlp_train([*words, "--dry-run"], log, threads)
        figures["gflop_per_sample"] = counted["flops_per_sample"] / 1e9
    files.write_json(record, "vlp-ablation-run", VERSION, figures)
    if absent := set(columns) - figures.keys():
        raise VlpError(f"{folder} logged no {min(absent)}. Remove that folder to train it anew.")
    return figures


def logged_figures(folder: Path, settings: EvalSettings) -> dict[str, float]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    figures = {key[5:]: value for key, value in lines[-1].items() if key.startswith("eval/")}
    if "eval_error" in lines[-1]:  # its cause may be mended by now, and the training is not lost
        figures = Evaluation(settings).run(load(folder, image_size=settings.image_size))["metrics"]
    if lines[0]["step"] == 0:
        figures |= {f"start/{key[5:]}": v for key, v in lines.pop(0).items() if key[:5] == "eval/"}
    # From the log, which outlives a kill, and leaves out starting, saving and evaluating.
    seen = [0, *(line["samples"] for line in lines)]
    seconds = sum((seen[i + 1] - seen[i]) / line["samples_per_s"] for i, line in enumerate(lines))
    return figures | {"minutes": seconds / 60, "samples": seen[-1]}


def write_tables(out: Path, runs: dict[str, dict[int, dict]], columns: list[str]) -> str:
    shown = [["", "seeds", "samples", *columns]]
    exact: list[list[Any]] = [["row", "seeds", "samples"]]
    exact[0] += [f"{column} {part}" for column in columns for part in ("mean", "deviation")]
    for name, by_seed in runs.items():
        samples = next(iter(by_seed.values()))["samples"]
        shown.append([name, str(len(by_seed)), f"{samples:,}"])
        exact.append([name, len(by_seed), samples])
        for column in columns:
            values = [figures[column] for figures in by_seed.values()]
            mean, spread = statistics.mean(values), statistics.stdev(values) if values[1:] else None
            exact[-1] += [mean, spread]
            score = f"{mean:.1%}" + ("" if spread is None else f" ± {100 * spread:.1f}")
            shown[-1].append(f"{mean:.3g}" if column in COSTS else score)
    files.write_json(out / "table.json", "vlp-ablation", VERSION, {"runs": runs})
    files.write_text(out / "table.csv", tables.csv_text(exact))
    files.write_text(out / "table.md", text := tables.markdown(shown))
    return text


def ablate(options: argparse.Namespace) -> None:
    study = read_study(options)
    if options.out.is_file():
        raise InputError(f"--out {options.out} is a file. Name a folder.")
    columns, threads = checked_columns(study), max(1, cores() // options.jobs)
    with ThreadPoolExecutor(options.jobs) as pool:
        pending = {
            (name, seed): pool.submit(
                measure, name, words_of(study, name, seed), columns, options.out, threads
            )
            for seed in study.seeds
            for name in study.rows
        }
        runs: dict[str, dict[int, dict]] = {}
        failures: dict[str, VlpError] = {}
        try:
            for (name, seed), future in pending.items():
                try:
                    figures = future.result()
                    runs.setdefault(name, {})[seed] = figures
                except VlpError as error:
                    failures[f"{name}, seed {seed}"] = error
        finally:
            pool.shutdown(cancel_futures=True)
    if runs:
        print(write_tables(options.out, runs, columns), end="")
    if failures:
        lines = [f"{run}: {error}" for run, error in failures.items()]
        kind = InputError if all(isinstance(e, InputError) for e in failures.values()) else VlpError
        raise kind("\n".join([f"Runs that are not in the table: {len(lines)}", *lines]))


def main(arguments: list[str] | None = None) -> int:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="changes to every run")
    add("--study", type=Path, help="a YAML file with rows, and any overrides, seeds and columns")
    add("--recipes", nargs="+", default=[], metavar="RECIPE", help="a row for each")
    add("--vary", action="append", metavar="'key=value ...'", help="a row for each recipe")
    add("--seeds", nargs="+", type=int, help="(default: the study's, or 0 1)")
    add("--columns", nargs="+", help=f"metrics, start/METRIC, {' or '.join(COSTS)}")
    add("--jobs", type=positive, default=1, help="runs at a time, which share the cores")
    add("--out", type=Path, required=True, help="for the runs, and table.md, .csv and .json")
    return run_script(parser, ablate, arguments)


if __name__ == "__main__":
    sys.exit(main())
