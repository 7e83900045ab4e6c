"""The commands `vlp train` and `vlp recipes`."""

from typing import TYPE_CHECKING, Any

from vlp.cli.parsing import CommandOutput, Options, Parser, command, table, with_counts

if TYPE_CHECKING:
    from vlp.train import DryRunResult, TrainResult

_RECIPE = "a YAML file, or a built-in name such as tiny/superclass"
_OVERRIDES: dict[str, Any] = {
    "nargs": "*",
    "default": [],
    "metavar": "key=value",
    "help": "changes to the recipe",
}


def add_recipe(parser: Parser) -> None:
    """Add the arguments that name a recipe and its overrides."""
    parser.add_argument("recipe", metavar="RECIPE", help=_RECIPE)
    parser.add_argument("overrides", **_OVERRIDES)


def add_commands(commands: Any) -> None:
    """Add `vlp recipes` and `vlp train` to the parser."""
    parser = command(
        commands, "recipes", _recipes, "list the built-in recipes, or print one resolved"
    )
    parser.add_argument("recipe", nargs="?", metavar="NAME", help=_RECIPE)
    parser.add_argument("overrides", **_OVERRIDES)

    parser = command(
        commands,
        "train",
        _train,
        "train by a recipe, or resume",
        "Checking the recipe and the data",
    )
    add_recipe(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check all, and estimate memory and time"
    )


def _recipes(options: Options) -> CommandOutput:
    from vlp.config import recipe_files

    if options.recipe is None:
        known = {name: recipe_files.summary(path) for name, path in recipe_files.built_in().items()}
        return CommandOutput({"recipes": known}, table(list(known.items()), left=2))
    import yaml

    from vlp.train.resolve import from_tree

    tree = recipe_files.read(options.recipe)
    if isinstance(tree.get("eval"), dict):
        tree["eval"].setdefault("data", "DATA")  # left to the user, and not needed to print it
    recipe = from_tree(recipe_files.override(tree, options.overrides)).as_dict()
    text = f"{recipe_files.header(options.recipe)}\n{yaml.safe_dump(recipe, sort_keys=False)}"
    return CommandOutput(recipe, text.strip())


def _train(options: Options) -> CommandOutput:
    from vlp.train import dry_run, train

    if options.dry_run:
        return _describe_dry_run(dry_run(options.recipe, options.overrides))
    return _describe_run(train(options.recipe, options.overrides))


def _describe_dry_run(estimate: "DryRunResult") -> CommandOutput:
    from vlp.utils.console import size_text, time_text

    needed = size_text(estimate.estimated_memory_bytes)
    free = size_text(estimate.available_memory_bytes)
    duration = time_text(estimate.estimated_seconds)
    rows = [
        ("data", f"{estimate.samples:,} samples in {estimate.shards:,} shards"),
        ("parameters", f"{estimate.parameters:,}"),
        ("GFLOP for a sample", f"{estimate.flops_per_sample / 1e9:,.3g}"),
        ("first loss", f"{estimate.loss:.3f}"),
        (
            "memory on a rank",
            f"about {needed} of {free}, at micro-batch {estimate.micro_batch_size}",
        ),
        ("time", f"about {duration} for {estimate.steps_left:,} steps"),
    ]
    return CommandOutput(estimate, table(rows, left=2))


def _describe_run(run: "TrainResult") -> CommandOutput:
    from vlp.utils.console import time_text

    loss = "" if run.loss is None else f", last loss {run.loss:.3f}"
    text = f"{run.steps:,} steps in {time_text(run.seconds)}{loss}: {run.model}"
    if best := run.best:
        text += (
            f"\nIt is the best by {best['metric']}: {best['score']:.1%} at step {best['step']:,}"
        )
    return with_counts(
        run, text, skipped="Skipped steps", damaged="Damaged samples", captions_cut="Cut captions"
    )
