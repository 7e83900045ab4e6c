"""The function `suite`, which scores a suite's models on its tasks and tabulates the scores."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from vlp import __version__, distributed
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, options_spelled
from vlp.evaluate import results
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.results import EvalResult
from vlp.evaluate.runner import Evaluation, check_model, join_launcher, model_identity, on_all_ranks
from vlp.evaluate.settings import EvalSettings
from vlp.inference import load
from vlp.studies import paths
from vlp.studies.results import SuiteResult
from vlp.studies.suite_file import (
    ModelEntry,
    SuiteLike,
    Values,
    build_suite,
    columns_of,
    for_model,
)
from vlp.studies.tables import write_suite_tables
from vlp.utils import console, files, host

_ROW_KEYS = ("protocol", "metrics", "intervals", "samples", "rejected", "image_size")
# A task's settings are keys of the suite, so a message about one must not name a flag.
_naming_keys = partial(options_spelled, "")


@host.library_call()
def suite(
    spec: SuiteLike,
    values: Values = (),
    *,
    out: str | os.PathLike[str],
    models: str | Sequence[str] | None = None,
    data: str | Sequence[str] | None = None,
    device: str | torch.device = "auto",
    allow_import: str | Iterable[str] = (),
) -> SuiteResult:
    """Score several models on several data sets and tasks, and tabulate the scores.

    `spec` is a built-in name such as "small", a YAML file, or a dict with the same keys. `values`
    fills its `{name}` variables, and `models` and `data` choose some of its entries by name. The
    results and the tables go into the folder `out`. `device` and `allow_import` are `vlp.load`'s.

    A result is reused until its model, data or settings change. A cell that fails does not stop
    the others, so look at the result's `failures`. Under a launcher every rank calls this function,
    the ranks share the encoding, and every rank gets the result.
    """
    checked = build_suite(spec, values, models, data)
    with _naming_keys():
        columns = columns_of(checked)
        work = []
        for name, given in checked.models.items():
            entry = ModelEntry(model=given) if isinstance(given, str) else given
            cells = {column: for_model(task, entry) for column, (task, _) in columns.items()}
            work.append((name, entry, cells))
    scorer = SuiteScorer(paths.output_folder(out), device, allow_import)
    join_launcher(distributed.pick_device(device))
    # The data is opened first, so that a mistake in the last set does not wait for the others.
    _, _, first_cells = work[0]
    distributed.on_leader(lambda: scorer.prepare(first_cells.values()))
    for name, entry, cells in work:
        scorer.score_model(name, entry, cells)
    shown = {column: metrics for column, (_, metrics) in columns.items()}
    return distributed.on_leader(lambda: scorer.finish(shown))


class SuiteScorer:
    """A scorer fills the cells of a suite's table. Only rank 0 opens data and keeps results."""

    def __init__(
        self, out: Path, device: str | torch.device, allow_import: str | Iterable[str] = ()
    ) -> None:
        self.out = out
        self.device = device
        self.allow_import = [allow_import] if isinstance(allow_import, str) else list(allow_import)
        self.opener = cache(EvalDataset)
        self.rows: list[dict[str, Any]] = []
        self._errors: dict[str, str] = {}
        self._evaluations: dict[str, Evaluation] = {}

    @property
    def failures(self) -> list[str]:
        """A line for each model or cell that failed."""
        return [f"{cell}: {error}" for cell, error in self._errors.items()]

    def prepare(self, tasks: Iterable[EvalSettings]) -> None:
        """Open and check the data of these tasks, and make the folder for the results."""
        with _naming_keys():
            for settings in tasks:
                self.evaluation(settings)
        (self.out / "results").mkdir(parents=True, exist_ok=True)

    def evaluation(self, settings: EvalSettings) -> Evaluation:
        """Return the evaluation with these settings, whose data is opened only once."""
        if (key := settings.model_dump_json()) not in self._evaluations:
            self._evaluations[key] = Evaluation(settings, self.opener)
        return self._evaluations[key]

    def score_model(self, name: str, entry: ModelEntry, cells: dict[str, EvalSettings]) -> None:
        """Fill one model's cells. The model is loaded once for each image size that they use."""
        join_launcher(distributed.pick_device(self.device))
        for size in dict.fromkeys(settings.image_size for settings in cells.values()):
            try:
                with distributed.together():
                    model = load(entry.model, self.device, size, entry.arch, self.allow_import)
            except InputError as error:
                self._fail(name, error)
                continue
            at_size = {column: task for column, task in cells.items() if task.image_size == size}
            with _naming_keys():
                on_all_ranks(model, partial(self._fill_cells, name, at_size))

    def finish(self, columns: dict[str, list[str]]) -> SuiteResult:
        """Write the tables, with these metrics in each column, and return the suite's result."""
        scores: dict[str, dict[str, dict[str, float]]] = {}
        for row in self.rows:
            if "metrics" in row:
                scores.setdefault(row["model"], {})[row["column"]] = row["metrics"]
        return SuiteResult(
            out=str(self.out),
            table=write_suite_tables(self.out, self.rows, columns),
            scores=scores,
            rows=self.rows,
            failures=self._errors,
            exit_code=InputError.exit_code if self._errors else 0,
        )

    def _fail(self, cell: str, error: InputError) -> None:
        if cell not in self._errors:
            self._errors[cell] = str(error)
            console.warn(f"Not in the table: {cell}: {error}")

    def _fill_cells(self, name: str, cells: dict[str, EvalSettings], extractor: Extractor) -> None:
        model = extractor.model
        identity = model_identity(model)
        for column, settings in cells.items():
            row = {"model": name, "column": column}
            try:
                check_model(settings, model.network, model.name)
            except InputError as reason:
                console.note(f"{name} cannot do {column}: {reason}")
                self.rows.append(row | {"skipped": str(reason)})
                continue
            try:
                self.rows.append(
                    row | self._score(f"{name} {column}", settings, extractor, identity)
                )
            except InputError as error:
                self._fail(f"{name}, {column}", error)

    def _score(
        self, title: str, settings: EvalSettings, extractor: Extractor, identity: object
    ) -> dict[str, Any]:
        """Return a cell's scores, from its stored result if nothing has changed since."""
        evaluation = self.evaluation(settings)
        used = evaluation.settings_on(extractor.model.device)
        digest = files.digest(__version__, identity, used, evaluation.inputs_digest())
        stem = re.sub("[^a-z0-9]+", "-", title.lower())[:80]
        file = f"results/{stem}-{digest[:8]}.json"
        if (result := _stored_result(self.out / file)) is None:
            console.note(f"Scoring {title}")
            results.write(self.out / file, evaluation.run(extractor))
            result = results.read(self.out / file)
        return {key: result[key] for key in _ROW_KEYS} | {"file": file}


def _stored_result(path: Path) -> EvalResult | None:
    try:
        return results.read(path)
    except (FileNotFoundError, InputError):  # A damaged result is made again.
        return None
