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
from vlp import distributed
from vlp.cli.parsing import add_device
from vlp.cli.scripts import run_script, script_parser
from vlp.config import recipe_files
from vlp.config.settings import Settings, validated
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, did_you_mean
from vlp.evaluate import results
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.runner import Evaluation, check_model, extracting, model_identity
from vlp.evaluate.settings import METRICS, EvalSettings, Features, belongs_elsewhere
from vlp.utils import console, files, tables

VERSION = 1
_VARIABLE = re.compile(r"\{([a-z_]\w+)\}")
_TEXT_KEYS = ("templates", "caption_template")  # their braces are their own
_OF_FIXED_SIZE = ("linear-seg", "discovery")
_IN_THE_TABLE = ("protocol", "metrics", "intervals", "samples", "rejected", "image_size")


class ModelEntry(Settings):
    model: str
    image_size: int | None = None
    arch: str | None = None
    features: Features | None = None  # for the tasks that take it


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
        section = tree[part] if isinstance(tree.get(part), dict) else {}
        listed = {str(name): each for name, each in section.items()}
        for name in set(chosen or []) - listed.keys():
            raise InputError(f"The suite's {part} have no '{name}'. {did_you_mean(name, listed)}")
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
            if "task" not in own:
                raise InputError(
                    f"data.{data} lists {task}, with no task. Write {{task: knn, ...}}."
                )
            title, shown = own.pop("name", own.get("task")), own.pop("metrics", None)
            taken = {k: v for k, v in shared.items() if not belongs_elsewhere(k, own.get("task"))}
            settings = validated(EvalSettings, taken | own, f"data.{data}.")
            if f"{data} {title}" in columns:
                raise InputError(f"data.{data} has {title} twice. Give one of them a `name`.")
            columns[f"{data} {title}"] = settings, _metrics(shown, settings, f"{data} {title}")
    return columns


def _metrics(shown: Any, settings: EvalSettings, where: str) -> list[str]:
    known = list(METRICS[settings.task])
    if settings.task == "fewshot":
        counts = settings.shots if isinstance(settings.shots, list) else []
        tops = ["top1", *(f"top1_{count}shot" for count in counts if len(set(counts)) > 1)]
        known += [*tops[1:], *(f"{top}_std" for top in tops)]
    shown = shown or known[:1]
    names = [str(name) for name in (shown if isinstance(shown, list) else [shown])]
    for name in set(names) - set(known):
        raise InputError(f"{where} has no metric '{name}'. {did_you_mean(name, known)}")
    return names


def for_model(settings: EvalSettings, entry: ModelEntry) -> EvalSettings:
    """A task's own keys win. The patch protocols fix their size, whatever the entry says."""
    wanted: dict[str, Any] = {}
    if settings.task not in _OF_FIXED_SIZE:
        wanted["image_size"] = entry.image_size
    is_zero_shot = settings.task == "multilabel" and not settings.train
    if not (is_zero_shot or belongs_elsewhere("features", settings.task)):
        wanted["features"] = entry.features
    return validated(EvalSettings, wanted | settings.given(), "")


class Scorer:
    """Fills the table's cells. Rank 0 alone opens data and keeps results."""

    def __init__(self, out: Path, device: str) -> None:
        self.out, self.device, self.opener = out, device, cache(EvalDataset)
        self.rows: list[dict[str, Any]] = []
        self.failures: list[str] = []
        self._opened: dict[str, Evaluation] = {}

    def evaluation(self, settings: EvalSettings) -> Evaluation:
        if (key := settings.model_dump_json()) not in self._opened:
            self._opened[key] = Evaluation(settings, self.opener)
        return self._opened[key]

    def score_model(self, name: str, entry: ModelEntry, cells: dict[str, EvalSettings]) -> None:
        for size in dict.fromkeys(settings.image_size for settings in cells.values()):
            try:
                model = vlp.load(entry.model, self.device, size, entry.arch)
            except InputError as error:
                if (
                    distributed.RankInfo.from_environment().world > 1
                ):  # the others may have loaded it
                    raise
                self.failures.append(f"{name}: {error}")
                continue
            with extracting(model) as extractor:
                identity = extractor and model_identity(model)
                for column, settings in cells.items():
                    if extractor and settings.image_size == size:
                        self._fill(name, column, settings, extractor, identity)

    def _fill(
        self, name: str, column: str, settings: EvalSettings, extractor: Extractor, identity: object
    ) -> None:
        row = {"model": name, "column": column}
        try:
            check_model(settings, extractor.model.network, extractor.model.name)
        except InputError as lack:
            console.note(f"{name} cannot do {column}: {lack}")
            self.rows.append(row | {"skipped": str(lack)})
            return
        try:
            evaluation = self.evaluation(settings)
            used = evaluation.settings_on(extractor.model.device)
            key = files.digest(vlp.__version__, identity, used, evaluation.inputs_digest())
            stem = re.sub("[^a-z0-9]+", "-", f"{name} {column}".lower())[:80]
            file = f"results/{stem}-{key[:8]}.json"
            if (found := _kept(self.out / file)) is None:
                console.note(f"Scoring {name} {column}")
                results.write(self.out / file, found := evaluation.run(extractor))
        except InputError as error:
            self.failures.append(f"{name}, {column}: {error}")
            return
        self.rows.append(row | {key: found[key] for key in _IN_THE_TABLE} | {"file": file})


def _kept(path: Path) -> results.Result | None:
    try:
        return results.read(path)
    except (FileNotFoundError, InputError):  # a damaged one is made again
        return None


def run_suite(options: argparse.Namespace) -> None:
    suite, scorer = read_suite(options), Scorer(options.out, options.device)
    columns, is_leader = columns_of(suite), distributed.RankInfo.from_environment().rank == 0
    work = []
    for name, given in suite.models.items():
        entry = ModelEntry(model=given) if isinstance(given, str) else given
        work.append((name, entry, {c: for_model(each, entry) for c, (each, _) in columns.items()}))
    if is_leader:  # a slip in the last data set must not wait for the first
        (options.out / "results").mkdir(parents=True, exist_ok=True)
        for settings in work[0][2].values():
            scorer.evaluation(settings)
    for each in work:
        scorer.score_model(*each)
    distributed.leave()
    if is_leader:
        shown = {column: metrics for column, (_, metrics) in columns.items()}
        print(write_tables(options.out, scorer.rows, shown), end="")
    if failures := list(dict.fromkeys(scorer.failures)):
        raise InputError("\n".join(["Not in the table:", *failures]))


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
    add_device(parser)
    add("--out", type=Path, required=True, help="for results/, and table.md, .csv and .json")
    return run_script(parser, run_suite, arguments)


if __name__ == "__main__":
    sys.exit(main())
