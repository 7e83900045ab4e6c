"""`vlp train` and `vlp recipes`."""

from typing import Any

from vlp.cli.parsing import CommandOutput, Options, Parser, command, table, with_counts

_RECIPE = "a YAML file, or a built-in name such as tiny/superclass"
_OVERRIDES: dict[str, Any] = {
    "nargs": "*",
    "default": [],
    "metavar": "key=value",
    "help": "changes to the recipe",
}


def add_recipe(parser: Parser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=_RECIPE)
    parser.add_argument("overrides", **_OVERRIDES)


def add_commands(commands: Any) -> None:
    parser = command(
        commands, "recipes", _recipes, "list the built-in recipes, or print one resolved"
    )
    parser.add_argument("recipe", nargs="?", metavar="NAME", help=_RECIPE)
    parser.add_argument("overrides", **_OVERRIDES)

    parser = command(commands, "train", _train, "train by a recipe, or resume")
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
    return CommandOutput(recipe, yaml.safe_dump(recipe, sort_keys=False).rstrip())


def _train(options: Options) -> CommandOutput:
    from vlp.train.resolve import resolve
    from vlp.train.run import dry_run, train
    from vlp.utils.console import size_text, time_text

    recipe = resolve(options.recipe, options.overrides)
    if options.dry_run:
        found = dry_run(recipe)
        needed, free = (size_text(found[f"{k}_memory_bytes"]) for k in ("estimated", "available"))
        rows = [
            ("data", f"{found['samples']:,} samples in {found['shards']:,} shards"),
            ("parameters", f"{found['parameters']:,}"),
            ("GFLOP for a sample", f"{found['flops_per_sample'] / 1e9:,.3g}"),
            ("first loss", f"{found['loss']:.3f}"),
            (
                "memory on a rank",
                f"about {needed} of {free}, at micro-batch {found['micro_batch_size']}",
            ),
            (
                "time",
                f"about {time_text(found['estimated_seconds'])} for {found['steps_left']:,} steps",
            ),
        ]
        return CommandOutput(found, table(rows, left=2))
    found = train(recipe)
    loss = "" if found["loss"] is None else f", last loss {found['loss']:.3f}"
    text = f"{found['steps']:,} steps in {time_text(found['seconds'])}{loss}: {found['model']}"
    if best := found.get("best"):
        text += (
            f"\nIt is the best by {best['metric']}: {best['score']:.1%} at step {best['step']:,}"
        )
    return with_counts(
        found, text, skipped="Skipped steps", damaged="Damaged samples", captions_cut="Cut captions"
    )
