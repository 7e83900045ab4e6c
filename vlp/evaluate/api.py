"""The function `evaluate`, which `vlp eval` calls."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from vlp.config.settings import validated
from vlp.errors import FLAGS, refuse_unknown_options
from vlp.evaluate import results
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.results import EvalResult
from vlp.evaluate.runner import Evaluation, check_model, on_all_ranks
from vlp.evaluate.settings import EvalSettings, Features
from vlp.inference import LoadOptions, Model, ModelLike, as_model
from vlp.models.io.model_folder import run_of
from vlp.utils import files, host

_Path = str | os.PathLike[str]


class EvalOptions(LoadOptions, total=False):
    """The keyword arguments of `evaluate`: those of `vlp.load`, and the fields of `EvalSettings`.

    `EvalSettings` documents and checks them. A test holds the two lists of names equal.
    """

    train: _Path | None
    train_images: _Path | None
    train_split: str | None
    limit: int | None
    train_limit: int | None
    features: Features | None
    last_blocks: int | None
    k: int | None
    temperature: float | None
    shots: int | Sequence[int] | None
    weight_decay: float | Literal["search"] | None
    classnames: _Path | None
    templates: str | Sequence[str] | None
    template_file: _Path | None
    words: _Path | None
    top_words: int | None
    masks: _Path | None
    train_masks: _Path | None
    instance_masks: _Path | None
    ignore: int | Sequence[int] | None
    background: int | Literal["none"] | None
    clusters: int | None
    grid: int | None
    prompt_denoising: bool
    key_smoothing: bool
    images: _Path | None
    image_column: str | None
    caption_column: str | None
    caption_template: str | None
    label_column: str | None
    group_column: str | None
    encoding: str | None
    sheet: str | None
    split: str | None
    delimiter: str | None
    where: str | Sequence[str] | None
    caption_ending: str | None
    max_tokens: int | None
    precision: Literal["auto", "fastest", "fp32", "bf16"]


@host.library_call()
def evaluate(
    task: str,
    model: ModelLike,
    data: _Path,
    *,
    out: _Path | None = None,
    no_cache: bool = False,
    **options: Unpack[EvalOptions],
) -> EvalResult:
    """Score a model on a data set by a published protocol, such as "zeroshot" or "retrieval".

    `model` is a loaded `vlp.Model`, which is left as it was, or anything that `vlp.load` takes.
    `data` is shards, or any source that `build_shards` reads. The options are the flags of
    `vlp eval`, as in `train="cifar10/train", shots=[1, 10]`. `out` names a JSON file for the
    result, and `no_cache` neither reads nor keeps cached features.

    If `model` is a run or its model folder, the result is also kept in that run, for its report.
    Under a launcher every rank calls this function, and every rank gets the result.
    """
    settings = checked_settings(task, data, options)
    out_file = Path(out).expanduser() if out else None
    if out_file:
        files.check_replaceable(out_file, results.KIND)
    loaded = checked_model(model, settings, options)

    def score(extractor: Extractor) -> EvalResult:
        # Through JSON, so that the result equals its file and what `--json` prints.
        scores = Evaluation(settings).run(extractor)
        result = EvalResult(json.loads(files.json_text(results.KIND, results.VERSION, scores)))
        if run := _owning_run(model):
            results.keep_with_run(run, result)
        if out_file:
            results.write(out_file, result)
        return result

    return on_all_ranks(loaded, score, cached=not no_cache)


def checked_model(model: ModelLike, settings: EvalSettings, options: Mapping[str, Any]) -> Model:
    """Load a model by the keywords of `evaluate`, and refuse one that cannot do the task."""
    loading: Any = {k: v for k, v in options.items() if k in LoadOptions.__annotations__}
    loaded = as_model(model, **loading | {"image_size": settings.image_size})
    check_model(settings, loaded.network, loaded.name)
    return loaded


def checked_settings(task: str, data: _Path, options: Mapping[str, Any]) -> EvalSettings:
    """Turn the keywords of `evaluate` into settings, and refuse any that are wrong."""
    refuse_unknown_options(options, {*EvalOptions.__annotations__, "out", "no_cache"})
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in {"task": task, "data": data, **options}.items()
        if name in EvalSettings.model_fields
    }
    if isinstance(values.get("templates"), str):
        values["templates"] = [values["templates"]]
    return validated(EvalSettings, values, FLAGS)


def _owning_run(model: ModelLike) -> Path | None:
    """The run whose model this is.

    A checkpoint or a loaded model may hold other weights, so its scores must not replace the run's.
    """
    if isinstance(model, Model):
        return None
    path = Path(model).expanduser()
    run = run_of(path)
    return run if run and path.resolve() in (run, run / "model") else None
