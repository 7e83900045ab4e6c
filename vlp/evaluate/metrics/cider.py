"""CIDEr-D, as COCO's caption benchmark computes it, without the Java that its tokenizer needs."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex

_ORDERS, _SIGMA = 4, 6.0
MOST = 10.0
# Near to the Penn Treebank's words, less its punctuation: "isn't" gives "is" and "n't".
_WORDS = regex.compile(
    r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|d|ll|m)\b|\w+(?:(?:-|(?<=\d)[.,](?=\d))\w+)*"
)

Grams = list[Counter[tuple[str, ...]]]  # by their length


def words(text: str) -> list[str]:
    return _WORDS.findall(text.lower())


def _grams(text: str) -> Grams:
    own = words(text)
    return [
        Counter(tuple(own[at : at + order]) for at in range(len(own) - order + 1))
        for order in range(1, _ORDERS + 1)
    ]


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Each image's score. An n-gram weighs more the fewer images of this very set have it."""
    known = [[_grams(text) for text in texts] for texts in references]
    images = Counter(g for own in known for g in {g for text in own for each in text for g in each})

    def weighted(counts: Counter[tuple[str, ...]]) -> dict[tuple[str, ...], float]:
        return {g: n * math.log(len(known) / max(1, images[g])) for g, n in counts.items()}

    def similarity(ours: Grams, theirs: Grams) -> float:
        total, longer = 0.0, ours[1].total() - theirs[1].total()
        for own, other in zip(map(weighted, ours), map(weighted, theirs), strict=True):
            # Clipped, so that repeating a good word gains nothing.
            shared = sum(min(own[g], other[g]) * other[g] for g in own.keys() & other.keys())
            total += shared and shared / (math.hypot(*own.values()) * math.hypot(*other.values()))
        return total / _ORDERS * math.exp(-(longer**2) / (2 * _SIGMA**2))

    pairs = zip(map(_grams, captions), known, strict=True)
    return MOST * np.array(
        [np.mean([similarity(own, each) for each in texts]) for own, texts in pairs]
    )
