"""The masks of SlotMIM, SlotCon and CG-SSL against true objects, beside three baselines."""

from functools import partial
from typing import Any

import torch

from eval.claims.estimates import Estimate, Scores
from eval.claims.lab import Findings, Lab, Scored
from vlp.inference import Model
from vlp.models.image.encoder import from_library
from vlp.models.network import Network
from vlp.train.resolve import resolve

METHODS = {"SlotMIM": "cpu/slotmim", "SlotCon": "cpu/slotcon", "CG-SSL": "cpu/cgssl"}
_SIZE = 64
_EVERY = (f"model.image.size={_SIZE}", "train.samples=24000", "train.batch_size=32")
_GRIDS = range(2, 7)
_METRICS = ("miou", "mbo", "fg_ari")


def _on_one_set(lab: Lab, name: str, train: Any, test: Any, **options: Any) -> Findings:
    score = partial(lab.score, "discovery", data=test, image_size=_SIZE, **options)
    torch.manual_seed(lab.seeds[0])
    image = resolve(METHODS["SlotMIM"], _EVERY).model.image
    untrained = Model(Network(from_library(str(image.name), image, False)), torch.device("cpu"))
    # The grid is chosen on the very images that score it, which favours this baseline.
    grids = {cells: score(model=untrained, grid=cells) for cells in _GRIDS}
    cells = max(grids, key=lambda each: grids[each].result.metrics["miou"])
    rows: dict[str, Scored] = {f"a fixed grid of {cells} x {cells}": grids[cells]}
    rows["the untrained tower, k-means"] = score(model=untrained)
    keys = (*_EVERY, f"data.train={train}", f"train.seed={lab.seeds[0]}")
    gaps: dict[str, Estimate] = {}
    for method, run in lab.each(partial(_trained, lab, keys), METHODS).items():
        rows[method] = score(model=run)
        rows[f"{method}'s tower, k-means"] = score(model=run, clusters=6)
        ours, grid = (Scores([each.outcomes["miou"]]) for each in (rows[method], grids[cells]))
        gaps[f"{method}, {name}"] = (ours - grid).estimate()
    table = [[name, row, *(str(each.estimate(m)) for m in _METRICS)] for row, each in rows.items()]
    return Findings(table, gaps)


def _trained(lab: Lab, keys: tuple[str, ...], recipe: str) -> Any:
    return lab.train(recipe, *keys).model


def discovery(lab: Lab) -> Findings:
    """Train each method on each set's training images, and score it on the held-out ones."""
    scenes = _on_one_set(lab, "synthetic scenes", lab.scenes("train"), lab.scenes("val"))
    root = lab.data / "camvid"
    options = {"masks": root / "annotations/val", "ignore": 11, "background": "none"}
    train = lab.shards("camvid", root / "images/train", caption_column="none")
    camvid = _on_one_set(lab, "CamVid", train, root / "images/val", **options)
    titles = ["data", "masks of", "mIoU", "mBO", "FG-ARI"]
    return Findings([titles, *scenes.table, *camvid.table], scenes.gaps | camvid.gaps)
