"""The `vlp` command: argument parsing and printing. Heavy imports wait until a command runs."""

import atexit
import errno
import gc
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from vlp import __version__
from vlp.cli import cache, compare, demo, evaluate, plan, shards, studies, train, use
from vlp.cli.parsing import CommandOutput, Parser
from vlp.errors import FLAGS, InputError, VlpError, options_spelled
from vlp.utils import console, host

_BAD_PATH = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EROFS)
_SECONDS_FOR_FIRST_RANK = 3


def build_parser() -> Parser:
    """Return the parser of every command."""
    parser = Parser(prog="vlp", description="Vision-language pretraining, from captions to scores.")
    parser.add_argument("--version", action="version", version=f"vlp {__version__}")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    demo.add_command(commands, run)
    shards.add_commands(commands)
    train.add_commands(commands)
    plan.add_command(commands)
    evaluate.add_command(commands)
    studies.add_commands(commands)
    compare.add_commands(commands)
    use.add_commands(commands)
    cache.add_command(commands)
    return parser


def run(arguments: Sequence[str]) -> CommandOutput:
    """Run one command in this process, and return its result unprinted."""
    options = build_parser().parse(arguments)
    with as_command():
        return options.run(options)


@contextmanager
def as_command() -> Iterator[None]:
    """Inside this context, messages are printed and name flags, as a command's do."""
    with console.printing(), options_spelled(FLAGS), host.library_call():
        yield


def take_process() -> None:
    """Set the process up for one command, with no host program to consider."""
    host.own_process()
    collect_garbage_seldom()


def collect_garbage_seldom() -> None:
    """torch's imports make a million lasting objects, and walking them is a third of a start."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, print its result or its error, and return the exit code."""
    if arguments is None:  # Only the `vlp` script gives none, and the process is then ours.
        arguments = sys.argv[1:]
        take_process()
    try:
        options = build_parser().parse(arguments or ["--help"])
        with _stdout_to_stderr(), as_command():
            if options.doing:
                console.note(f"{options.doing} ...")
            result = options.run(options)
    except KeyboardInterrupt:
        return fail("Interrupted.", 130)
    except (VlpError, OSError) as error:
        if os.environ.get("VLP_DEBUG"):
            raise
        error = error if isinstance(error, VlpError) else explain(error)
        return fail(str(error), error.exit_code, as_json="--json" in arguments)
    if "vlp.distributed" in sys.modules:
        sys.modules["vlp.distributed"].leave()
    if os.environ.get("RANK", "0") == "0":
        _print(json.dumps(result.data) if options.json else result.text)
    return result.exit_code


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(
            console.printable(text).encode(encoding, "backslashreplace").decode(encoding),
            flush=True,
        )
    except BrokenPipeError:  # The reader has left, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def explain(error: OSError) -> VlpError:
    """Turn an error of the file system into one that says what to do."""
    where = error.filename or "a file"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return VlpError(
            f"The disk is full: cannot write {where} ({error.strerror}). Free some space and run "
            "the same command again; what was finished is kept."
        )
    kind = InputError if error.errno in _BAD_PATH else VlpError
    return kind(f"Cannot use {where}: {error.strerror or error}.")


def fail(message: str, code: int, as_json: bool = False) -> int:
    """Print an error and return its exit code. A rank of a larger job exits at once."""
    rank = os.environ.get("RANK", "0")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Most errors strike every rank. The launcher ends the others when the first has spoken.
        time.sleep(_SECONDS_FOR_FIRST_RANK)
    prefix = "vlp" if rank == "0" else f"vlp (rank {rank})"
    print(f"{prefix}: {console.printable(message)}", file=sys.stderr, flush=True)
    if as_json and rank == "0":
        _print(json.dumps({"error": message, "exit_code": code}))
    if os.environ.get("WORLD_SIZE", "1") != "1":
        os._exit(code)  # An orderly end would wait for ranks that may be inside a collective.
    return code


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Libraries print as they like, some from C++, and stdout must hold the result alone."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
