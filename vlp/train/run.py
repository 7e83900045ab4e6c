"""The functions `train` and `dry_run`, which take a recipe from its checks to its summary."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from vlp import distributed
from vlp.config.recipe_files import Overrides
from vlp.data.corpus import Corpus
from vlp.data.loader import load_steps
from vlp.data.shards import retries
from vlp.errors import InputError, options_spelled
from vlp.evaluate.panel import open_sets
from vlp.evaluate.runner import Evaluation
from vlp.export import outlook
from vlp.losses import recycled
from vlp.models.io.weights import named_tensors
from vlp.objectives.base import Objective, Step
from vlp.train import setup, teacher
from vlp.train.loop import Loop
from vlp.train.monitor import advice, faults, flops, memory, start_scores
from vlp.train.monitor.memory_guard import MicroBatchTooLarge
from vlp.train.recipe import Recipe
from vlp.train.resolve import RecipeLike, resolve
from vlp.train.results import DryRunResult, TrainResult
from vlp.train.setup import Job
from vlp.train.storage.checkpoints import Checkpoint, State
from vlp.train.storage.run_folder import CONFIG_FILE, RunFolder
from vlp.utils import console, host


@host.library_call()
def train(recipe: RecipeLike, overrides: Overrides = ()) -> TrainResult:
    """Train a model by a recipe, or resume the run in its `run_dir`.

    `recipe` is a built-in name such as "cpu/superclass", a YAML file, or a dict with the same
    keys. `overrides` changes it, as in `{"data.train": "shards", "run_dir": "runs/a"}`. Under a
    launcher every rank calls this function, and every rank gets the result.
    """
    recipe = resolve(recipe, overrides)
    if not recipe.run_dir:
        raise InputError("The recipe names no folder for the run. Add run_dir=FOLDER.")
    return TrainResult(_until_it_fits(partial(_train, time.monotonic()), recipe))


@host.library_call()
def dry_run(recipe: RecipeLike, overrides: Overrides = ()) -> DryRunResult:
    """Check a recipe and its data, estimate the cost, and take three steps. Nothing is saved."""
    return DryRunResult(_until_it_fits(_dry_run, resolve(recipe, overrides)))


def _until_it_fits(
    attempt: Callable[[Recipe, torch.device, int | None], dict[str, Any]], recipe: Recipe
) -> dict[str, Any]:
    """Begin again with half the micro-batch whenever an `auto` one runs out of memory.

    A failed step has counted captions and left gradients behind, so everything is built anew.
    """
    # The only options that a run has in common with a command are those of its evaluation.
    with faults.explained(recipe.engine.timeout), options_spelled("eval."):
        recipe, device = setup.check_and_join(recipe)
        ceiling = None
        while True:
            try:
                return attempt(recipe, device, ceiling)
            except MicroBatchTooLarge as failed:
                ceiling = failed.size // 2
                console.warn(
                    f"A micro-batch of {failed.size:,} ran out of memory, so the run starts again "
                    f"with {ceiling:,} at most."
                )
            memory.release_cached(device)


def _train(
    started: float, recipe: Recipe, device: torch.device, ceiling: int | None
) -> dict[str, Any]:
    with ExitStack() as stack:
        stack.callback(recycled.release)
        folder = RunFolder(recipe)
        distributed.on_leader(folder.check)
        if (folder.path / CONFIG_FILE).exists():  # A requeued job may start within the outage.
            retries.expect_answers(recipe.data.sources)
        corpus = setup.open_corpus(recipe)
        steps = recipe.train.total_steps(corpus.samples)
        distributed.on_leader(lambda: stack.enter_context(folder.held()))
        checkpoint = distributed.on_leader(lambda: folder.find_checkpoint(corpus, steps))
        steps = _go_on_from(checkpoint, corpus, recipe)

        objective = setup.build_objective(recipe, corpus, device, checkpoint)
        evaluations = _open_evaluation(recipe, objective)
        resumed = setup.restore(objective, checkpoint) if checkpoint else None
        if checkpoint and checkpoint.state.step == steps:
            console.note(f"{folder.path} has finished its {steps:,} steps.")
            state = checkpoint.state
            spec = objective.network.spec
            weights = {name: tensor.detach() for name, tensor in named_tensors(objective).items()}
            distributed.on_leader(lambda: folder.begin(steps))
            # A kill may have come between the last checkpoint and the model.
            distributed.on_leader(lambda: folder.save_model(state, spec, weights, any_best=True))
            return _summary(folder, recipe, state, started)

        if resumed:
            start_scores.keep_comparable(resumed[0], recipe.eval)
        else:
            _advise(recipe, objective)
        # The objective was built beside an untrained teacher, so its faults have shown by now.
        if (first := teacher.recipe_of(recipe)) and not teacher.is_trained(first):
            console.note(f"The teacher is trained first, in {first.run_dir}")
            train(first)
            objective = setup.build_objective(recipe, corpus, device, checkpoint)
            resumed = setup.restore(objective, checkpoint) if checkpoint else None
        job = setup.start(recipe, objective, resumed, ceiling=ceiling)
        del resumed
        stack.callback(job.engine.close)
        stop_requests = stack.enter_context(faults.stop_requests())
        distributed.on_leader(lambda: folder.begin(job.state.step))
        _announce(job)
        loop = Loop(job, folder, evaluations.pop("", None), evaluations)
        with distributed.save_timeout(), job.updater.gradient.guard.watching():
            loop.run(stop_requests, saves_first=bool(checkpoint and checkpoint.is_of_parent))
        scores = {"metrics": loop.scores} if loop.scores else {}
        return _summary(folder, recipe, job.state, started) | scores


def _dry_run(recipe: Recipe, device: torch.device, ceiling: int | None) -> dict[str, Any]:
    with ExitStack() as stack:
        corpus = setup.open_corpus(recipe)
        machines = distributed.RankInfo.from_environment().machines
        warnings = distributed.on_leader(
            lambda: advice.warnings_for(recipe, corpus, corpus.samples, machines)
        )
        for warning in warnings:
            if warning not in advice.of_every_run(recipe, corpus, machines):
                console.warn(warning)
        steps = recipe.train.total_steps(corpus.samples)
        checkpoint = None
        if recipe.run_dir:
            folder = RunFolder(recipe)
            distributed.on_leader(folder.check)
            checkpoint = distributed.on_leader(
                lambda: folder.find_checkpoint(corpus, steps, fetch=False)
            )
        steps = _go_on_from(checkpoint, corpus, recipe)
        done = checkpoint.state.step if checkpoint else 0
        objective = setup.build_objective(recipe, corpus, device, checkpoint)
        _open_evaluation(recipe, objective)
        if checkpoint:  # A resumed objective is built empty, down to its vocabulary.
            setup.restore(objective, checkpoint)
        _advise(recipe, objective)
        parameters = sum(parameter.numel() for parameter in objective.parameters())
        job = setup.start(recipe, objective, dry_run=True, ceiling=ceiling)
        stack.callback(job.engine.close)
        _announce(job)
        _announce_estimate(job, steps - done)
        stack.enter_context(job.updater.gradient.guard.watching())
        timeout = recipe.engine.timeout
        losses, ends = [], []
        counter = flops.counter()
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
    largest = job.layout.largest_micro_batch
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
        "warnings": warnings,
    }


def _go_on_from(checkpoint: Checkpoint | None, corpus: Corpus, recipe: Recipe) -> int:
    """Give the corpus the order of any resumed run, and return the run's length on it."""
    corpus.places = checkpoint.places if checkpoint else None
    return recipe.train.total_steps(corpus.samples)


def _open_evaluation(recipe: Recipe, objective: Objective) -> dict[str, Evaluation]:
    evaluations = {}
    with distributed.together():
        if recipe.eval and distributed.rank() == 0:
            evaluations = open_sets(recipe.eval, objective.network, "The model of this run")
    return evaluations


def _advise(recipe: Recipe, objective: Objective) -> None:
    """Say before the long work what the user would otherwise learn only after it."""
    if distributed.rank() == 0:
        for note in (outlook.formats_of(objective.network), advice.unwatched(recipe, objective)):
            if note:
                console.note(note)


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


def _announce_estimate(job: Job, steps_left: int) -> None:
    """A real step may take minutes, or be killed for lack of memory, so this comes first."""
    estimate, layout = job.estimate, job.layout
    assert estimate is not None
    needed = console.size_text(estimate.needed(estimate.micro_batch_size))
    rate = flops.ASSUMED_UTILISATION * job.utilisation.peak * layout.world
    work = job.utilisation.flops_at(job.objective.context.samples) * layout.batch_size * steps_left
    console.note(
        f"Estimate: {needed} of {console.size_text(estimate.available)} on a rank, at micro-batch "
        f"{estimate.micro_batch_size:,}"
        + (
            f"; {console.time_text(work / rate)} at {flops.ASSUMED_UTILISATION:.0%} utilisation"
            if work
            else ""
        )
        + ". Three real steps follow."
    )
    if not estimate.fits:
        console.warn("That may not fit. Lower train.micro_batch_size, or set it to auto.")


def _summary(folder: RunFolder, recipe: Recipe, state: State, started: float) -> dict[str, Any]:
    best = distributed.on_leader(folder.best)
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
