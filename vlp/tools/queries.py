"""A search's query, and its best matches among images' vectors."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.images.picture import is_image_name
from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, abbreviated, option
from vlp.inference import ImageLike, Model
from vlp.models.heads.word_scorer import WordScorer
from vlp.text.words import content_words
from vlp.tools.scan import Scan
from vlp.utils import console
from vlp.utils.arguments import as_strings, check_share

THRESHOLD = 0.25  # Captions leave out much of what a picture shows, so a half would be strict.
_ROWS = 512


def asked_for(text: str | None, image: ImageLike | None) -> ImageLike:
    """Return what to look for. In the result, a string is always a text and never a path."""
    if (text is None) == (image is None):
        raise InputError(f"Give a text or {option('image', 'FILE')}, and not both.")
    if image is not None:
        return Path(image).expanduser() if isinstance(image, str | os.PathLike) else image
    if not isinstance(text, str):
        raise InputError(
            f"The text to search for is a {type(text).__name__}. Give one string, or "
            f"{option('image', 'FILE')}."
        )
    names_a_file = is_image_name(text) and (os.path.isfile(text) or len(text.split()) == 1)
    return Path(text) if names_a_file else text


def name_of(asked: ImageLike) -> str:
    """Return the text, or the image's path. It is empty for an image in memory."""
    return os.fspath(asked) if isinstance(asked, str | os.PathLike) else ""


class ImageVectors(NamedTuple):
    """What a search compares, with a row for each image."""

    unit: Tensor
    """The embeddings, or with no text tower the normalised features."""
    head: Tensor | None

    @classmethod
    def of(cls, model: Model, pooled: Tensor, for_head: Tensor | None = None) -> Self:
        """Compute them from the pooled features, and from any others that the head reads."""
        unit = model.embeddings(pooled) if model.network.joint else F.normalize(pooled)
        head = model.network.head
        for_head = pooled if head and head.spec.reads == "pooled" else for_head
        if head is None or for_head is None:
            return cls(unit, None)
        parts = (head.image_vectors(part.to(model.device)).cpu() for part in for_head.split(_ROWS))
        return cls(unit, torch.cat([*parts]))

    def at(self, rows: Tensor) -> "ImageVectors":
        """Return some of the rows."""
        return ImageVectors(self.unit[rows], None if self.head is None else self.head[rows])


def scanned(scan: Scan) -> Iterator[tuple[list[Entry], Tensor, ImageVectors]]:
    """Yield each block of a scan with its pooled features and its vectors."""
    model = scan.extractor.model
    if head := model.network.head:
        scan.readout = head.spec.readout
    for entries, features, pooled in scan.with_pooled():
        yield entries, pooled, ImageVectors.of(model, pooled, features)


class Match(NamedTuple):
    """An image's row and score, with the probability of each word of the query that it shows."""

    row: int
    score: float
    words: dict[str, float]


class WordRules:
    """The words that a model's head must see in a hit, and those that it must not."""

    def __init__(
        self,
        model: Model,
        require: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        threshold: float = THRESHOLD,
    ) -> None:
        check_share("threshold", threshold)
        self.threshold = threshold
        self.require = as_strings("require", require)
        self.words = self.require + as_strings("exclude", exclude)
        if both := sorted({*self.require} & {*self.words[len(self.require) :]}):
            raise InputError(f"'{both[0]}' is both required and excluded. Choose one.")
        if self.words:
            self._scorer = WordScorer(model.tagging_head(), self.words)
            pairs = zip(self.words, self._scorer.known.tolist(), strict=True)
            if unknown := [word for word, is_known in pairs if not is_known]:
                raise InputError(
                    f"The head of {model.name} never trained on {abbreviated(unknown)}, so it "
                    "cannot tell which images show that. Try another word."
                )

    def allowed(self, images: ImageVectors) -> Tensor:
        """Return the rows of the images that keep to the rules."""
        if images.head is None:
            raise InputError("The index holds nothing of the model's head. Run `vlp embed` again.")
        shown = self._scorer.probabilities_of_vectors(images.head).cpu() >= self.threshold
        wanted = torch.arange(len(self.words)) < len(self.require)
        return (shown == wanted).all(1).nonzero()[:, 0]


@dataclass(frozen=True)
class Query:
    """A text or an image, as the vectors whose products with an image's add up to its score."""

    model: Model
    asked: ImageLike
    """A string is always a text, and never a path."""
    unit: Tensor | None
    head: Tensor | None = None
    words: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model, asked: ImageLike) -> Self:
        """Encode a text or an image, and refuse a text that the model cannot search for."""
        if not isinstance(asked, str):
            return cls(model, asked, F.normalize(model.encode_images(asked))[0])
        if not asked.strip():
            raise InputError(
                f"The text to search for is empty. Give some words, or {option('image', 'FILE')}."
            )
        joint, head = model.network.joint, model.network.head
        vector = model.text_vectors([asked])[0]
        if not joint:
            _check_words(model, asked, vector)
        width = joint.spec.embed_dim if joint else 0
        parts = [part if len(part) else None for part in vector.tensor_split([width])]
        return cls(model, asked, parts[0], parts[1], content_words(asked) if head else [])

    def scores(self, images: ImageVectors) -> Tensor:
        """Return each image's score."""
        pairs = zip(images, (self.unit, self.head), strict=True)
        first, *rest = (rows @ own for rows, own in pairs if own is not None and rows is not None)
        return first.add_(rest[0]) if rest else first

    def best(
        self, images: ImageVectors, count: int, rules: WordRules, among: Tensor | None = None
    ) -> list[Match]:
        """Return the images that keep to the rules and score highest, or the best `among` some."""
        if rules.words:
            among = rules.allowed(images)
            scores = self.scores(images)[among]
        else:
            scores = self.scores(images if among is None else images.at(among))
        top, rows = scores.topk(min(count, len(scores)))
        rows = rows if among is None else among[rows]
        shown = self._shown(images.at(rows), rules)
        return [*map(Match, rows.tolist(), top.tolist(), shown)]

    def _shown(self, images: ImageVectors, rules: WordRules) -> list[dict[str, float]]:
        head, words = self.model.network.head, list(dict.fromkeys(self.words + rules.require))
        if not (head and words) or images.head is None:
            return [{} for _ in images.unit]
        probabilities = WordScorer(head, words).probabilities_of_vectors(images.head).tolist()
        return [
            {word: each for word, each in zip(words, row, strict=True) if each >= rules.threshold}
            for row in probabilities
        ]


def _check_words(model: Model, text: str, vector: Tensor) -> None:
    if not vector.any():
        raise InputError(
            f"The head of {model.name} met no word of '{text}' in training. Try others."
        )
    words = text.split()
    is_known = model.text_vectors(words).any(1)
    if unknown := [word for word, known in zip(words, is_known, strict=True) if not known]:
        console.warn(f"The head has learned nothing of, and leaves out: {abbreviated(unknown)}.")
