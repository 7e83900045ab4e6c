"""CAPI's patch probes for segmentation: logistic regression, and nearest neighbours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.labels import segmentation_maps
from vlp.data.sources.entry_masks import read_mask
from vlp.errors import InputError
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.features.store import Rows
from vlp.evaluate.metrics.iou import miou, overlaps
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks import knn
from vlp.evaluate.tasks.shared import logistic, masks
from vlp.evaluate.tasks.shared.base import Opener, PatchTask, placed, validation_split
from vlp.evaluate.tasks.shared.masks import Masked
from vlp.utils import console

STRENGTHS = np.logspace(-6, 5, 8).tolist()
NEIGHBOURS = (1, 3, 10, 30)
_IMAGES, _PATCHES = 64, 256  # at a time


@dataclass
class Patches:
    rows: Rows  # (images, cells, width)
    pixels: Tensor  # (images, cells, pixels in a cell) class numbers
    classes: int  # also the number of a void pixel

    def subset(self, images: np.ndarray) -> "Patches":
        return Patches(self.rows.subset(images), self.pixels[images], self.classes)

    def standardised(self, moments: tuple[Tensor, Tensor], chosen: Tensor | None = None) -> Tensor:
        """(patches, width), of all patches or of the (images, cells) chosen ones."""
        chosen = torch.ones(self.pixels.shape[:2], dtype=torch.bool) if chosen is None else chosen
        x, filled = torch.empty(int(chosen.sum()), self.rows.shape[-1]), 0
        for start in range(0, len(self.rows), _IMAGES):
            part = self.rows[start : start + _IMAGES][chosen[start : start + _IMAGES]]
            x[filled : filled + len(part)] = (part - moments[0]) / moments[1]
            filled += len(part)
        return x

    def moments(self) -> tuple[Tensor, Tensor]:
        sums = torch.zeros(2, self.rows.shape[-1], dtype=torch.float64)
        for start in range(0, len(self.rows), _IMAGES):
            part = self.rows[start : start + _IMAGES].flatten(0, 1).double()
            sums += torch.stack([part.sum(0), part.square().sum(0)])
        mean, square = sums / (len(self.rows) * self.rows.shape[1])
        deviation = (square - mean.square()).clamp_min(0).sqrt()
        return mean.float(), deviation.where(deviation > 1e-6, 1.0).float()

    def overlaps(self, predicted: Tensor) -> np.ndarray:
        """Of each image, from (patches, 1) classes or a class for each pixel."""
        guessed = predicted.unflatten(0, self.pixels.shape[:2]).expand_as(self.pixels).numpy()
        pairs = zip(guessed, self.pixels.numpy(), strict=True)
        return np.stack([overlaps(*pair, self.classes) for pair in pairs])


def commonest(labels: Tensor, classes: int) -> Tensor:
    """Along the last axis. A tie goes to the lower class, and void is the highest."""
    found = []
    for part in labels.split(_PATCHES):
        counts = torch.zeros(*part.shape[:-1], classes + 1, dtype=torch.int16)
        counts.scatter_add_(-1, part.long(), torch.ones_like(part, dtype=torch.int16))
        found.append(counts.argmax(-1).short())
    return torch.cat(found)


class Probes:
    """Both probes' view of the training patches: those whose commonest label is no void."""

    def __init__(self, train: Patches, device: torch.device) -> None:
        self.classes, self.device, self.moments = train.classes, device, train.moments()
        labels = commonest(train.pixels.flatten(0, 1), train.classes).view(train.pixels.shape[:2])
        if not (chosen := labels < train.classes).any():
            raise InputError(
                "Nearly all training pixels are ignored. Check the masks and --ignore."
            )
        self.x = placed(train.standardised(self.moments, chosen), device)
        self.labels, self.pixels = labels[chosen].long(), train.pixels[chosen]

    def linear(self, test: Patches, strength: float, start: Tensor) -> tuple[np.ndarray, Tensor]:
        weights = logistic.fit(self.x, self.labels, strength, start.to(self.device))
        predicted = logistic.predict(test.standardised(self.moments), weights)
        return test.overlaps(predicted[:, None]), weights

    def neighbours(self, test: Patches, ks: tuple[int, ...], cosine: bool) -> list[np.ndarray]:
        queries = test.standardised(self.moments).to(self.device)
        rows = knn.nearest(queries, self.x, max(ks), cosine)[1].split(_PATCHES)
        voted = ([commonest(self.pixels[r[:, :k]].mT, self.classes) for r in rows] for k in ks)
        return [test.overlaps(torch.cat(parts)) for parts in voted]


def choose(train: Patches, held: Patches, device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """The settings that score best on the held-out images, and the linear probe's weights there."""
    probes, weights = Probes(train, device), torch.zeros(train.classes, train.rows.shape[-1] + 1)
    linear, near = {}, {}
    with console.progress("choosing probes", len(STRENGTHS) + 2) as bar:
        for strength in STRENGTHS:  # each starts where the one before ended
            found, weights = probes.linear(held, strength, weights)
            linear[strength] = np.nan_to_num(miou(found.sum(0))), weights
            bar.advance()
        for distance in ("cosine", "euclidean"):
            each = probes.neighbours(held, NEIGHBOURS, distance == "cosine")
            for k, found in zip(NEIGHBOURS, each, strict=True):
                near[k, distance] = np.nan_to_num(miou(found.sum(0)))
            bar.advance()
    strength, (k, distance) = (
        max(linear, key=lambda c: linear[c][0]),
        max(near, key=near.__getitem__),
    )
    return {"C": strength, "k": k, "distance": distance}, linear[strength][1]


class LinearSeg(PatchTask):
    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        train = self.open_train()
        self.asked = Masked(self.test, settings.masks, "--masks")
        self.taught = Masked(train, settings.train_masks, "--train-masks")
        self.legend = masks.legend_of(settings, [self.asked, self.taught])

    def classes_as_read(self) -> object:
        return self.legend

    def run(self, extractor: Extractor) -> dict[str, Any]:
        (view, side), device = self.square_view(extractor.model), extractor.model.device
        readout, cell, sets = self.readout(self.settings), round(view.size / side), []
        counts: dict[str, Any] = {}
        for prefix, masked in (("train_", self.taught), ("", self.asked)):
            encoded = extractor.encode(masked.selection, readout, view)
            maps = (
                segmentation_maps.resized(read_mask(e), side * cell)
                for e in masked.of(encoded.selection)
            )
            pixels = torch.from_numpy(np.stack([self.legend.numbers(each) for each in maps]))
            pixels = (
                pixels.view(-1, side, cell, side, cell).transpose(2, 3).flatten(3).flatten(1, 2)
            )
            sets.append(Patches(encoded.rows, pixels, len(self.legend)))
            counts |= encoded.selection.counts(prefix)
        train, test = sets
        fitted, held = validation_split(len(train.rows), self.taught.selection.examples.source)
        chosen, start = choose(train.subset(fitted), train.subset(held), device)

        probes = Probes(train, device)
        found = masks.report(probes.linear(test, chosen["C"], start)[0], self.legend)
        (voted,) = probes.neighbours(test, (chosen["k"],), chosen["distance"] == "cosine")
        near = masks.report(voted, self.legend)
        for part in ("metrics", "intervals"):
            found[part] |= {f"knn_{name}": value for name, value in near[part].items()}
        return {
            "protocol": "capi",
            **found,
            "knn_per_class": near["per_class"],
            **counts,
            "features": str(readout),
            "image_size": view.size,
            "probe": chosen | {"validation_samples": len(held)},
        }
