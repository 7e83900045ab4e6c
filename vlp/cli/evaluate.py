"""`vlp eval`"""

from typing import Any

from vlp.cli.parsing import (
    Options,
    Result,
    add_source_flags,
    command,
    positive,
    source_options,
    table,
)


def add_command(commands: Any) -> None:
    parser = command(commands, "eval", _evaluate, "score a model by a published protocol")
    add = parser.add_argument
    add(
        "task",
        choices=("zeroshot", "retrieval", "fewshot", "knn"),
        metavar="TASK",
        help="%(choices)s",
    )
    add(
        "model",
        metavar="MODEL",
        help="a run, a model folder, timm:NAME, hf:NAME or open_clip:NAME/TAG",
    )
    add("data", metavar="DATA", help="shards, or anything that `vlp shards build` reads")
    add("--train", metavar="DATA", help="fewshot: the images that the shots are drawn from")
    add("--shots", type=positive, metavar="N", help="fewshot: for each class (default: 10)")
    add("--classnames", metavar="FILE", help="zeroshot: one name on each line, in class order")
    add("--template", nargs="+", action="extend", metavar="TEXT", help="zeroshot: prompts with {}")
    add("--image-size", type=positive, metavar="N", help="in place of the model's own")
    add("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto", help="(default: auto)")
    add_source_flags(parser)


def _evaluate(options: Options) -> Result:
    from vlp.evaluate.tasks import EvalSettings, Evaluation
    from vlp.inference import load

    settings = EvalSettings(
        task=options.task,
        data=options.data,
        train=options.train,
        shots=options.shots,
        classnames=options.classnames,
        templates=options.template,
    )
    model = load(options.model, options.device, options.image_size)
    evaluation = Evaluation(settings, model.network.spec, model.name, source_options(options))
    found = evaluation.run(model) | {"model": options.model, "data": options.data}
    nouns = {"samples": "images", "captions": "captions", "classes": "classes", "shots": "shots"}
    counts = [f"{found[key]:,} {noun}" for key, noun in nouns.items() if key in found]
    counts += [f"{found['rejected']:,} rejected"] if found["rejected"] else []
    scores = table([(name, f"{value:.1%}") for name, value in found["metrics"].items()])
    return Result(found, f"{found['protocol']}: {', '.join(counts)}\n{scores}")
