"""The command `vlp cache`."""

from typing import Any

from vlp.cli.parsing import CommandOutput, Options, command, table
from vlp.errors import InputError
from vlp.utils.console import size_text


def add_command(commands: Any) -> None:
    """Add `vlp cache` to the parser."""
    add = command(commands, "cache", _cache, "show what the cache holds, or prune it").add_argument
    add("action", nargs="?", choices=("show", "prune"), metavar="ACTION", help="show, or prune")
    add("kinds", nargs="*", default=[], metavar="KIND", help="to prune, as shown (default: all)")
    add("--older-than", type=float, metavar="DAYS", help="since its last use (default: 30)")
    add("--keep-gb", type=float, metavar="N", help="prune the oldest until this much is left")
    add("--dry-run", action="store_true", help="count what would go, and remove nothing")


def _cache(options: Options) -> CommandOutput:
    from vlp.tools.cache import KINDS, inspect_cache, prune_cache

    limits = {"older_than": options.older_than, "keep_gb": options.keep_gb}
    if options.action == "prune":
        result = prune_cache(options.kinds, dry_run=options.dry_run, **limits)
        verb = "Would remove" if options.dry_run else "Removed"
        done = [f"{verb} {size_text(result.removed_bytes)} in {result.removed_entries:,} entries."]
    elif options.kinds or any(value is not None for value in limits.values()):
        raise InputError("Kinds and limits are for `vlp cache prune`.")
    else:
        result, done = inspect_cache(), []
    rows = [("kind", "holds", "entries", "size", "days unused")] + [
        (kind, KINDS[kind], f"{n['entries']:,}", size_text(n["bytes"]), f"{n['days_unused']:.0f}")
        for kind, n in result.kinds.items()
    ]
    total = f"{size_text(result.bytes)} in {result.folder}"
    return CommandOutput(result, "\n".join([*done, table(rows, left=2), total]))
