"""A suite: its models, its data sets, and the settings of each cell of its table."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from vlp.config import recipe_files
from vlp.config.settings import Settings, validated
from vlp.errors import InputError, did_you_mean
from vlp.evaluate.settings import METRICS, EvalSettings, Features, belongs_elsewhere
from vlp.studies import paths

SuiteLike = str | os.PathLike[str] | Mapping[str, Any]
Values = Mapping[str, Any] | Sequence[str]
"""The values of a suite's `{name}` variables: a dict, or `name=value` texts."""

_VARIABLE = re.compile(r"\{([a-z_]\w*)\}")
_TEMPLATE_KEYS = ("templates", "caption_template")  # Braces in these are not variables.
_FIXED_SIZE_TASKS = ("linear-seg", "discovery")


class ModelEntry(Settings):
    """A model of a suite, with the options that apply to it alone."""

    model: str
    """Anything that `vlp.load` takes."""
    image_size: int | None = None
    """The side of its input images. linear-seg and discovery ignore it, and run at 224 px."""
    arch: str | None = None
    """The architecture of a checkpoint file that has no config beside it."""
    features: Features | None = None
    """What the probes read from it."""


class Suite(Settings):
    """The keys of a suite's YAML file."""

    models: dict[str, ModelEntry | str] = Field(min_length=1)
    """The models by name. Each is a row of the table."""
    data: dict[str, dict[str, Any]] = Field(min_length=1)
    """The data sets by name. Each has a list of `tasks`, and the settings that those share."""


def build_suite(
    spec: SuiteLike,
    values: Values = (),
    models: str | Sequence[str] | None = None,
    data: str | Sequence[str] | None = None,
) -> Suite:
    """Read a suite, keep the chosen models and data sets, and fill in its variables."""
    texts = _value_texts(values)
    tree = (
        dict(spec)
        if isinstance(spec, Mapping)
        else recipe_files.read_yaml(paths.find("suite", spec))
    )
    for part, chosen in (("models", models), ("data", data)):
        if not isinstance(tree.get(part), Mapping):
            raise InputError(f"A suite needs the section `{part}`, with a name for each entry.")
        entries = {str(name): entry for name, entry in tree[part].items()}
        names = [chosen] if isinstance(chosen, str) else chosen or entries
        if unknown := [name for name in names if name not in entries]:
            raise InputError(
                f"The suite's {part} have no '{unknown[0]}'. {did_you_mean(unknown[0], entries)}"
            )
        tree[part] = {name: entries[name] for name in names}
    return validated(Suite, fill_variables(tree, texts), "")


def _value_texts(values: Values) -> dict[str, str]:
    if isinstance(values, Mapping):
        return {name: str(value) for name, value in values.items()}
    words = [values] if isinstance(values, str) else values
    if malformed := [word for word in words if "=" not in word]:
        raise InputError(f"'{malformed[0]}' gives no value. Write name=value.")
    return dict(word.split("=", 1) for word in words)


def fill_variables(tree: Any, values: dict[str, str]) -> Any:
    """Copy a suite's keys, with each `{name}` replaced by its value."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in values:
            if len(match[1]) == 1:  # Earlier releases took a single letter in braces as text.
                return match[0]
            raise InputError(f"The suite needs a value for {match[0]}. Add {match[1]}=VALUE.")
        return values[match[1]]

    if isinstance(tree, Mapping):
        return {
            str(key): value if key in _TEMPLATE_KEYS else fill_variables(value, values)
            for key, value in tree.items()
        }
    if isinstance(tree, list | tuple):
        return [fill_variables(item, values) for item in tree]
    if isinstance(tree, os.PathLike):
        return os.fspath(tree)
    return _VARIABLE.sub(value_of, tree) if isinstance(tree, str) else tree


def columns_of(suite: Suite) -> dict[str, tuple[EvalSettings, list[str]]]:
    """Return a column for each task on each data set, with its settings and the metrics shown."""
    columns = {}
    for data, keys in suite.data.items():
        if not isinstance(keys.get("tasks"), list) or not keys["tasks"]:
            raise InputError(f"data.{data} needs a list of `tasks`, such as [knn, linear].")
        for task in keys["tasks"]:
            task_keys = dict(task) if isinstance(task, dict) else {"task": task}
            if "task" not in task_keys:
                raise InputError(
                    f"data.{data} lists {task}, with no task. Write {{task: knn, ...}}."
                )
            title = task_keys.pop("name", task_keys["task"])
            metrics = task_keys.pop("metrics", None)
            shared = {
                key: value
                for key, value in keys.items()
                if key != "tasks" and not belongs_elsewhere(key, task_keys["task"])
            }
            settings = validated(EvalSettings, shared | task_keys, f"data.{data}.")
            if (column := f"{data} {title}") in columns:
                raise InputError(f"data.{data} has {title} twice. Give one of them a `name`.")
            columns[column] = settings, _checked_metrics(metrics, settings, column)
    return columns


def _checked_metrics(chosen: Any, settings: EvalSettings, column: str) -> list[str]:
    known = list(METRICS[settings.task])
    if settings.task == "fewshot":
        counts = settings.shots if isinstance(settings.shots, list) else []
        by_shots = [f"top1_{count}shot" for count in counts if len(set(counts)) > 1]
        known += [*by_shots, *(f"{name}_std" for name in ("top1", *by_shots))]
    chosen = chosen or known[:1]
    names = [str(name) for name in (chosen if isinstance(chosen, list) else [chosen])]
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{column} has no metric '{unknown[0]}'. {did_you_mean(unknown[0], known)}"
        )
    return names


def for_model(settings: EvalSettings, entry: ModelEntry) -> EvalSettings:
    """Add a model's `image_size` and `features` to a task's settings. The task's own win."""
    of_model: dict[str, Any] = {}
    if settings.task not in _FIXED_SIZE_TASKS:
        of_model["image_size"] = entry.image_size
    is_zero_shot = settings.task == "multilabel" and not settings.train
    if not (is_zero_shot or belongs_elsewhere("features", settings.task)):
        of_model["features"] = entry.features
    return validated(EvalSettings, of_model | settings.given(), "")
