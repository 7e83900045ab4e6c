"""`vlp eval`"""

from pathlib import Path
from typing import Any

from vlp.cli.parsing import (
    CommandOutput,
    Options,
    add_model,
    add_source_flags,
    command,
    load_model,
    positive,
    table,
)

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
    "zeroshot-seg",
    "linear-seg",
    "discovery",
)
_FEATURES = ("embedding", "pooled", "class", "mean", "class+mean", "projector")


def add_command(commands: Any) -> None:
    parser = command(commands, "eval", _evaluate, "score a model by a published protocol")
    add = parser.add_argument
    add("task", choices=TASKS, metavar="TASK", help="%(choices)s")
    add_model(parser)
    add("data", metavar="DATA", help="shards, or anything that `vlp shards build` reads")
    add("--limit", type=positive, metavar="N", help="score a seeded subset of the images")
    add("--out", type=Path, metavar="FILE", help="also write the whole result there, as JSON")
    add("--max-tokens", type=positive, metavar="N", help="vqa, caption: to write (default: 16, 40)")
    add("--no-cache", action="store_true", help="neither read nor keep cached features")
    add(
        "--precision",
        choices=("auto", "fp32", "bf16"),
        default="auto",
        metavar="P",
        help="of the networks: %(choices)s (default: auto, which is bf16 on a GPU that has it)",
    )

    add = parser.add_argument_group("probes").add_argument
    add("--train", metavar="DATA", help="the labelled images that a probe learns from")
    add("--train-images", metavar="DIR", help="their folder, where it is not --images")
    add("--train-split", metavar="NAMES", help="as --split, for --train")
    add("--train-limit", type=positive, metavar="N", help="learn from a seeded subset")
    add("--features", choices=_FEATURES, metavar="KIND", help="%(choices)s")
    add("--last-blocks", type=positive, metavar="N", help="join the features of N blocks")
    add(
        "--shots",
        type=positive,
        nargs="+",
        metavar="N",
        help="fewshot: for each class (default: 10)",
    )
    add("--k", type=positive, metavar="N", help="knn: neighbours (default: 20)")
    add("--temperature", type=float, metavar="T", help="knn: of their votes (default: 0.07)")
    add(
        "--weight-decay", metavar="X", help="linear, multilabel: a number (default: 0), or `search`"
    )

    add = parser.add_argument_group("prompts").add_argument
    add("--classnames", metavar="FILE", help="a name on each line, JSON, or the word `imagenet`")
    add(
        "--template",
        dest="templates",
        nargs="+",
        action="extend",
        metavar="TEXT",
        help="with {} for the name",
    )
    add("--template-file", metavar="FILE", help="a template on each line")

    add = parser.add_argument_group("masks").add_argument
    add("--masks", metavar="DIR", help="a PNG of class numbers for each image, with its name")
    add("--train-masks", metavar="DIR", help="the same for --train")
    add("--ignore", type=int, nargs="+", metavar="N", help="void values, beside 255")
    add(
        "--prompt-denoising",
        action="store_true",
        help="zeroshot-seg: drop classes that are never sure",
    )
    add("--key-smoothing", action="store_true", help="zeroshot-seg: smooth by the attention keys")
    add("--instance-masks", metavar="DIR", help="discovery: a PNG of object numbers for each image")
    add("--background", metavar="N", help="discovery: its value (default: 0), or `none`")
    add(
        "--clusters",
        type=positive,
        metavar="N",
        help="discovery: use k-means (default: 6 clusters)",
    )

    reading = add_source_flags(parser)
    reading.add_argument("--group-column", metavar="C", help="retrieval: its images are all right")


def _evaluate(options: Options) -> CommandOutput:
    from vlp.config.settings import validated
    from vlp.evaluate import results
    from vlp.evaluate.runner import Evaluation, check_model, extracting
    from vlp.evaluate.settings import EvalSettings
    from vlp.utils.files import check_replaceable

    given = {name: getattr(options, name) for name in EvalSettings.model_fields}
    settings = validated(EvalSettings, given, "--")
    if options.out:
        check_replaceable(options.out, results.KIND)
    model = load_model(options)
    check_model(settings, model.network, model.name)
    with extracting(model, not options.no_cache) as extractor:
        if extractor is None:
            return CommandOutput({}, "")
        found = Evaluation(settings).run(extractor)
    results.keep_with_run(Path(options.model).expanduser(), found)
    if options.out:
        results.write(options.out, found)
    return CommandOutput(
        {"format": results.KIND, "version": results.VERSION, **found}, _text(found)
    )


def _text(found: dict[str, Any]) -> str:
    nouns = {"samples": "images", "captions": "captions", "classes": "classes", "shots": "shots"}
    nouns |= {"samples": "questions"} if found["task"] == "vqa" else {}
    counts = [f"{found[key]:,} {noun}" for key, noun in nouns.items() if key in found]
    nouns = {"rejected": "rejected", "train_rejected": "rejected from --train"}
    counts += [f"{found[key]:,} {noun}" for key, noun in nouns.items() if found.get(key)]
    counts += ["in bf16"] if found["provenance"]["precision"] == "bf16" else []
    rows = [("", "score", "95% interval")]
    for name, value in found["metrics"].items():
        bounds = found["intervals"].get(name)
        rows.append((name, f"{value:.1%}", "{:.1%} to {:.1%}".format(*bounds) if bounds else ""))
    return f"{found['protocol']}: {', '.join(counts)}\n{table(rows)}"
