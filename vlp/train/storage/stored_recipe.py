"""Read the recipe that a run's folder holds, without letting it choose a module to import."""

from collections.abc import Iterator
from typing import Any

from vlp.data.shards.addresses import is_command
from vlp.errors import InputError, option
from vlp.models import imports
from vlp.objectives import OBJECTIVES
from vlp.train.recipe import Recipe
from vlp.train.resolve import from_tree


def stored_recipe(tree: dict[str, Any], allow_import: imports.AllowImport = ()) -> Recipe:
    """Check a stored recipe from which an objective will be built.

    Its objective and its tower must be built in or allowed. The permission that the recipe itself
    holds is replaced by `allow_import`.
    """
    allowed = imports.module_names(allow_import)
    for path in _outside_objectives(tree.get("objective")):
        if not imports.is_allowed(path, allowed):
            raise imports.not_allowed(path, "The run's objective")
    recipe = from_tree(tree)
    image = recipe.model.image
    if image.own_class and not imports.is_allowed(image.own_class, allowed):
        raise imports.not_allowed(image.own_class, "The run's tower")
    image.allow_import = allowed or None
    return recipe


def refuse_commands(recipe: Recipe) -> None:
    """Refuse a stored recipe whose shards a command prints, since anyone may have written it."""
    if any(map(is_command, recipe.data.sources)):
        raise InputError(
            "The run's shards come from a pipe: command, which is run only if you give it "
            f"yourself. Add {option('data', 'SHARDS')}."
        )


def earlier_recipe(tree: dict[str, Any], current: Recipe) -> Recipe:
    """Check a stored recipe that will only be compared with the one that the user gave."""
    named = list(_outside_objectives(current.as_dict()["objective"]))
    for path in _outside_objectives(tree.get("objective")):
        if not imports.is_allowed(path, named):
            raise InputError(f"The stored run has the objective {path}, and this recipe has not.")
    return from_tree(tree)


def _outside_objectives(section: Any, label: object = "") -> Iterator[str]:
    """Yield each `module:Class` that checking this `objective` section would import."""
    keys = section if isinstance(section, dict) else {"name": section or label}
    name = str(keys.get("name", label))
    if ":" in name and name not in OBJECTIVES.values():
        yield name
    if isinstance(parts := keys.get("parts"), dict):
        for part_label, part in parts.items():
            yield from _outside_objectives(part, part_label)
