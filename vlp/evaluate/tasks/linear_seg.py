"""CAPI's patch probes for segmentation: logistic regression, and nearest neighbours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.features.store import Rows
from vlp.data.labels import segmentation_maps
from vlp.data.sources.entry_masks import read_mask
from vlp.errors import InputError, option
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics.iou import miou, overlaps
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks import knn
from vlp.evaluate.tasks.shared import logistic, masks
from vlp.evaluate.tasks.shared.base import Opener, PatchTask, placed, validation_split
from vlp.evaluate.tasks.shared.masks import Masked
from vlp.utils import console

STRENGTHS = np.logspace(-6, 5, 8).tolist()
NEIGHBOURS = (1, 3, 10, 30)
# So many images, or patches, are processed at a time.
_IMAGES = 64
_PATCHES = 256


@dataclass
class Patches:
    """The patch features of some images, with the true classes of each patch's pixels."""

    rows: Rows
    """The features, as (images, cells, width)."""
    pixels: Tensor
    """The class numbers, as (images, cells, pixels in a cell)."""
    classes: int
    """The number of classes, which is also the number that marks a void pixel."""

    def subset(self, images: np.ndarray) -> "Patches":
        """Return the patches of some of the images."""
        return Patches(self.rows.subset(images), self.pixels[images], self.classes)

    def standardised(self, moments: tuple[Tensor, Tensor], chosen: Tensor | None = None) -> Tensor:
        """Return standardised (patches, width) features, of all patches or the `chosen` ones."""
        chosen = torch.ones(self.pixels.shape[:2], dtype=torch.bool) if chosen is None else chosen
        x = torch.empty(int(chosen.sum()), self.rows.shape[-1])
        filled = 0
        for start in range(0, len(self.rows), _IMAGES):
            part = self.rows[start : start + _IMAGES][chosen[start : start + _IMAGES]]
            x[filled : filled + len(part)] = (part - moments[0]) / moments[1]
            filled += len(part)
        return x

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of each feature."""
        sums = torch.zeros(2, self.rows.shape[-1], dtype=torch.float64)
        for start in range(0, len(self.rows), _IMAGES):
            part = self.rows[start : start + _IMAGES].flatten(0, 1).double()
            sums += torch.stack([part.sum(0), part.square().sum(0)])
        mean, square = sums / (len(self.rows) * self.rows.shape[1])
        deviation = (square - mean.square()).clamp_min(0).sqrt()
        return mean.float(), deviation.where(deviation > 1e-6, 1.0).float()

    def overlaps(self, predicted: Tensor) -> np.ndarray:
        """Return each image's `overlaps`, from a predicted class for each patch or each pixel."""
        guessed = predicted.unflatten(0, self.pixels.shape[:2]).expand_as(self.pixels).numpy()
        pairs = zip(guessed, self.pixels.numpy(), strict=True)
        return np.stack([overlaps(*pair, self.classes) for pair in pairs])


def commonest(labels: Tensor, classes: int) -> Tensor:
    """Return the commonest label along the last axis. Ties go to the lower, and void is last."""
    modes = []
    for part in labels.split(_PATCHES):
        counts = torch.zeros(*part.shape[:-1], classes + 1, dtype=torch.int16)
        counts.scatter_add_(-1, part.long(), torch.ones_like(part, dtype=torch.int16))
        modes.append(counts.argmax(-1).short())
    return torch.cat(modes)


class Probes:
    """The two probes over the training patches, leaving out those that are mostly void."""

    def __init__(self, train: Patches, device: torch.device) -> None:
        self.classes = train.classes
        self.device = device
        self.moments = train.moments()
        labels = commonest(train.pixels.flatten(0, 1), train.classes).view(train.pixels.shape[:2])
        if not (chosen := labels < train.classes).any():
            raise InputError(
                f"Nearly all training pixels are ignored. Check the masks and {option('ignore')}."
            )
        self.x = placed(train.standardised(self.moments, chosen), device)
        self.labels = labels[chosen].long()
        self.pixels = train.pixels[chosen]

    def linear(self, test: Patches, strength: float, start: Tensor) -> tuple[np.ndarray, Tensor]:
        """Fit a logistic regression, and return its `overlaps` on `test` and its weights."""
        weights = logistic.fit(self.x, self.labels, strength, start.to(self.device))
        predicted = logistic.predict(test.standardised(self.moments), weights)
        return test.overlaps(predicted[:, None]), weights

    def neighbours(self, test: Patches, ks: tuple[int, ...], cosine: bool) -> list[np.ndarray]:
        """Return the `overlaps` on `test` of a pixel-wise kNN vote, for each of `ks`."""
        queries = test.standardised(self.moments).to(self.device)
        rows = knn.nearest(queries, self.x, max(ks), cosine)[1].split(_PATCHES)
        voted = ([commonest(self.pixels[r[:, :k]].mT, self.classes) for r in rows] for k in ks)
        return [test.overlaps(torch.cat(parts)) for parts in voted]


def choose(train: Patches, held: Patches, device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """Return the settings that score best on held-out images, and those linear weights."""
    probes = Probes(train, device)
    weights = torch.zeros(train.classes, train.rows.shape[-1] + 1)
    linear = {}
    near = {}
    with console.progress("choosing probes", len(STRENGTHS) + 2) as bar:
        for strength in STRENGTHS:  # Each fit starts where the last one ended.
            counts, weights = probes.linear(held, strength, weights)
            linear[strength] = np.nan_to_num(miou(counts.sum(0))), weights
            bar.advance()
        for distance in ("cosine", "euclidean"):
            by_k = probes.neighbours(held, NEIGHBOURS, distance == "cosine")
            for k, counts in zip(NEIGHBOURS, by_k, strict=True):
                near[k, distance] = np.nan_to_num(miou(counts.sum(0)))
            bar.advance()
    strength = max(linear, key=lambda c: linear[c][0])
    (k, distance) = max(near, key=near.__getitem__)
    return {"C": strength, "k": k, "distance": distance}, linear[strength][1]


class LinearSeg(PatchTask):
    """The `linear-seg` task, which segments images with probes on frozen patches."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        train = self.open_train()
        self.test_samples = Masked(self.test, settings.masks, option("masks"))
        self.train_samples = Masked(train, settings.train_masks, option("train_masks"))
        self.legend = masks.legend_of(settings, [self.test_samples, self.train_samples])

    def classes_as_read(self) -> object:
        """Return the legend of the masks."""
        return self.legend

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Tune both probes on a tenth of the training images, refit them on all, and score them."""
        (view, side) = self.square_view(extractor.model)
        device = extractor.model.device
        readout = self.readout(self.settings)
        cell = round(view.size / side)
        sets = []
        counts: dict[str, Any] = {}
        for prefix, masked in (("train_", self.train_samples), ("", self.test_samples)):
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
        fitted, held = validation_split(
            len(train.rows), self.train_samples.selection.examples.source
        )
        chosen, start = choose(train.subset(fitted), train.subset(held), device)

        probes = Probes(train, device)
        result = masks.report(probes.linear(test, chosen["C"], start)[0], self.legend)
        (voted,) = probes.neighbours(test, (chosen["k"],), chosen["distance"] == "cosine")
        by_knn = masks.report(voted, self.legend)
        for part in ("metrics", "intervals"):
            result[part] |= {f"knn_{name}": value for name, value in by_knn[part].items()}
        return {
            "protocol": "capi",
            **result,
            "knn_per_class": by_knn["per_class"],
            **counts,
            "features": str(readout),
            "image_size": view.size,
            "probe": chosen | {"validation_samples": len(held)},
        }
