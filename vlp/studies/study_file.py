"""A study: the rows that a sweep trains, their seeds, and the columns of its table."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from pydantic import Field, ValidationError

from vlp.config import recipe_files
from vlp.config.recipe_files import Overrides
from vlp.config.settings import Settings
from vlp.errors import InputError, did_you_mean, first_line, option
from vlp.evaluate.settings import METRICS
from vlp.studies import paths
from vlp.train.resolve import resolve

COSTS = ("minutes", "gflop_per_sample")

StudyLike = str | os.PathLike[str] | Mapping[str, Any]
Variant = str | Mapping[str, Any]
"""The overrides of one row: a dict, or `key=value` words in one text, as a shell splits them."""


class Study(Settings):
    """The keys of a study's YAML file."""

    rows: dict[str, list[str]] = Field(default_factory=dict)
    """The rows by name. Each is a list of a recipe and its `key=value` overrides."""
    overrides: list[str] = Field(default_factory=list)
    """Overrides for every row. A row's own overrides win over these."""
    seeds: list[int] = Field(default=[0, 1], min_length=1)
    """The seeds. Each row is trained once with each."""
    columns: list[str] | None = None
    """The table's columns: metrics, `start/METRIC` for a score before training, `minutes` or
    `gflop_per_sample`. The default is the task's metrics and `minutes`."""


def build_study(
    study: StudyLike | None,
    overrides: Overrides = (),
    recipes: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    vary: Variant | Sequence[Variant] = (),
    seeds: Sequence[int] | None = None,
    columns: Sequence[str] | None = None,
) -> Study:
    """Read a study, if one is named, and apply the other arguments of `sweep` to it."""
    recipes = [recipes] if isinstance(recipes, str | os.PathLike) else recipes
    vary = [vary] if isinstance(vary, str | Mapping) else vary
    if vary and not recipes:
        raise InputError(f"{option('vary')} has no recipe to change. Add {option('recipes')}.")
    if study is None or isinstance(study, Mapping):
        built = _validated(recipe_files.on_base(study or {}), "The study")
    else:
        built = _validated(recipe_files.read(str(paths.find("study", study))), study)
    for recipe in map(str, recipes):
        for variant in vary or [""]:
            title, words = _variant_words(variant)
            built.rows[f"{recipe} {title}".strip()] = [recipe, *words]
    if not (built.rows and all(built.rows.values())):
        raise InputError(f"Each row needs a recipe. Give a study or {option('recipes')}.")
    built.overrides += override_words(overrides)
    changes = {"seeds": seeds or built.seeds, "columns": columns or built.columns}
    built = _validated(built.model_dump() | changes, "The sweep")
    built.seeds = list(dict.fromkeys(built.seeds))
    return built


def _validated(tree: dict[str, Any], source: object) -> Study:
    if unknown := sorted(map(str, tree.keys() - Study.model_fields.keys())):
        hint = did_you_mean(unknown[0], Study.model_fields)
        raise InputError(f"{source}: '{unknown[0]}' is not a key of a study. {hint}")
    try:
        return Study.model_validate(tree)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f"{source}: {key}: {problem['msg']}.") from invalid


def _variant_words(variant: Variant) -> tuple[str, list[str]]:
    """Return a variant's title in the table, and its overrides."""
    if isinstance(variant, Mapping):
        words = override_words(variant)
        return " ".join(words), words
    try:
        return variant, shlex.split(variant)
    except ValueError as error:
        raise InputError(f"Cannot read {option('vary', variant)}: {first_line(error)}.") from error


def override_words(overrides: Overrides) -> list[str]:
    """Write overrides as the `key=value` words that a command line takes."""
    if isinstance(overrides, Mapping):
        return list(_assignments(recipe_files.override({}, overrides)))
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _assignments(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            yield from _assignments(value, f"{key}.")
        elif isinstance(value, str) and ".args." not in key:  # A tower's arguments are YAML.
            yield f"{key}={value}"
        else:
            as_list = yaml.safe_dump([value], default_flow_style=True, width=float("inf"))
            yield f"{key}={as_list.strip()[1:-1]}"


def train_words(study: Study, name: str, seed: int) -> list[str]:
    """Return the arguments of `vlp train` for one row and seed."""
    recipe, *row_overrides = study.rows[name]
    return [recipe, *study.overrides, *row_overrides, f"train.seed={seed}"]


def checked_columns(study: Study) -> list[str]:
    """Return the table's columns, after checking that every row can fill them.

    Every recipe is resolved here, so that a mistake in the last row shows before the first trains.
    """
    columns = study.columns
    for name in study.rows:
        recipe, *overrides = train_words(study, name, study.seeds[0])
        if not (settings := resolve(recipe, overrides).eval):
            raise InputError(f"The row '{name}' would get no score. Add eval.data=DATA.")
        metrics = METRICS[settings.task]
        columns = columns or [*metrics, "minutes"]
        known = [*metrics, *COSTS, *(f"start/{metric}" for metric in metrics if settings.at_start)]
        if unknown := [column for column in columns if column not in known]:
            raise InputError(
                f"The row '{name}' has no column '{unknown[0]}'. {did_you_mean(unknown[0], known)}"
            )
    return columns or []
