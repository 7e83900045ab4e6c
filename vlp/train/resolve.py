"""From a recipe's name and overrides to a checked `Recipe`, or to an error that names the key."""

from collections.abc import Sequence
from typing import Any

from vlp.config import recipe_files
from vlp.config.settings import validated
from vlp.errors import InputError
from vlp.objectives import OBJECTIVES, objective_settings
from vlp.train.recipe import VERSION, Recipe
from vlp.utils import files


def resolve(name: str, overrides: Sequence[str] = ()) -> Recipe:
    return from_tree(recipe_files.override(recipe_files.read(name), overrides))


def from_tree(tree: dict[str, Any]) -> Recipe:
    if (version := str(tree.get("version"))).isdecimal() and int(version) > VERSION:
        raise files.NewerFormat(
            f"The recipe has version {version}, and this vlp reads up to {VERSION}. Upgrade vlp."
        )
    section = tree.get("objective")
    section = {"name": section} if isinstance(section, str) else section
    if not isinstance(section, dict) or not isinstance(section.get("name"), str):
        raise InputError(f"The recipe needs objective.name, one of: {', '.join(OBJECTIVES)}.")
    objective = objective_settings(section, "objective.")
    return validated(Recipe, tree | {"objective": objective}, "")
