"""The model that `objective.teacher` names, or the recipe that trains it first."""

from collections.abc import Callable
from pathlib import Path

from vlp import distributed
from vlp.config import recipe_files
from vlp.errors import InputError, options_spelled
from vlp.models.io.load import open_network
from vlp.models.io.model_folder import read_folder, training_record
from vlp.models.network import Network
from vlp.objectives.shared.distillation import StudentSettings
from vlp.train.recipe import Recipe
from vlp.train.resolve import resolve

FOLDER = "teacher"
# The teacher's own recipe decides its crops, its length and its optimiser.
_SHARED_KEYS = {
    "data": {"train", "weights", "leave_out", "caption_field", "caption_weights", "workers"}
    | {"max_damaged", "selection"},
    "train": {"seed"},
    "engine": {"name", "device", "precision", "timeout"},
}


def _name(recipe: Recipe) -> str | None:
    return recipe.objective.teacher if isinstance(recipe.objective, StudentSettings) else None


def recipe_of(student: Recipe) -> Recipe | None:
    """Return the recipe that trains the student's teacher, if the student names a recipe."""
    if not ((name := _name(student)) and recipe_files.is_recipe(name)):
        return None
    sections = student.model_dump(mode="json", include=_SHARED_KEYS)
    keys = {f"{name}.{key}": v for name, section in sections.items() for key, v in section.items()}
    keys["run_dir"] = student.run_dir and str(Path(student.run_dir, FOLDER))
    keys["train.mirror"] = student.train.mirror and f"{student.train.mirror.rstrip('/')}/{FOLDER}"
    recipe = resolve(name, keys)
    if (above := _name(recipe)) and recipe_files.is_recipe(above):
        raise InputError(f"The teacher {name} has the recipe {above} as its own. Train it first.")
    return recipe


def is_trained(teacher: Recipe) -> bool:
    """Whether the run of a teacher's recipe has finished."""

    def look() -> bool:
        record = training_record(Path(teacher.run_dir or "", "model").expanduser())
        return bool(teacher.run_dir and record) and record["step"] == record["steps"]

    return distributed.on_leader(look)


def load(student: Recipe, untrained: Callable[[Recipe], Network]) -> Network | None:
    """Open any teacher. `untrained` builds a stand-in for one that its recipe has yet to train."""
    if not (isinstance(keys := student.objective, StudentSettings) and keys.teacher):
        return None
    if recipe := recipe_of(student):
        if not is_trained(recipe):
            return untrained(recipe)
        # Only rank 0 is sure to see the run's folder.
        stored = distributed.on_leader(lambda: read_folder(Path(recipe.run_dir or "").expanduser()))
        return Network.from_weights(*stored, keys.distil.image, recipe.model.image.allowed_modules)
    needs_text = keys.distil.words != 0 or keys.distil.pairs != 0
    with distributed.together(), options_spelled("objective.distil.image."):
        try:
            teacher = open_network(keys.teacher, keys.distil.image, needs_text)
        except InputError as error:
            raise InputError(f"objective.teacher cannot be opened. {error}") from error
    return teacher
