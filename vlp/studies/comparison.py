"""The function `compare`, which `vlp compare` calls."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Unpack

from vlp.errors import InputError, abbreviated, did_you_mean, option
from vlp.evaluate import results
from vlp.evaluate.api import EvalOptions, checked_model, checked_settings
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.features.locked_tokens import equal_parameters, reusing_tokens
from vlp.evaluate.metrics import paired
from vlp.evaluate.runner import Evaluation, on_all_ranks
from vlp.evaluate.settings import METRICS
from vlp.inference import Model
from vlp.studies.results import Comparison
from vlp.utils import host

ResultLike = Mapping[str, Any] | str | os.PathLike[str]

_CLASSIFYING = ("zeroshot", "fewshot", "knn", "linear", "attentive", "classify")
PAIRED_TASKS = ("retrieval", *_CLASSIFYING, "discovery")


@host.library_call()
def compare(
    first: ResultLike | Model,
    second: ResultLike | Model,
    data: str | os.PathLike[str] | None = None,
    *,
    task: str = "retrieval",
    metric: str | None = None,
    **options: Unpack[EvalOptions],
) -> Comparison:
    """Compare two models on the same data, or two evaluation results class by class.

    Args:
        first: A model, if `data` is given. Otherwise what `evaluate` returned, or its file.
        second: The model or the result to compare it with.
        data: Shards, or any source that `build_shards` reads.
        task: Retrieval, discovery, or any task that gives an image one class.
        metric: What the verdict goes by. The default is `mean_recall`, or the task's first.
        options: The keywords of `evaluate`, which hold for both models.
    """
    if data is not None:
        return _of_models((first, second), data, task, metric, options)
    asked = {"task": task != "retrieval", "metric": metric, **options}
    if given := [name for name, value in asked.items() if value]:
        raise InputError(f"{option(given[0])} is for two models. Add the data to score them on.")
    return Comparison(results.compare(_as_result(first), _as_result(second)))


def _as_result(result: Any) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        if not {"task", "model", "data", "provenance"} <= result.keys():
            raise InputError("Give the whole result that `evaluate` returned, or its file.")
        return result
    if not (
        isinstance(result, str | os.PathLike) and (path := Path(result).expanduser()).is_file()
    ):
        raise InputError(
            f"{getattr(result, 'name', result)} is not a file. Give a result that `vlp eval` "
            "wrote, or two models and their data."
        )
    return results.read(path)


def _of_models(
    names: tuple[Any, Any], data: Any, task: str, metric: str | None, options: Mapping[str, Any]
) -> Comparison:
    settings = checked_settings(task, data, options)
    if task not in PAIRED_TASKS:
        raise InputError(
            f"{task} has no paired interval. {abbreviated(PAIRED_TASKS, 9)} have one; for another, "
            "compare two files of `vlp eval --out`."
        )
    if settings.grid:
        raise InputError(f"{option('grid')} would replace the masks of both models. Leave it out.")
    metric = metric or ("mean_recall" if task == "retrieval" else METRICS[task][0])
    if metric not in METRICS[task]:
        raise InputError(f"{task} has no metric '{metric}'. {did_you_mean(metric, METRICS[task])}")
    models = [checked_model(name, settings, options) for name in names]
    opened = cache(lambda: Evaluation(settings))

    def score(extractor: Extractor) -> tuple[results.EvalResult, dict[str, paired.Outcomes]]:
        return opened().run_by_query(extractor)

    def scored(model: Model) -> tuple[results.EvalResult, dict[str, paired.Outcomes]]:
        with reusing_tokens(model, shared):
            return on_all_ranks(model, score)

    towers = [model.network.image for model in models]
    # Towers that are wholly alike share their features already.
    shared = equal_parameters(*towers) if towers[0].digest() != towers[1].digest() else set()
    (first, ours), (second, theirs) = map(scored, models)
    differences: dict[str, dict[str, Any]] = {}
    for name in ours:
        gap, interval = paired.difference(ours[name], theirs[name])
        scores = {"first": first.metrics[name], "second": second.metrics[name]}
        differences[name] = scores | {"gap": gap, "interval": list(interval)}
    low, high = differences[metric]["interval"]
    better = "first" if low > 0 else "second" if high < 0 else None
    comparison = Comparison(
        first=first.model,
        second=second.model,
        task=task,
        data=first.data,
        samples=first.samples,
        rejected=first.rejected,
        metric=metric,
        differences=differences,
        better=better,
    )
    comparison["verdict"] = _verdict(comparison)
    return Comparison(comparison | (results.compare(first, second) if first.per_class else {}))


def _verdict(comparison: Comparison) -> str:
    difference = comparison.differences[comparison.metric]
    gap, low, high = (100 * each for each in (difference["gap"], *difference["interval"]))
    if comparison.better is None:
        return (
            f"This data does not tell the two apart. By {comparison.metric}, {comparison.first} is "
            f"between {-low + 0:.1f} points worse and {high:.1f} points better."
        )
    low, high = sorted((abs(low), abs(high)))
    return (
        f"{comparison[comparison.better]} is better, by {abs(gap):.1f} points of "
        f"{comparison.metric} (95% interval {low:.1f} to {high:.1f})."
    )
