"""`vlp search`: the images that best fit a text, or that are most like an image."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, abbreviated
from vlp.inference import Model
from vlp.tools.scan import Scan
from vlp.utils import console

Scorer = Callable[[Tensor], Tensor]
"""From images' pooled features to their scores."""


class Hit(NamedTuple):
    score: float
    entry: Entry


def by_text(model: Model, text: str) -> Scorer:
    if not text.strip():
        raise InputError("The text to search for is empty. Give some words, or --image FILE.")
    if not (query := model.text_vectors([text])[0]).any():
        raise InputError(
            f"The head of {model.name} met no word of '{text}' in training. Try others."
        )
    if not model.network.joint:
        words = text.split()
        if unknown := [
            w for w, v in zip(words, model.text_vectors(words), strict=True) if not v.any()
        ]:
            console.warn(
                f"The head has learned nothing of, and leaves out: {abbreviated(unknown)}."
            )
    return lambda features: model.image_vectors(features) @ query


def by_image(model: Model, image: Path) -> Scorer:
    query = F.normalize(model.encode_images(image))[0]
    return lambda f: (model.image_vectors(f) if model.network.joint else F.normalize(f)) @ query


def search(scan: Scan, scorer: Scorer, count: int) -> list[Hit]:
    best: list[Hit] = []
    for entries, features in scan:
        scores, places = scorer(features).topk(min(count, len(entries)))
        best += [Hit(s, entries[i]) for s, i in zip(scores.tolist(), places.tolist(), strict=True)]
        best = sorted(best, key=lambda hit: -hit.score)[:count]
    return best
