"""`vlp train`: a whole run, or a dry run of it."""

import time
from contextlib import ExitStack, nullcontext
from typing import Any

from vlp import console, ranks
from vlp.data.loader import load_steps
from vlp.errors import InputError
from vlp.evaluate.tasks import Evaluation, check_model
from vlp.losses import recycled
from vlp.models.weights import named_tensors
from vlp.objectives.base import Objective, Step
from vlp.train import faults, flops, setup
from vlp.train.checkpoints import State
from vlp.train.loop import Loop
from vlp.train.recipe import Recipe
from vlp.train.run_folder import RunFolder
from vlp.train.setup import Job


def train(recipe: Recipe) -> dict[str, Any]:
    """Train, or resume. Every rank of a job calls this, and gets the summary."""
    if not recipe.run_dir:
        raise InputError("The recipe names no folder for the run. Add run_dir=FOLDER.")
    started = time.monotonic()
    with faults.explained(recipe.engine.timeout), ExitStack() as stack:
        stack.callback(recycled.release)
        recipe, device = setup.check_and_join(recipe)
        folder = RunFolder(recipe)
        ranks.on_leader(folder.check)
        corpus = setup.open_corpus(recipe)
        steps = recipe.train.total_steps(corpus.samples)
        ranks.on_leader(lambda: stack.enter_context(folder.held()))
        checkpoint = ranks.on_leader(lambda: folder.find_checkpoint(corpus, steps))

        objective = setup.build_objective(recipe, corpus, device, checkpoint)
        evaluation = _open_evaluation(recipe, objective)
        resumed = setup.restore(objective, checkpoint) if checkpoint else None
        if checkpoint and checkpoint.state.step == steps:
            console.note(f"{folder.path} has finished its {steps:,} steps.")
            state, spec = checkpoint.state, objective.network.spec
            weights = {name: tensor.detach() for name, tensor in named_tensors(objective).items()}
            ranks.on_leader(lambda: folder.begin(steps))
            # A kill may have come between the last checkpoint and the model.
            ranks.on_leader(lambda: folder.save_model(state, spec, weights, any_best=True))
            return _summary(folder, recipe, state, started)

        job = setup.start(recipe, objective, resumed)
        del resumed
        stack.callback(job.engine.close)
        stop_requests = stack.enter_context(faults.stop_requests())
        ranks.on_leader(lambda: folder.begin(job.state.step))
        _announce(job)
        loop = Loop(job, folder, evaluation)
        with ranks.less_patient():
            loop.run(stop_requests)
        scores = {"metrics": loop.scores} if loop.scores else {}
        return _summary(folder, recipe, job.state, started) | scores


def dry_run(recipe: Recipe) -> dict[str, Any]:
    """Check the recipe and the data, take real steps, and estimate. No run folder is made."""
    with faults.explained(recipe.engine.timeout), ExitStack() as stack:
        recipe, device = setup.check_and_join(recipe)
        corpus = setup.open_corpus(recipe)
        steps, found = recipe.train.total_steps(corpus.samples), None
        if recipe.run_dir:
            folder = RunFolder(recipe)
            ranks.on_leader(folder.check)
            found = ranks.on_leader(lambda: folder.find_checkpoint(corpus, steps, fetch=False))
        done = found.state.step if found else 0
        objective = setup.build_objective(recipe, corpus, device, found)
        _open_evaluation(recipe, objective)
        if found:  # a resumed objective is an empty frame, down to its vocabulary
            setup.restore(objective, found)
        parameters = sum(parameter.numel() for parameter in objective.parameters())
        job = setup.start(recipe, objective, dry_run=True)
        stack.callback(job.engine.close)
        _announce(job)
        timeout, losses, ends, counter = recipe.engine.timeout, [], [], flops.counter()
        # The first step pays for warming up, so the second is timed and the third is counted.
        # Those two are the run's last, at which every phase of a method is under way.
        with load_steps(
            job.stream, job.layout, range(3), device, objective.context.workers, timeout
        ) as data:
            for index, batches in enumerate(data):
                step = Step(steps if index else 1, steps, recipe.train.batch_size)
                with counter if index == 2 else nullcontext():
                    outcome = job.updater.step(batches, step, job.state.loss_scale, {"none": 0})
                losses.append(outcome.loss)
                ends.append(time.perf_counter())
    assert job.estimate is not None
    largest = -(-recipe.train.batch_size // (job.layout.world * job.layout.passes))
    return {
        "dry_run": True,
        "samples": corpus.samples,
        "shards": len(corpus.shards),
        "steps": steps,
        "steps_left": steps - done,
        "parameters": parameters,
        "micro_batch_size": largest,
        "loss": losses[0],
        "flops_per_sample": counter.get_total_flops() / sum(map(len, batches)),
        "seconds_per_step": ends[1] - ends[0],
        "estimated_seconds": (ends[1] - ends[0]) * (steps - done),
        "estimated_memory_bytes": job.estimate.needed(largest),
        "available_memory_bytes": job.estimate.available,
    }


def _open_evaluation(recipe: Recipe, objective: Objective) -> Evaluation | None:
    evaluation = None
    with ranks.together():
        if recipe.eval and ranks.rank() == 0:
            check_model(recipe.eval, objective.network, "The model of this run")
            evaluation = Evaluation(recipe.eval)
    return evaluation


def _announce(job: Job) -> None:
    recipe, layout, context = job.recipe, job.layout, job.objective.context
    corpus = context.corpus
    console.note(
        f"{recipe.objective.name}: {job.steps:,} steps of {layout.batch_size:,}, "
        f"{context.samples / corpus.samples:.1f} epochs of {corpus.samples:,} samples; "
        f"{layout.world} x {context.device.type}, {recipe.engine.precision}, {job.engine.name}"
        + (f" ZeRO-{recipe.engine.zero_stage}" if recipe.engine.zero_stage else "")
        + (f", {layout.passes} micro-batches" if layout.passes > 1 else "")
    )
    if job.state.step:
        console.note(f"Resuming after step {job.state.step:,}")


def _summary(folder: RunFolder, recipe: Recipe, state: State, started: float) -> dict[str, Any]:
    best = ranks.on_leader(folder.best)
    return {
        **({"best": {key: best[key] for key in ("metric", "score", "step")}} if best else {}),
        "run_dir": str(folder.path),
        "model": str(folder.path / "model"),
        "steps": state.step,
        "samples": state.step * recipe.train.batch_size,
        "loss": state.loss,
        "skipped": state.step - state.updates,
        "damaged": state.damaged,
        "captions_cut": state.captions_cut,
        "seconds": round(time.monotonic() - started, 1),
    }
