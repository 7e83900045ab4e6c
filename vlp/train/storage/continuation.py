"""Whether a recipe may go on from a checkpoint: as it was, longer, or as a branch."""

import json
from dataclasses import replace
from pathlib import Path

from vlp.errors import InputError, abbreviated, first_line
from vlp.train.optim.optimizers import Anchors
from vlp.train.recipe import Recipe
from vlp.train.storage import checkpoints
from vlp.train.storage.checkpoints import Checkpoint
from vlp.utils import console, files

_NOTABLE_RISE = 1.5


def refuse_other_recipe(
    stored: Recipe, recipe: Recipe, where: object, of_parent: bool = False
) -> None:
    """Refuse a recipe that would give another result than the stored one."""
    changed = stored.differences(recipe)
    if of_parent:
        changed.pop("train.branch_from", None)
    if recipe.data.add_shards and len(recipe.data.sources) > len(stored.data.sources):
        changed.pop("data.weights", None)  # A new source needs a weight.
    if changed:
        listed = abbreviated(
            f"{k} was {json.dumps(a)}, now {json.dumps(b)}" for k, (a, b) in changed.items()
        )
        advice = "to branch from it" if of_parent else "to resume, or choose another run_dir"
        raise InputError(
            f"{where} holds a run of another recipe: {listed}. Restore those values {advice}."
        )


def check_length(checkpoint: Checkpoint, recipe: Recipe, steps: int, where: object) -> None:
    """Refuse another length unless it is asked for, and warn if it lifts the learning rate."""
    before, state = checkpoint.run["steps"], checkpoint.state
    if steps < before or (steps > before and not recipe.train.lengthen):
        hint = "Add train.lengthen=true to go on"
        if steps < before:
            hint = "To end it sooner, give a checkpoint as train.branch_from, in another run_dir"
        raise InputError(
            f"{where} holds a run of {before:,} steps, and train.steps is now {steps:,}. {hint}."
        )
    last, coming = (
        recipe.optimizer.learning_rate(
            state.step - 1, length, recipe.train.batch_size, state.anchors
        )
        for length in (before, steps)
    )
    if coming > _NOTABLE_RISE * last:
        console.warn(
            f"The longer schedule lifts the learning rate from {last:.2g} to {coming:.2g}. A run "
            "with optimizer.decay=hold keeps its rate, if it is lengthened before its cool-down."
        )


def parent_checkpoint(name: str) -> Checkpoint:
    """Read the checkpoint that `train.branch_from` names, or the newest one of that run."""
    path = Path(name).expanduser()
    try:
        if (path / checkpoints.STATE_FILE).exists():
            found: Checkpoint | None = checkpoints.read(path)
        else:
            found = checkpoints.newest_whole(path / "checkpoints")
    except files.NewerFormat:
        raise
    except (InputError, OSError) as error:
        raise InputError(f"The checkpoint {path} is damaged: {first_line(error)}.") from error
    if found is None:
        kept = [str(each) for each in checkpoints.listed(path.parent)]
        hint = f"These are kept: {abbreviated(kept)}" if kept else "Name a run or a checkpoint"
        raise InputError(f"train.branch_from={name} holds no checkpoint. {hint}.")
    return replace(found, is_of_parent=True)


def cool_down(parent: Checkpoint, recipe: Recipe, steps: int) -> Anchors:
    """Return the anchors of a branch, whose rate falls from the one that its parent had next."""
    state = parent.state
    if steps <= state.step:
        raise InputError(
            f"{parent.folder} has done {state.step:,} steps, and a branch counts on from there. "
            f"Set train.steps above that, such as {state.step + max(1, state.step // 4)}."
        )
    settings, size = recipe.optimizer, recipe.train.batch_size
    rate = settings.learning_rate(state.step, parent.run["steps"], size, state.anchors)
    if rate <= settings.final_lr:
        raise InputError(f"{parent.folder} has cooled down already. Name an earlier checkpoint.")
    return Anchors(branch_step=state.step, branch_lr=rate)
