"""DCL against SimCLR at three batch sizes, and OCL's ablation beside MAE, on CIFAR-10."""

import math
from functools import partial
from statistics import mean
from typing import Any

from eval.claims.estimates import Scores
from eval.claims.lab import Findings, Lab, over_seeds
from vlp.studies.study_file import build_study
from vlp.train import dry_run

_BATCHES = (8, 32, 256)
_OCL_SAMPLES = 50_000
_OCL_SIDES = {
    "OCL, T-SP as in the code": [],
    "OCL, T-SP at kappa 64": ["objective.kappa=64", "objective.learn_temperature=true"],
    "OCL, the cosine": ["objective.similarity=cosine"],
    # The code's T-SP nearly halves the cosine, and so acts as a doubled temperature would.
    "OCL, the cosine at twice the temperature": [
        "objective.similarity=cosine",
        "objective.temperature=0.14",
    ],
}


def coupling(history: list[dict[str, Any]]) -> tuple[float, float]:
    """Return the factor's mean and coefficient of variation, over the second half of a run."""
    late = [line for line in history if 2 * line["step"] > history[-1]["step"]]
    first, second = (mean(line[key] for line in late) for key in ("coupling", "coupling_squared"))
    return first, math.sqrt(max(0.0, second - first**2)) / first


def _two_views(lab: Lab, words: list[str]) -> tuple[Scores, Scores, Scores]:
    data = f"data.train={lab.cifar('train')}"
    runs = [lab.train(*words, data, f"train.seed={seed}") for seed in lab.seeds]
    means, variations = zip(*(coupling(run.history) for run in runs), strict=True)
    top1 = over_seeds((lab.probe(run.model, "knn") for run in runs), "top1")
    return top1, Scores.of_runs(means), Scores.of_runs(variations)


def dcl(lab: Lab) -> Findings:
    """Run the built-in study `dcl`, and also read the coupling factor from the logs."""
    _ = lab.cifar("train"), lab.cifar("test")
    study = build_study("dcl")
    shared = [word for word in study.overrides if not word.startswith("eval.")]
    rows = {name: [*words, *shared] for name, words in study.rows.items()}
    sides = lab.each(partial(_two_views, lab), rows)
    table = [["batch", "SimCLR", "DCL", "SimCLR's coupling factor", "its variation"]]
    leads, means, variations = {}, {}, {}
    for batch in _BATCHES:
        coupled, means[batch], variations[batch] = sides[f"SimCLR, batch {batch}"]
        decoupled = sides[f"DCL, batch {batch}"][0]
        leads[batch] = decoupled - coupled
        shown = coupled, decoupled, means[batch], variations[batch]
        table.append([str(batch), *(str(each.estimate()) for each in shown)])
    least, most = min(_BATCHES), max(_BATCHES)
    gaps = {f"lead at {batch}": lead for batch, lead in leads.items()}
    gaps["lead grows"] = leads[least] - leads[most]
    gaps["factor shrinks"] = means[most] - means[least]
    gaps["factor varies"] = variations[least] - variations[most]
    return Findings(table, {name: gap.estimate() for name, gap in gaps.items()})


def _tuned(lab: Lab, words: list[str]) -> str:
    return lab.tuned(*words)


def _masked(lab: Lab, words: list[str]) -> tuple[int, Scores]:
    runs = [lab.train(*words, f"train.seed={seed}") for seed in lab.seeds]
    return runs[0].samples, over_seeds((lab.probe(run.model) for run in runs), "top1")


def ocl(lab: Lab) -> Findings:
    """Train OCL with each similarity, and MAE for as many FLOPs. Each method has its best rate."""
    data = f"data.train={lab.cifar('train')}"
    _ = lab.cifar("test"), lab.cifar_for_tuning()
    ours, maes = (
        dry_run(recipe, [data, "engine.name=torch"]).flops_per_sample
        for recipe in ("cpu/ocl", "cpu/mae")
    )
    methods = {
        "OCL": ["cpu/ocl", data, f"train.samples={_OCL_SAMPLES}"],
        "MAE": ["cpu/mae", data, f"train.samples={round(_OCL_SAMPLES * ours / maes)}"],
    }
    rates = lab.each(partial(_tuned, lab), methods)
    rows = {name: [*methods["OCL"], *words, rates["OCL"]] for name, words in _OCL_SIDES.items()}
    rows["MAE"] = [*methods["MAE"], rates["MAE"]]
    table, scores = [["", "rate", "samples", "linear probe"]], []
    for name, (samples, top1) in lab.each(partial(_masked, lab), rows).items():
        scores.append(top1)
        table.append([name, rows[name][-1].partition("=")[2], f"{samples:,}", str(top1.estimate())])
    code, paper, cosine, warmer, mae = scores
    gaps = {"code": code - cosine, "paper": paper - cosine, "shape": code - warmer}
    gaps["over mae"] = code - mae
    return Findings(table, {name: gap.estimate() for name, gap in gaps.items()})
