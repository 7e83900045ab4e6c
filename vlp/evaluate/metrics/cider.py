"""CIDEr-D, as COCO's caption benchmark computes it, without the Java that its tokenizer needs."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex

_ORDERS = 4
_SIGMA = 6.0
MOST = 10.0
# This approximates the Penn Treebank tokenizer without punctuation: "isn't" is "is" and "n't".
_WORDS = regex.compile(
    r"\w+(?=n't\b)|n't\b|'(?:s|re|ve|d|ll|m)\b|\w+(?:(?:-|(?<=\d)[.,](?=\d))\w+)*"
)

Grams = list[Counter[tuple[str, ...]]]
"""A text's n-gram counts, with one counter for each length."""


def words(text: str) -> list[str]:
    """Split a text into lower-case words, without its punctuation."""
    return _WORDS.findall(text.lower())


def _grams(text: str) -> Grams:
    tokens = words(text)
    return [
        Counter(tuple(tokens[at : at + order]) for at in range(len(tokens) - order + 1))
        for order in range(1, _ORDERS + 1)
    ]


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Return each image's CIDEr-D. The n-grams' IDF weights come from these very references."""
    reference_grams = [[_grams(text) for text in texts] for texts in references]
    document_frequency = Counter(
        gram
        for texts in reference_grams
        for gram in {gram for text in texts for counts in text for gram in counts}
    )

    def weighted(counts: Counter[tuple[str, ...]]) -> dict[tuple[str, ...], float]:
        return {
            g: n * math.log(len(reference_grams) / max(1, document_frequency[g]))
            for g, n in counts.items()
        }

    def similarity(ours: Grams, theirs: Grams) -> float:
        total = 0.0
        length_gap = ours[1].total() - theirs[1].total()
        for candidate, reference in zip(map(weighted, ours), map(weighted, theirs), strict=True):
            # The weights are clipped, so that repeating a good word gains nothing.
            shared = sum(
                min(candidate[g], reference[g]) * reference[g]
                for g in candidate.keys() & reference.keys()
            )
            total += shared and shared / (
                math.hypot(*candidate.values()) * math.hypot(*reference.values())
            )
        return total / _ORDERS * math.exp(-(length_gap**2) / (2 * _SIGMA**2))

    pairs = zip(map(_grams, captions), reference_grams, strict=True)
    return MOST * np.array(
        [np.mean([similarity(caption, text) for text in texts]) for caption, texts in pairs]
    )
