"""`vlp eval`."""

import ast
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlp.cli.parsing import (
    CommandOutput,
    Options,
    Parser,
    add_model,
    add_source_flags,
    command,
    load_options,
    positive,
    table,
)

if TYPE_CHECKING:
    from vlp.evaluate import EvalResult

TASKS = (
    "zeroshot",
    "retrieval",
    "fewshot",
    "knn",
    "linear",
    "attentive",
    "classify",
    "segment",
    "detect",
    "vqa",
    "caption",
    "multilabel",
    "tags",
    "zeroshot-seg",
    "linear-seg",
    "discovery",
)
_FEATURES = ("embedding", "pooled", "class", "mean", "class+mean", "projector")


@cache
def _field_docstrings() -> dict[str, str]:
    """The docstring of each field of `EvalSettings`, in the style of a flag's help.

    They are read from the source, because importing pydantic would triple the time of `--help`.
    """
    module = ast.parse((Path(__file__).parents[1] / "evaluate/settings.py").read_bytes())
    (settings,) = (
        n for n in module.body if isinstance(n, ast.ClassDef) and n.name == "EvalSettings"
    )
    docstrings = {}
    for pair in pairwise(settings.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join((text[0].lower() + text[1:]).split()).rstrip(".")
    return docstrings


def add_command(commands: Any) -> None:
    """Add `vlp eval`."""
    parser = command(
        commands, "eval", _evaluate, "score a model by a published protocol", "Loading the model"
    )
    add = parser.add_argument
    add("task", choices=TASKS, metavar="TASK", help="%(choices)s")
    add_model(parser)
    add("data", metavar="DATA", help=_field_docstrings()["data"])
    add("--out", type=Path, metavar="FILE", help="also write the result there, as JSON")
    add("--no-cache", action="store_true", help="neither read nor keep cached features")
    add_task_flags(parser)


def add_task_flags(parser: Parser, for_all_tasks: bool = True) -> None:
    """Add the fields of `EvalSettings` as flags, or only those that `compare` takes."""

    def add(group: Any, flag: str, **details: Any) -> None:
        action = group.add_argument(flag, **details)
        action.help = _field_docstrings()[action.dest]

    add(parser, "--limit", type=positive, metavar="N")
    add(
        parser,
        "--precision",
        choices=("auto", "fastest", "fp32", "bf16"),
        default="auto",
        metavar="P",
    )

    probes = parser.add_argument_group("probes")
    add(probes, "--train", metavar="DATA")
    add(probes, "--train-images", metavar="DIR")
    add(probes, "--train-split", metavar="NAMES")
    add(probes, "--train-limit", type=positive, metavar="N")
    add(probes, "--features", choices=_FEATURES, metavar="KIND")
    add(probes, "--last-blocks", type=positive, metavar="N")
    add(probes, "--shots", type=positive, nargs="+", metavar="N")
    add(probes, "--k", type=positive, metavar="N")
    add(probes, "--temperature", type=float, metavar="T")
    add(probes, "--weight-decay", metavar="X")

    prompts = parser.add_argument_group("prompts")
    add(prompts, "--classnames", metavar="FILE")
    add(prompts, "--template", dest="templates", nargs="+", action="extend", metavar="TEXT")
    add(prompts, "--template-file", metavar="FILE")

    add(add_source_flags(parser), "--group-column", metavar="C")

    masks = parser.add_argument_group("masks")
    add(masks, "--masks", metavar="DIR")
    add(masks, "--ignore", type=int, nargs="+", metavar="N")
    add(masks, "--instance-masks", metavar="DIR")
    add(masks, "--background", metavar="N")
    add(masks, "--clusters", type=positive, metavar="N")
    if not for_all_tasks:
        return
    add(masks, "--grid", type=positive, metavar="N")
    add(masks, "--train-masks", metavar="DIR")
    add(masks, "--prompt-denoising", action="store_true")
    add(masks, "--key-smoothing", action="store_true")
    add(parser, "--max-tokens", type=positive, metavar="N")

    tags = parser.add_argument_group("tags")
    add(tags, "--words", metavar="FILE")
    add(tags, "--top-words", type=positive, metavar="N")


def task_options(options: Options) -> dict[str, Any]:
    """Collect the task, the data and the flags of `add_task_flags`, as keyword arguments."""
    from vlp.evaluate.settings import EvalSettings

    return {
        name: value for name, value in vars(options).items() if name in EvalSettings.model_fields
    }


def _evaluate(options: Options) -> CommandOutput:
    from vlp.evaluate import evaluate

    keywords: dict[str, Any] = task_options(options) | load_options(options)
    result = evaluate(model=options.model, out=options.out, no_cache=options.no_cache, **keywords)
    return CommandOutput(result, _describe(result))


def _describe(result: "EvalResult") -> str:
    samples = "questions" if result.task == "vqa" else "images"
    sizes = {"samples": samples, "captions": "captions", "classes": "classes", "shots": "shots"}
    sizes |= {"classes": "words"} if result.task == "tags" else {}
    losses = {"rejected": "rejected", "train_rejected": "rejected from --train"}
    counts = [f"{result[key]:,} {noun}" for key, noun in sizes.items() if key in result]
    counts += [f"{result[key]:,} {noun}" for key, noun in losses.items() if result.get(key)]
    if result.provenance["precision"] == "bf16":
        counts.append("in bf16")
    rows = [("", "score", "95% interval")]
    for name, value in result.metrics.items():
        bounds = result.intervals.get(name)
        rows.append((name, f"{value:.1%}", "{:.1%} to {:.1%}".format(*bounds) if bounds else ""))
    lines = [f"{result.protocol}: {', '.join(counts)}", table(rows)]
    if calibration := result.get("calibration"):
        error = calibration["error"]
        lines.append(f"Chance is {result['chance']:.1%}. The calibration error is {error:.1%}.")
        lines += [
            f"{each['tags']:,} tags are above {each['from']}: {each['precision']:.1%} are right, "
            f"at a mean probability of {each['probability']:.1%}."
            for each in calibration["above"]
        ]
    return "\n".join(lines)
