"""From a recipe's name and overrides to a checked `Recipe`, or to an error that names the key."""

import os
from collections.abc import Mapping
from typing import Any

from vlp.config import recipe_files
from vlp.config.settings import validated
from vlp.errors import InputError
from vlp.objectives import OBJECTIVES, objective_settings
from vlp.train.recipe import VERSION, Recipe
from vlp.utils import files

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Recipe


def resolve(name: RecipeLike, overrides: recipe_files.Overrides = ()) -> Recipe:
    """Read a recipe from a built-in name, a YAML file or a dict, and apply the overrides."""
    if isinstance(name, Recipe):
        if not overrides:
            return name
        name = name.as_dict()
    tree = recipe_files.on_base(name) if isinstance(name, Mapping) else recipe_files.read(str(name))
    return from_tree(recipe_files.override(tree, overrides))


def from_tree(tree: dict[str, Any]) -> Recipe:
    """Check a recipe's keys and values, including those of its objective."""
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
