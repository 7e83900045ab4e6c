"""Score models on data sets by tasks, and write the tables as JSON, CSV and Markdown.

    python eval/suite.py eval/suites/small.yaml --out DIR data=FOLDER tower=RUN

A suite's `{name}` stands for the value of `name=...`. A result is kept until its model, its data or
its settings change. Under a launcher, the ranks share the encoding.
"""

import argparse
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

import vlp
from vlp import console, files, ranks, recipe_files, tables
from vlp.cli.scripts import run_script, script_parser
from vlp.data.examples import Examples
from vlp.errors import InputError, VlpError, nearest
from vlp.evaluate import results
from vlp.evaluate.features import Extractor
from vlp.evaluate.settings import METRICS, EvalSettings, belongs_elsewhere
from vlp.evaluate.tasks import Evaluation, check_model, extracting, model_identity
from vlp.settings import Settings, validated

VERSION = 1
_VARIABLE = re.compile(r"\{([a-z_]\w+)\}")
_TEXT_KEYS = ("templates", "caption_template")  # their braces are their own


class ModelEntry(Settings):
    model: str
    image_size: int | None = None
    arch: str | None = None
    features: str | None = None  # for the tasks that take it


class Suite(Settings):
    models: dict[str, ModelEntry | str] = Field(min_length=1)
    data: dict[str, dict[str, Any]] = Field(min_length=1)
    """`tasks`, each a name or its own keys, and the keys of `vlp eval` that they share."""


def filled(tree: Any, values: dict[str, str]) -> Any:
    def value_of(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise InputError(f"The suite needs a value for {match[0]}. Add {match[1]}=VALUE.")
        return values[match[1]]

    if isinstance(tree, dict):
        return {str(k): v if k in _TEXT_KEYS else filled(v, values) for k, v in tree.items()}
    if isinstance(tree, list):
        return [filled(item, values) for item in tree]
    return _VARIABLE.sub(value_of, tree) if isinstance(tree, str) else tree


def read_suite(options: argparse.Namespace) -> Suite:
    if malformed := [word for word in options.values if "=" not in word]:
        raise InputError(f"'{malformed[0]}' gives no value. Write name=value.")
    tree = recipe_files.read_yaml(options.suite)
    for part, chosen in (("models", options.models), ("data", options.data)):
        listed = tree[part] if isinstance(tree.get(part), dict) else {}
        for name in set(chosen or []) - listed.keys():
            raise InputError(f"The suite's {part} have no '{name}'. {nearest(name, listed)}")
        tree |= {part: {name: listed[name] for name in chosen}} if chosen else {}
    return validated(Suite, filled(tree, dict(word.split("=", 1) for word in options.values)), "")


def columns_of(suite: Suite) -> dict[str, tuple[EvalSettings, list[str]]]:
    """For each task on each data set, its settings and the metrics that the table shows."""
    columns = {}
    for data, keys in suite.data.items():
        shared = {key: value for key, value in keys.items() if key != "tasks"}
        if not isinstance(keys.get("tasks"), list) or not keys["tasks"]:
            raise InputError(f"data.{data} needs a list of `tasks`, such as [knn, linear].")
        for task in keys["tasks"]:
            own = dict(task) if isinstance(task, dict) else {"task": task}
            title, shown = own.pop("name", own.get("task")), own.pop("metrics", None)
            taken = {k: v for k, v in shared.items() if not belongs_elsewhere(k, own.get("task"))}
            settings = validated(EvalSettings, taken | own, f"data.{data}.")
            if f"{data} {title}" in columns:
                raise InputError(f"data.{data} has {title} twice. Give one of them a `name`.")
            columns[f"{data} {title}"] = settings, shown or [METRICS[settings.task][0]]
    return columns


def score(
    evaluation: Evaluation, extractor: Extractor, stem: str, identity: object, out: Path
) -> tuple[Path, results.Result]:
    key = files.digest(identity, evaluation.settings.given(), evaluation.inputs_digest())
    path = out / "results" / f"{re.sub(r'[^a-z0-9]+', '-', stem.lower())[:80]}-{key[:8]}.json"
    if not path.exists():
        console.note(f"Scoring {stem}")
        results.write(path, evaluation.run(extractor))
    return path, results.read(path)


def run_suite(options: argparse.Namespace) -> None:
    suite = read_suite(options)
    columns, opener = columns_of(suite), cache(Examples)
    place = ranks.Place.from_environment()
    is_leader = place.rank == 0
    opened: dict[str, Evaluation] = {}

    def evaluation_of(settings: EvalSettings) -> Evaluation:
        if (key := settings.model_dump_json()) not in opened:
            opened[key] = Evaluation(settings, opener)
        return opened[key]

    for settings, _ in columns.values() if is_leader else []:
        evaluation_of(settings)  # a slip in the last data set must not wait for the first
    rows, failures = [], []
    for name, given in suite.models.items():
        entry = ModelEntry(model=given) if isinstance(given, str) else given
        try:
            model = vlp.load(entry.model, options.device, entry.image_size, entry.arch)
        except InputError as error:
            if place.world > 1:
                raise
            failures.append(f"{name}: {error}")
            continue
        with extracting(model) as extractor:
            identity = extractor and model_identity(model)
            for column, (settings, _) in columns.items() if extractor else []:
                assert extractor is not None
                row: dict[str, Any] = {"model": name, "column": column}
                if entry.features and not belongs_elsewhere("features", settings.task):
                    settings = validated(
                        EvalSettings, {"features": entry.features} | settings.given(), ""
                    )
                try:
                    check_model(settings, model.network, entry.model)
                except InputError as lack:
                    console.note(f"{name} cannot do {column}: {lack}")
                    rows.append(row | {"skipped": str(lack)})
                    continue
                try:
                    path, found = score(
                        evaluation_of(settings),
                        extractor,
                        f"{name} {column}",
                        identity,
                        options.out,
                    )
                except InputError as error:
                    failures.append(f"{name}, {column}: {error}")
                    continue
                kept = ("protocol", "metrics", "intervals", "samples", "rejected", "image_size")
                rows.append(
                    row | {key: found[key] for key in kept} | {"file": f"results/{path.name}"}
                )
    ranks.leave()
    if is_leader:
        print(
            write_tables(options.out, rows, {c: shown for c, (_, shown) in columns.items()}), end=""
        )
    if failures:
        raise VlpError("\n".join([f"Not in the table: {len(failures)}", *failures]))


def write_tables(out: Path, rows: list[dict[str, Any]], columns: dict[str, list[str]]) -> str:
    exact: list[list[Any]] = [
        ["model", "column", "metric", "score", "low", "high", "samples", "rejected"]
    ]
    cells = {}
    for row in rows:
        for metric in columns[row["column"]] if "skipped" in row else []:
            cells[row["model"], row["column"], metric] = "n/a"
        for metric, value in row.get("metrics", {}).items():
            bounds = row["intervals"].get(metric)
            place = row["model"], row["column"], metric
            exact.append([*place, value, *(bounds or ("", "")), row["samples"], row["rejected"]])
            cells[place] = f"{100 * value:.1f}" + (
                f" ± {50 * (bounds[1] - bounds[0]):.1f}" if bounds else ""
            )
    shown = [(column, metric) for column, metrics in columns.items() for metric in metrics]
    lines = [["", *(f"{c} {m}" if len(columns[c]) > 1 else c for c, m in shown)]]
    for model in dict.fromkeys(row["model"] for row in rows):
        lines.append([model, *(cells.get((model, *each), "") for each in shown)])
    files.write_json(out / "table.json", "vlp-suite", VERSION, {"rows": rows})
    files.write_text(out / "table.csv", tables.csv_text(exact))
    files.write_text(out / "table.md", text := tables.markdown(lines))
    return text


def main(arguments: list[str] | None = None) -> int:
    parser = script_parser(__doc__)
    add = parser.add_argument
    add("suite", type=Path, help="a YAML file with `models` and `data`")
    add("values", nargs="*", metavar="name=value", help="for the suite's {name}")
    add("--models", nargs="+", metavar="NAME", help="only these of its models")
    add("--data", nargs="+", metavar="NAME", help="only these of its data sets")
    add("--device", default="auto", choices=("auto", "cpu", "cuda", "mps"))
    add("--out", type=Path, required=True, help="for results/, and table.md, .csv and .json")
    return run_script(parser, run_suite, arguments)


if __name__ == "__main__":
    sys.exit(main())
