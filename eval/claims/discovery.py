"""The masks of SlotMIM, SlotCon and CG-SSL against true objects, beside three baselines."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eval.claims.estimates import Scores
from eval.claims.lab import Findings, Lab
from vlp.inference import Model, ModelLike
from vlp.models.image.encoder import from_library
from vlp.models.network import Network
from vlp.train.resolve import resolve

METHODS = {
    "SlotMIM": ("cpu/slotmim",),
    "SlotCon": ("cpu/slotcon",),
    "CG-SSL": ("cpu/cgssl", "objective.concepts=6"),  # Its authors take six for scenes.
}
_SIZE = 64
_EVERY = (f"model.image.size={_SIZE}", "train.samples=24000", "train.batch_size=32")
_GRIDS = range(2, 7)
_METRICS = {"miou": "mIoU", "mbo": "mBO", "fg_ari": "FG-ARI"}
_CAMVID_STRETCH = 20  # Its images are frames of one drive, so neighbours are not independent.


def _trained(lab: Lab, train: Path, words: tuple[str, ...]) -> Path:
    return lab.train(*words, *_EVERY, f"data.train={train}", f"train.seed={lab.seeds[0]}").model


def _on_one_set(
    lab: Lab, name: str, train: Path, test: Path, stretch: int = 1, **options: Any
) -> Findings:
    def score(model: ModelLike, **grouping: int) -> dict[str, Scores]:
        scored = lab.score("discovery", model, test, image_size=_SIZE, **options, **grouping)
        clusterings = [np.arange(scored.result.samples) // stretch]
        return {m: Scores([scored.outcomes[m]._replace(clusterings=clusterings)]) for m in _METRICS}

    torch.manual_seed(lab.seeds[0])
    image = resolve("cpu/slotmim", _EVERY).model.image
    tower = Model(Network(from_library(str(image.name), image, False)), torch.device("cpu"))
    # The grid is chosen on the very images that score it, which favours this baseline.
    grids = {cells: score(tower, grid=cells) for cells in _GRIDS}
    cells = max(grids, key=lambda each: grids[each]["miou"].estimate())
    baselines = {"grid": grids[cells], "untrained": score(tower)}
    rows = {f"A fixed grid of {cells} x {cells}": grids[cells]}
    rows["k-means on the untrained tower"] = baselines["untrained"]
    gaps = {}
    for method, model in lab.each(partial(_trained, lab, train), METHODS).items():
        rows[method] = score(model)
        rows[f"k-means on {method}'s tower"] = score(model, clusters=6)
        for kind, baseline in baselines.items():
            gaps[f"{method}, {name}, {kind}"] = (rows[method]["miou"] - baseline["miou"]).estimate()
    table = [[name, row, *(str(s.estimate()) for s in own.values())] for row, own in rows.items()]
    return Findings(table, gaps)


def discovery(lab: Lab) -> Findings:
    """Train each method once on each set's training images, and score it on the held-out ones."""
    scenes = _on_one_set(lab, "synthetic scenes", lab.scenes("train"), lab.scenes("val"))
    root = lab.data / "camvid"
    options = {"masks": root / "annotations/val", "ignore": 11, "background": "none"}
    train = lab.shards("camvid", root / "images/train", caption_column="none")
    camvid = _on_one_set(lab, "CamVid", train, root / "images/val", _CAMVID_STRETCH, **options)
    titles = ["data", "masks", *_METRICS.values()]
    return Findings([titles, *scenes.table, *camvid.table], scenes.gaps | camvid.gaps)
