"""From a recipe to everything that a step needs. Cheap checks come first."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from vlp import distributed
from vlp.data.corpus import Corpus
from vlp.data.loader import Layout
from vlp.data.stream import Stream
from vlp.errors import InputError, abbreviated, first_line
from vlp.models.heads.token_head import TokenHead
from vlp.models.io.weights import load_exactly, named_tensors
from vlp.models.network import Network, NetworkSpec
from vlp.objectives import objective_class
from vlp.objectives.base import Context, Objective
from vlp.train import teacher
from vlp.train.engine import Engine, choose_engine
from vlp.train.engine.deepspeed_config import zero_stage
from vlp.train.monitor import advice, memory
from vlp.train.monitor.flops import Utilisation
from vlp.train.monitor.memory_guard import GUARDED_STEPS, MemoryGuard
from vlp.train.monitor.metrics import check_dashboards
from vlp.train.optim.optimizers import LossScale
from vlp.train.recipe import Recipe, TrainSettings
from vlp.train.step import acceleration, trial
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.train.step.update import Updater
from vlp.train.storage import checkpoints
from vlp.train.storage.checkpoints import Checkpoint, State
from vlp.utils import console, devices, host, rng

_FIRST_LOSS_SCALE = 2.0**16


@dataclass
class Job:
    """Everything that one rank needs to take steps."""

    recipe: Recipe
    steps: int
    state: State
    objective: Objective
    engine: Engine
    updater: Updater
    stream: Stream
    layout: Layout
    estimate: memory.Estimate | None
    utilisation: Utilisation


def check_and_join(recipe: Recipe) -> tuple[Recipe, torch.device]:
    """Refuse what cannot run here, and join the other ranks. Returns the recipe as it will run."""
    place = distributed.RankInfo.from_environment()
    recipe = recipe.model_copy(deep=True)
    check_batch_size(recipe, place.world)
    device = distributed.pick_device(recipe.engine.device)
    if recipe.engine.precision != "fp16":
        recipe.engine.precision = devices.pick_precision(recipe.engine.precision, device)
    if recipe.engine.precision == "fp16" and device.type != "cuda":
        raise InputError("engine.precision=fp16 needs a CUDA device. Use bf16 or fp32.")
    engine = choose_engine(recipe.engine, device, place.world)
    recipe.engine.zero_stage = zero_stage(recipe, place.world)
    engine.check(recipe)
    acceleration.compiles(recipe.engine, device)
    check_dashboards(recipe.log)
    distributed.limit_threads()
    if place.world > 1:
        distributed.join(device, recipe.engine.timeout)
    _restore_generators_later(device)
    return recipe, device


def _restore_generators_later(device: torch.device) -> None:
    """Record a GPU's generator here, because the library call may have begun before CUDA had."""
    if device.type == "cuda":
        host.undo_later(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    elif torch.backends.mps.is_available():
        host.undo_later(torch.mps.set_rng_state, torch.mps.get_rng_state())


def check_batch_size(recipe: Recipe, world: int) -> None:
    """Refuse a batch that would leave a rank without a sample."""
    if recipe.train.batch_size < world:
        raise InputError(
            f"train.batch_size={recipe.train.batch_size} is smaller than the {world} ranks that "
            "share it. Raise it, or start fewer ranks."
        )


def open_corpus(recipe: Recipe) -> Corpus:
    """Find and index the training shards on rank 0, and give every rank the result."""
    needs_captions = objective_class(recipe.objective.name).reads_captions(recipe.objective)
    corpus = distributed.on_leader(lambda: Corpus.open(recipe.data, needs_captions))
    machines = distributed.RankInfo.from_environment().machines
    for warning in advice.of_every_run(recipe, corpus, machines):
        console.warn(warning)
    return corpus


def build_objective(
    recipe: Recipe,
    corpus: Corpus,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    taught: bool = True,
) -> Objective:
    """Build the objective and its network on the CPU, with the same weights on every rank.

    Without `taught`, any teacher is left out, and the objective is only good to look at.
    """
    cores = distributed.RankInfo.from_environment().cores
    context = context_of(recipe, corpus, device, 0 if device.type == "cpu" else cores - 1)
    if taught:
        context = replace(context, teacher=teacher_of(recipe, corpus, device))
    if checkpoint:
        run = checkpoint.run
        context = replace(
            context, resumed=NetworkSpec(**run["network"]), revision=run.get("revision", 1)
        )
    devices.seed_generators(rng.key(recipe.train.seed, "weights"))
    objective = objective_class(recipe.objective.name)(recipe.objective, context).train()
    _warn_if_unloadable(objective)
    if recipe.data.negatives_field and not objective.inputs.negatives:
        raise InputError(
            f"data.negatives_field is for a contrastive loss, and {recipe.objective.name} has "
            "none. Leave it out."
        )
    if recipe.init_from and objective.continues and not checkpoint:
        _continue_run(objective, Path(recipe.init_from).expanduser())
    return objective


def teacher_of(recipe: Recipe, corpus: Corpus, device: torch.device) -> Network | None:
    """Open the recipe's teacher, if it has one."""
    return teacher.load(recipe, lambda first: build_objective(first, corpus, device).network)


def _warn_if_unloadable(objective: Objective) -> None:
    """Try an outside objective's model now, and not after training. Tests cover the others."""
    methods = [type(each) for each in objective.modules() if isinstance(each, Objective)]
    is_outside = any(not method.__module__.startswith("vlp.") for method in methods)
    if is_outside and (problem := objective.network.loading_problem()):
        console.warn(f"The model of this run will not load. {problem}")


def context_of(recipe: Recipe, corpus: Corpus, device: torch.device, usual_workers: int) -> Context:
    """Collect what an objective may know of its run."""
    return Context(
        model=recipe.model,
        init_from=recipe.init_from,
        corpus=corpus,
        samples=recipe.train.total_steps(corpus.samples) * recipe.train.batch_size,
        device=device,
        precision=recipe.engine.precision,
        workers=usual_workers if recipe.data.workers is None else recipe.data.workers,
        batch_size=recipe.train.batch_size,
        seed=recipe.train.seed,
    )


def _continue_run(objective: Objective, run: Path) -> None:
    """Take every tensor of an earlier run of a method that this one extends."""

    def stored() -> dict[str, Tensor] | None:
        newest = checkpoints.newest_whole(run / "checkpoints")
        is_kin = newest and newest.run["recipe"]["objective"]["name"] in objective.continues
        return newest.tensors()[0] if newest and is_kin else None

    if (weights := distributed.on_leader(stored)) is None:
        console.note(
            f"{run} is no run of {abbreviated(objective.continues)}, so the heads start anew."
        )
        return
    fresh = {name: tensor.detach() for name, tensor in named_tensors(objective).items()}
    load_exactly(objective, fresh | weights, f"this recipe's tower and heads, from {run}")
    console.note(f"The student, the teacher and their heads come from {run}.")


def restore(objective: Objective, checkpoint: Checkpoint) -> tuple[State, dict[str, Tensor]]:
    """Load the weights. Returns the run's and the optimiser's state, which wait for the engine."""
    # Machines that do not see rank 0's very checkpoint get the tensors from it.
    shared = all(distributed.gather_objects(checkpoint.is_here()))
    with distributed.together():
        weights, optimizer = (
            checkpoint.tensors() if shared else distributed.on_leader(checkpoint.tensors)
        )
    load_exactly(objective, weights, f"this recipe's model, from {checkpoint.folder}")
    _unlock_trained_projection(objective, optimizer)
    if checkpoint.adds_shards:
        _grow_heads(objective, optimizer)
    return checkpoint.state, optimizer


def _unlock_trained_projection(objective: Objective, optimizer: dict[str, Tensor]) -> None:
    """Let an image projection that has trained so far train on.

    LoRA locks the projection of a trained pair and not a new one. On a resume both come from the
    checkpoint, and only the optimiser's state tells them apart.
    """
    trained = {key.rpartition("/")[0] for key in optimizer}
    for name, parameter in objective.named_parameters():
        if name.startswith("network.joint.projection.") and name in trained:
            parameter.requires_grad_(True)


def _grow_heads(objective: Objective, optimizer: dict[str, Tensor]) -> None:
    """Give each head of seen tokens, and its optimiser's state, rows for the new tokens."""
    heads = [m for m in objective.modules() if isinstance(m, TokenHead) and m.spec.rows]
    for head in heads:
        moved = head.grow(objective.context.seen_tokens(head.spec.text_form()))
        tensors = named_tensors(objective).items()
        names = {name for name, each in tensors if each is head.weight or each is head.bias}
        for key, state in optimizer.items():
            if key.rpartition("/")[0] in names:
                grown = state.new_zeros(len(head.bias), *state.shape[1:])
                optimizer[key] = grown.index_copy_(0, moved, state)
        console.note(f"The head gets {len(head.bias) - len(moved):,} rows for new tokens.")


def start(
    recipe: Recipe,
    objective: Objective,
    resumed: tuple[State, dict[str, Tensor]] | None = None,
    dry_run: bool = False,
    ceiling: int | None = None,
) -> Job:
    """Move the objective to its device, size the micro-batches and start the engine.

    `ceiling` bounds an `auto` micro-batch, after a larger one has run out of memory.
    """
    context, train = objective.context, recipe.train
    steps = train.total_steps(context.corpus.samples)
    first_sizes = _first_sizes(objective, train, steps)
    objective.to(context.device)
    if objective.reads_pooled_only:
        objective.network.image.tower.skip_last_block_patches()
    if not dry_run:
        objective.prepare()
    layers = LayoutInvariantLayers(objective, train.seed)
    stream = Stream(context.corpus, objective.inputs, train.seed)
    sized = Stream(context.corpus, objective.inputs, train.seed, first_sizes)
    utilisation = Utilisation(objective, layers, sized, recipe)
    if train.activation_checkpointing:
        checkpoint_activations(objective)

    size, estimate = train.micro_batch_size, None
    if size == "auto" or dry_run:
        sizer = memory.real_sizer(
            objective, layers, stream, recipe, resumed[0].step if resumed else 0
        )
        with distributed.together():
            flops = utilisation.flops_at(context.samples)
            estimate = sizer.choose(flops, ceiling) if size == "auto" else sizer.estimate(size)
        estimate = memory.agreed(estimate)
        size = estimate.micro_batch_size
        memory.release_cached(context.device)
    layout = Layout(train.batch_size, distributed.world(), distributed.rank(), size)

    order = trial.gradient_order(objective, layers, stream) if layout.world > 1 else []
    acceleration.accelerate(objective, recipe.engine)
    engine = choose_engine(recipe.engine, context.device, layout.world)(
        objective, recipe, context.device, order
    )
    fp16 = recipe.engine.precision == "fp16"
    fresh = State(loss_scale=LossScale(_FIRST_LOSS_SCALE if fp16 else 1.0, dynamic=fp16))
    fresh.anchors = recipe.optimizer.first_anchors(steps)
    state, optimizer_state = resumed or (fresh, None)
    engine.restore_optimizer(optimizer_state, state.updates)
    updater = Updater(objective, engine, layers, layout, recipe.optimizer, state.anchors)
    if train.micro_batch_size == "auto":
        guard = MemoryGuard(context.device, layout.largest_micro_batch, GUARDED_STEPS)
        updater.gradient.guard = guard
    stream = stream if dry_run else sized  # A dry run gives the cost of the largest steps.
    return Job(
        recipe, steps, state, objective, engine, updater, stream, layout, estimate, utilisation
    )


def _first_sizes(objective: Objective, train: TrainSettings, steps: int) -> list[tuple[int, int]]:
    """Check `train.first_sizes`, and return each size with the position at which it ends."""
    encoder = objective.network.image
    if train.first_sizes and not objective.takes_any_size:
        raise InputError("This objective works at one image size. Leave out train.first_sizes.")
    for _, size in train.first_sizes or []:
        if size > encoder.spec.size:
            raise InputError(
                f"train.first_sizes has {size} px, and the tower {encoder.spec.size}. Give smaller "
                "sizes, or set it to null."
            )
        encoder.check_size(size, "Change train.first_sizes.")
    return [(round(end * steps) * train.batch_size, px) for end, px in train.first_sizes or []]


def checkpoint_activations(objective: Objective) -> None:
    """Turn on activation checkpointing in every module that trains and offers it."""
    for module in objective.modules():
        enable = getattr(module, "checkpoint_activations", None)
        if enable and any(parameter.requires_grad for parameter in module.parameters()):
            try:
                enable()
            except (AssertionError, ValueError, NotImplementedError) as error:
                raise InputError(
                    f"This tower cannot checkpoint its activations: {first_line(error)}. "
                    "Set train.activation_checkpointing=false."
                ) from error
