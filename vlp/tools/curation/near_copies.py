"""Groups of images that are copies of one another, by any model's features."""

import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance
from torch import Tensor

from vlp.data.images.picture import Picture
from vlp.errors import option
from vlp.inference import Model
from vlp.tools.curation.neighbours import MOST_FOR_ALL_PAIRS, close_pairs, groups_of
from vlp.tools.scan import Scan
from vlp.utils import console, rng

_TRIAL_IMAGES = 200
_MISSED_COPIES = 0.08  # The trial's changes are harsher than most copies' are.
_LEAST_THRESHOLD = 0.3
_LEAST_TO_LOWER, _PROBED_ROWS, _MARGIN = 30, 2000, 0.1
_FITTED_ROWS = 50_000
_MERGED_PAIRS = 0.0005
_LARGEST_TRIAL = 512
_ROWS = 16_384


class NearCopies(NamedTuple):
    """The groups of near copies among the samples of some scans, numbered end to end."""

    groups: np.ndarray
    """For each sample, the first sample of its group. One that has no copy is its own first."""
    threshold: float


def find(scans: Sequence[Scan], threshold: float | None = None) -> NearCopies:
    """Group the images whose whitened features have a cosine of `threshold` or more.

    By default, the threshold is what this model needs to recognise altered copies of this data.
    """
    model, count = scans[0].extractor.model, sum(len(scan.blocks) for scan in scans)
    with tempfile.TemporaryFile() as file:
        vectors = np.memmap(file, np.float32, "w+", shape=(count, model.network.image.width))
        readable, offset = np.zeros(count, bool), 0
        for scan in scans:
            for _, _, features in scan.with_pooled():
                vectors[offset + scan.numbers] = features.numpy()
                readable[offset + scan.numbers] = True
            offset += len(scan.blocks)
        rows = np.flatnonzero(readable)
        rows = rows[rng.permutation(rng.key(0, "near copies"), len(rows))]
        whiten = _whitening(torch.from_numpy(vectors[np.sort(rows[:_FITTED_ROWS])]))
        for part in (slice(start, start + _ROWS) for start in range(0, count, _ROWS)):
            vectors[part] = whiten(torch.tensor(vectors[part])).numpy() * readable[part, None]
        if not threshold:
            trial = np.sort(rows[rows < len(scans[0].blocks)][:_TRIAL_IMAGES])
            copies = whiten(model.image_features(_altered_copies(scans[0], trial)))
            threshold = _threshold(model, torch.from_numpy(vectors[trial]), copies)
            threshold = min(threshold, _lowest_safe(vectors, rows, threshold))
        # Rounding leaves an exact copy's cosine just under 1.
        return NearCopies(groups_of(count, close_pairs(vectors, threshold - 1e-5)), threshold)


def _whitening(features: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a map to unit vectors in which the data's main directions count for less.

    Those say what an image is of, which many images share. The rest tells one from another.
    """
    mean = features.mean(0)
    centred = (features - mean).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    # With few images for each feature, the small variances are noise, and are trusted less.
    floor = (0.05 + 2 * len(mean) / len(centred)) * variances.mean().clamp_min(1e-30)
    matrix = (axes * (1 + variances.clamp_min(0) / floor).rsqrt()).float()
    return lambda rows: F.normalize((rows - mean) @ matrix)


def _threshold(model: Model, originals: Tensor, copies: Tensor) -> float:
    """Return a cosine that most of the altered copies reach, and that different images do not."""
    of_copies = (originals * copies).sum(1)
    needed = of_copies.quantile(_MISSED_COPIES).item()
    # The data's own copies are among these pairs, and must not count as different images.
    others = 1 - torch.pdist(originals).square() / 2
    others = others[others < of_copies.quantile(0.25)]
    if len(others) and (ceiling := others.quantile(1 - _MERGED_PAIRS).item()) > needed:
        console.warn(
            f"To {model.name}, some different images are as alike as altered copies, so it will "
            f"miss some copies. Try a better model, or set {option('similar_above')}."
        )
        needed = ceiling + 0.01
    return min(1.0, max(_LEAST_THRESHOLD, round(needed, 2)))


def _lowest_safe(vectors: np.ndarray, rows: np.ndarray, threshold: float) -> float:
    """Return a cosine that different images stay below. In a small set, that can be low.

    An image's nearest neighbour may be its copy, so the second nearest stands for the others.
    """
    if not _LEAST_TO_LOWER <= len(rows) <= MOST_FOR_ALL_PAIRS:
        return threshold
    every = torch.from_numpy(vectors[rows])
    seconds = (every[:_PROBED_ROWS] @ every.T).topk(3).values[:, 2]
    if not len(seconds := seconds[seconds < threshold]):
        return threshold
    return max(_LEAST_THRESHOLD, round(seconds.quantile(0.995).item() + _MARGIN, 2))


def _altered_copies(scan: Scan, numbers: np.ndarray) -> Iterator[Image.Image]:
    turns = {number: turn for turn, number in enumerate(numbers.tolist())}
    for number, entry in enumerate(scan.blocks.catalog.entries()):
        if number in turns:
            picture = Picture(entry.image.read())
            scale = _LARGEST_TRIAL / min(picture.width, picture.height)
            yield _altered(picture.decode(scale), turns[number])


def _altered(image: Image.Image, number: int) -> Image.Image:
    """Change an image as a copy on the web is changed. The changes take turns."""
    width, height = image.size
    kind = number % 4
    if kind == 0:
        image = image.resize((max(1, width * 2 // 3), max(1, height * 2 // 3)))
    elif kind == 1:
        x, y = round(0.03 * width), round(0.03 * height)
        image = image.crop((x, y, width - x, height - y))
    elif kind == 2:
        image = ImageEnhance.Brightness(image).enhance(1.2)
    image.save(buffer := io.BytesIO(), "JPEG", quality=50 if kind == 3 else 80)
    return Image.open(buffer).convert("RGB")
