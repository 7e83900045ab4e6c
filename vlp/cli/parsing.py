"""What the commands share: the parser, argument types, source flags and plain tables."""

import argparse
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NoReturn

from vlp.errors import InputError

if TYPE_CHECKING:
    from vlp.data.sources import SourceOptions
    from vlp.inference import LoadOptions, Model

Options = argparse.Namespace

ANY_SOURCE = "shards, or anything that `vlp shards build` reads"
_DEVICES = "auto, cpu, cuda, cuda:N, mps"


@dataclass
class CommandOutput:
    """A command's result, as `data` for `--json` and as `text` for people."""

    data: dict[str, Any]
    text: str
    exit_code: int = 0


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError`, and takes overrides in any position."""

    def error(self, message: str) -> NoReturn:
        """Raise an `InputError` where argparse would print its usage and exit."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str]) -> Options:
        """Parse a command line, and refuse any word that is left over."""
        # A launcher adds this flag wherever it likes, and the environment says the same.
        words = [w for w in arguments if not w.startswith(("--local_rank=", "--local-rank="))]
        options, rest = self.parse_known_args(words)
        # Overrides may stand after a flag, where argparse has stopped collecting them.
        if hasattr(options, "overrides"):
            options.overrides = [*options.overrides, *(w for w in rest if not w.startswith("-"))]
            rest = [word for word in rest if word.startswith("-")]
        # A search's text and a comparison's data may stand there too.
        last = "data" if hasattr(options, "second") else "text"
        if getattr(options, last, "") is None and rest and not rest[0].startswith("-"):
            setattr(options, last, rest.pop(0))
        if rest:
            options.parser.error(f"unrecognized arguments: {' '.join(rest)}")
        return options


def command(
    commands: Any, name: str, run: Callable[[Options], CommandOutput], about: str, doing: str = ""
) -> Parser:
    """Add a subcommand that `run` carries out, and return its parser.

    `doing` is printed as it starts, because the imports alone take seconds.
    """
    parser = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
    parser.add_argument(
        "--json",
        action="store_true",
        default=argparse.SUPPRESS,
        help="print the result as one JSON object",
    )
    parser.set_defaults(run=run, parser=parser, doing=doing)
    return parser


def positive(text: str) -> int:
    """Parse an argument that is a whole number from 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1")
    return int(text)


def share(text: str) -> float:
    """Parse an argument that is a number from 0 to 1."""
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share from 0 to 1")
    return float(text)


def some_share(text: str) -> float:
    """Parse an argument that is a number above 0 and up to 1."""
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a share above 0 and up to 1, such as 0.8")


def _device_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"'{text}' is none of {_DEVICES}")
    return text


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add the flag `--device`."""
    about = f"{_DEVICES} (default: auto)"
    parser.add_argument("--device", type=_device_name, default="auto", metavar="D", help=about)


def add_model(parser: Parser, name: str = "model", device: bool = True, **more: Any) -> None:
    """Add the MODEL argument, and the flags of every command that opens a model."""
    forms = "a run, a model folder, a checkpoint file, timm:NAME, hf:NAME or open_clip:NAME/TAG"
    parser.add_argument(name, metavar="MODEL", help=forms, **more)
    add_loading_flags(parser, device)


def add_loading_flags(parser: Parser, device: bool = True) -> None:
    """Add the flags that `load_options` reads."""
    add = parser.add_argument
    add("--arch", metavar="NAME", help="of a bare checkpoint file: an open_clip name, or a config")
    add("--image-size", type=positive, metavar="N", help="in place of the model's own")
    add(
        "--allow-import",
        action="append",
        default=[],
        metavar="MODULE",
        help="a Python module that may be imported for the model's own tower or head (repeatable)",
    )
    if device:
        add_device(parser)
    else:
        parser.set_defaults(device="cpu")


def load_options(options: Options) -> "LoadOptions":
    """Return the keyword arguments for `vlp.load`, from the flags that `add_model` added."""
    return {
        "device": options.device,
        "image_size": options.image_size,
        "arch": options.arch,
        "allow_import": options.allow_import,
    }


def load_model(options: Options) -> "Model":
    """Load the model that the arguments of `add_model` describe."""
    from vlp.inference import load

    return load(options.model, **load_options(options))


def add_source_flags(parser: Parser) -> Any:
    """Add the flags that say how to read a data source, and return their group."""
    group = parser.add_argument_group("reading the source")
    add = group.add_argument
    add("--images", metavar="DIR", help="the folder that image names refer to")
    add(
        "--image-column",
        metavar="C",
        help="by name, by number from 1, or as a path such as a.*.b; commas give several",
    )
    add("--caption-column", metavar="C", help="likewise, or `none`; for shards, a JSON field")
    add("--caption-template", metavar="T", help="join columns, as in '{brand} {title}'")
    add("--label-column", metavar="C", help="the column of class labels")
    add("--caption-ending", metavar="END", help="of a folder's caption files, as in .tags")
    add(
        "--delimiter", metavar="CHAR", help="of a table, where the guess is wrong; or tab, or space"
    )
    add("--encoding", metavar="NAME", help="of a text file, where the guess is wrong")
    add("--sheet", metavar="NAME", help="of an xlsx workbook")
    add("--split", metavar="NAMES", help="read only these splits, as in train,restval")
    add(
        "--where",
        action="append",
        metavar="FIELD=VALUE",
        help="read only these rows, or with != all others (repeatable)",
    )
    return group


def source_options(options: Options) -> "SourceOptions":
    """Collect the values of the flags that `add_source_flags` added."""
    from vlp.data.sources import SourceOptions

    given = {field.name: getattr(options, field.name, None) for field in fields(SourceOptions)}
    return SourceOptions(**{name: value for name, value in given.items() if value is not None})


def scan_options(options: Options) -> Any:
    """Collect the flags that load the model and read the source, as keyword arguments."""
    from vlp.tools import ScanOptions

    return {name: getattr(options, name) for name in ScanOptions.__annotations__}


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Format rows as columns. The first `left` are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def with_counts(found: dict[str, Any], text: str, **labels: str) -> CommandOutput:
    """Build an output from a line of text, and a line for each labelled count that is not 0."""
    notes = [f"{label}: {found[key]:,}" for key, label in labels.items() if found[key]]
    return CommandOutput(found, "\n".join([text, *notes]))
