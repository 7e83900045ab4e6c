"""SuperClass by its paper's protocol, which scores the tower and never the head."""

from functools import partial
from statistics import mean
from typing import NamedTuple

from eval.claims.estimates import Scores
from eval.claims.lab import Findings, Lab, Scored, over_seeds

# That is about one pass over Flickr8k's captions.
_EVERY = ("model.image.size=32", "train.steps=500")
_PUBLISHED_HEAD = ("objective.prior_bias=false", "objective.head_init=1")
_VIT = (
    "model.image={name: 'timm:vit_tiny_patch16_224', size: 32, pooling: mean}",
    "model.image.args={depth: 3, embed_dim: 96, num_heads: 3, patch_size: 8}",
)
_SUPERCLASS = ("cpu/superclass", *_EVERY, *_PUBLISHED_HEAD)
_CLIP = ("cpu/clip", *_EVERY)
SIDES = {
    "SuperClass, ViT": (*_SUPERCLASS, *_VIT),
    "SuperClass, ViT, vlp's start": ("cpu/superclass", *_EVERY, *_VIT),
    "CLIP, ViT": (*_CLIP, *_VIT),
    "SuperClass": _SUPERCLASS,
    "CLIP": _CLIP,
    "SuperClass, no IDF": (*_SUPERCLASS, "objective.idf=off"),
    "SuperClass, whole words": (*_SUPERCLASS, "objective.tokenizer=words"),
    "SuperCLIP": ("cpu/superclip", *_EVERY, *_PUBLISHED_HEAD),
}
_PAIRS = {
    "vit": ("SuperClass, ViT", "CLIP, ViT"),
    "vit, vlp's start": ("SuperClass, ViT, vlp's start", "CLIP, ViT"),
    "convnet": ("SuperClass", "CLIP"),
    "idf": ("SuperClass", "SuperClass, no IDF"),
    "subwords": ("SuperClass", "SuperClass, whole words"),
    "both over clip": ("SuperCLIP", "CLIP"),
    "both over superclass": ("SuperCLIP", "SuperClass"),
}


class Side(NamedTuple):
    """One side's chosen rate, and its results by seed."""

    rate: str
    probes: list[Scored]
    shots: list[Scored]
    lits: list[Scored]

    def scores(self) -> dict[str, Scores]:
        """Return the paper's three scores."""
        return {
            "probe": over_seeds(self.probes, "top1"),
            "10-shot": over_seeds(self.shots, "top1"),
            "LiT": over_seeds(self.lits, "text_to_image_r10"),
        }

    def by_class(self) -> dict[str, float]:
        """Return the linear probe's mean score on each class."""
        results = [each.result["per_class"] for each in self.probes]
        return {name: mean(each[name] for each in results) for name in results[0]}


def _side(lab: Lab, words: tuple[str, ...]) -> Side:
    data = f"data.train={lab.flickr('train')}"
    side = Side(lab.tuned(*words, data), [], [], [])
    for seed in (f"train.seed={each}" for each in lab.seeds):
        tower = lab.train(*words, data, side.rate, seed).model
        side.probes.append(lab.probe(tower))
        side.shots.append(lab.probe(tower, "fewshot"))
        # As in the paper, LiT sees as many samples as the tower did.
        lit = lab.train("cpu/lit", data, f"init_from={tower}", "train.steps=125", seed)
        side.lits.append(lab.score("retrieval", lit.model, lab.flickr("dev")))
    return side


def superclass(lab: Lab) -> Findings:
    """Train each side at its own best rate, and score its tower by a probe and after LiT."""
    _ = lab.flickr("train"), lab.flickr("dev"), lab.cifar("train"), lab.cifar("test")
    lab.cifar_for_tuning()
    sides = lab.each(partial(_side, lab), SIDES)
    table = [["", "rate", "linear probe", "10-shot", "R@10 after LiT", "classes won from CLIP"]]
    for name, side in sides.items():
        ours, clips = side.by_class(), sides["CLIP, ViT" if "ViT" in name else "CLIP"].by_class()
        won = f"{sum(ours[each] > clips[each] for each in ours)} of {len(ours)}"
        scores = (str(each.estimate()) for each in side.scores().values())
        table.append([name, side.rate.partition("=")[2], *scores, won * (ours != clips)])
    gaps = {
        f"{claim}: {kind}": (scores - sides[second].scores()[kind]).estimate()
        for claim, (first, second) in _PAIRS.items()
        for kind, scores in sides[first].scores().items()
    }
    return Findings(table, gaps)
