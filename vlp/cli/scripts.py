"""For the scripts in `eval/`: they report errors and exit as the `vlp` command does."""

import argparse
from collections.abc import Callable

from vlp.cli import as_command, explain, fail
from vlp.errors import VlpError


def script_parser(about: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=about, formatter_class=formatter)


def run_script(
    parser: argparse.ArgumentParser,
    work: Callable[[argparse.Namespace], None],
    arguments: list[str] | None = None,
) -> int:
    """Parse the arguments and run `work` on them. Returns the exit code."""
    try:
        with as_command():
            work(parser.parse_intermixed_args(arguments))
    except (VlpError, OSError) as error:
        error = error if isinstance(error, VlpError) else explain(error)
        return fail(str(error), error.exit_code)
    return 0
