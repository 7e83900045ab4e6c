"""`vlp demo`: run every stage on synthetic pictures.

It prints each command and then runs those very words, so a reader can repeat any stage.
"""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vlp.cli.parsing import CommandOutput, Options, command, table

Run = Callable[[Sequence[str]], CommandOutput]


def add_command(commands: Any, run: Run) -> None:
    """Add `vlp demo` to the parser's commands. `run` runs another command in this process."""
    parser = command(
        commands,
        "demo",
        partial(_demo, run),
        "run the whole pipeline on synthetic pictures",
        "Starting the demo",
    )
    parser.add_argument(
        "--out", default="demo", metavar="DIR", help="the folder to write (default: demo)"
    )


def _demo(run: Run, options: Options) -> CommandOutput:
    from vlp.data import synthetic
    from vlp.utils import console

    def vlp(*words: object) -> dict[str, Any]:
        arguments = [str(word) for word in words]
        console.note(f"\n$ vlp {shlex.join(arguments)}")
        result = run(arguments)
        console.note(result.text)
        return result.data

    out = Path(options.out)
    data, shards, tower, lit = (out / name for name in ("pictures", "shards", "tower", "lit"))
    console.note(f"Drawing synthetic pictures of coloured shapes in {data}")
    synthetic.write_demo_data(data)
    vlp("shards", "build", data / "train.csv", "--out", shards)
    vlp("train", "demo/superclass", f"data.train={shards}", f"run_dir={tower}")
    head = vlp("eval", "zeroshot", tower, data / "unseen")
    vlp("train", "demo/lit", f"data.train={shards}", f"init_from={tower}", f"run_dir={lit}")
    zeroshot = vlp("eval", "zeroshot", lit, data / "unseen", "--template", *synthetic.TEMPLATES)
    retrieval = vlp("eval", "retrieval", lit, data / "retrieval.csv")
    fewshot = vlp("eval", "fewshot", lit, data / "unseen", "--train", data / "shots")

    report = vlp("report", tower, lit, "--out", out / "report.html")

    chance = 1 / len(synthetic.UNSEEN)
    ceiling = synthetic.one_attribute_ceiling()
    scores = [
        ("zero-shot top-1, SuperClass head", head["metrics"]["top1"], chance),
        ("zero-shot top-1, after LiT", zeroshot["metrics"]["top1"], chance),
        ("10-shot top-1", fewshot["metrics"]["top1"], chance),
        ("text to image R@1", retrieval["metrics"]["text_to_image_r1"], 1 / retrieval["samples"]),
    ]
    rows = [(name, f"{score:.1%}", f"{by_luck:.1%}") for name, score, by_luck in scores]
    text = (
        f"\nSynthetic pictures: {len(synthetic.UNSEEN)} colour-shape pairs held out of training\n"
        f"{table([('', 'score', 'chance'), *rows])}\n"
        f"Colour alone, or shape alone, could score {ceiling:.1%} top-1 at most.\n"
        f"Open {report['out']} to see what it learned."
    )
    summary = {
        "synthetic": True,
        "out": str(out),
        "report": report["out"],
        "metrics": zeroshot["metrics"],
        "chance": chance,
        "one_attribute_ceiling": ceiling,
        "scores": [{"name": n, "score": s, "chance": c} for n, s, c in scores],
    }
    return CommandOutput(summary, text)
