"""Helpers with which the scripts in `eval/` print, report errors and exit as `vlp` does."""

import argparse
import os
from collections.abc import Callable

from vlp.cli import as_command, explain, fail
from vlp.cli.parsing import CommandOutput
from vlp.errors import InputError, VlpError, abbreviated


def script_parser(about: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help shows a script's docstring as it is written."""
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=about, formatter_class=formatter)


def run_script(
    parser: argparse.ArgumentParser,
    work: Callable[[argparse.Namespace], None],
    arguments: list[str] | None = None,
) -> int:
    """Parse the arguments, run `work` on them, and return the exit code."""
    try:
        with as_command():
            work(parser.parse_intermixed_args(arguments))
    except (VlpError, OSError) as error:
        if os.environ.get("VLP_DEBUG"):
            raise
        error = error if isinstance(error, VlpError) else explain(error)
        return fail(str(error), error.exit_code)
    return 0


def print_table(output: CommandOutput) -> None:
    """Print the table of a sweep or a suite on rank 0, and raise an error if it is incomplete."""
    if output.text and os.environ.get("RANK", "0") == "0":
        print(output.text, flush=True)
    if output.exit_code:
        kind = InputError if output.exit_code == InputError.exit_code else VlpError
        missing = abbreviated(f"'{name}'" for name in output.data["failures"])
        raise kind(f"The table lacks {missing}. The warnings above say why.")
