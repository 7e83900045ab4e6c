"""How well each caption fits its image, and which of its words the image does not support."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, option
from vlp.inference import Model
from vlp.models.heads.word_scorer import WordScorer, token_words
from vlp.text import words
from vlp.text.words import content_words
from vlp.tools.curation import folds
from vlp.tools.curation.survey import Survey
from vlp.tools.scan import Scan
from vlp.utils import console

USUAL_FOLDS = 5
LEAST_CAPTIONS_FOR_FOLDS = 500  # Heads would learn next to nothing from fewer.
UNSUPPORTED = -2.0  # The word is then a seventh as likely for this image as it is on average.
_OMITTED_PROBABILITY, _OMITTED_SCORE, _MOST_OMITTED = 0.3, 1.0, 3
_ROWS = 512


class Judgement(NamedTuple):
    """What a model makes of one sample."""

    number: int
    entry: Entry
    scores: list[float]
    """Each caption's score. It is 0 if the model knows none of its words."""
    word_scores: list[dict[str, float]]
    """For each caption, the head's score of each content word that it knows."""
    omitted: list[str]
    """The words that the head expects, and that none of the captions has."""

    def doubts(self) -> list[dict[str, float]]:
        """Return each caption's unsupported words. One that another caption has too is not."""
        uses = Counter(word for own in self.word_scores for word in own)
        return [
            {word: score for word, score in own.items() if score < UNSUPPORTED and uses[word] == 1}
            for own in self.word_scores
        ]


class Judge:
    """The scorer of a source's captions: a model as it is, or heads on its tower, one for a fold.

    A model that trained on a caption has learned it by heart, and would vouch for it.
    """

    def __init__(
        self, scan: Scan, survey: Survey, count: int | None, groups: np.ndarray | None = None
    ) -> None:
        """With no `count`, folds are fitted where they can take a frozen model's place."""
        self.scan, self.unknown_captions = scan, 0
        model = scan.extractor.model
        head, joint = model.network.head, model.network.joint
        self.caveat: str | None = None
        if count is not None and (isinstance(count, bool) or count < 0 or count == 1):
            raise InputError(f"{option('folds', count)} is too few. Give 2 or more, or 0 for none.")
        has_seen = bool(head or joint) and folds.may_have_seen(model, survey)
        is_frozen = bool(head and head.adapter)
        are_few = len(survey.owners) < LEAST_CAPTIONS_FOR_FOLDS
        if count is None and are_few and not (head or joint):
            raise InputError(
                f"{model.name} reads no texts, and {len(survey.owners):,} captions are too few to "
                "fit a head on. Name a pair or a head."
            )
        if count is None:
            refits = has_seen and is_frozen and not are_few
            count = USUAL_FOLDS if refits or not (head or joint) else 0
        elif count and are_few:
            console.warn(f"Heads that are fitted on {len(survey.owners):,} captions mostly guess.")
        if has_seen and not (count and is_frozen):
            self.caveat = (
                f"{model.name} may have trained on these captions, and then finds their faults "
                "less well. A published tower, or a head on one, has no such bias."
            )
            console.warn(self.caveat)
        self.folds = count
        self._fold_of = np.zeros(len(survey), np.int64)
        self._models = [model]
        if count:
            self._fold_of = folds.assigned(
                np.arange(len(survey)) if groups is None else groups, count
            )
            self._models = folds.fit(scan, self._fold_of, count)
        else:
            _ = model.matcher
        self.head = self._models[0].network.head

    def __call__(self, by_word: bool = False) -> Iterator[Judgement]:
        """Judge the readable samples in order. With a head, `by_word` fills the last fields."""
        by_word = by_word and self.head is not None
        self.scan.readout = self.head.spec.readout if self.head and by_word else self.scan.readout
        common = [self._common_words(model) if by_word else None for model in self._models]
        for entries, features, pooled in self.scan.with_pooled():
            numbers, judged = self.scan.numbers, []
            for fold, model in enumerate(self._models):
                rows = np.flatnonzero(self._fold_of[numbers] == fold)
                for part in (rows[start : start + _ROWS] for start in range(0, len(rows), _ROWS)):
                    own = [entries[row] for row in part]
                    scores = self._scores(model, own, pooled[part])
                    details = _by_word(common[fold], own, features[part].to(model.device))
                    each = zip(numbers[part].tolist(), own, scores, details, strict=True)
                    judged += [Judgement(n, entry, s, *detail) for n, entry, s, detail in each]
            yield from sorted(judged, key=lambda each: each.number)

    def _scores(self, model: Model, entries: list[Entry], pooled: Tensor) -> list[list[float]]:
        sizes = [len(entry.captions) for entry in entries]
        captions = [caption for entry in entries for caption in entry.captions]
        is_costly = model.network.joint and captions
        texts = (
            self.scan.extractor.encode_texts(captions)
            if is_costly
            else model.text_vectors(captions)
        )
        self.unknown_captions += int((~texts.any(1)).sum())
        images = model.image_vectors(pooled).repeat_interleave(torch.tensor(sizes), dim=0)
        return [part.tolist() for part in (images * texts).sum(1).split(sizes)]

    @staticmethod
    def _common_words(model: Model) -> WordScorer:
        head = model.network.head
        assert head is not None
        return WordScorer(head, [*filter(words.is_content_word, token_words(head))])


def _by_word(
    common: WordScorer | None, entries: list[Entry], features: Tensor
) -> Iterator[tuple[list[dict[str, float]], list[str]]]:
    if common is None:
        yield from (([], []) for _ in entries)
        return
    used = [[content_words(caption) for caption in entry.captions] for entry in entries]
    names = sorted({word for captions in used for each in captions for word in each})
    scorer = WordScorer(common.head, names)
    known = {word: column for column, word in enumerate(names) if scorer.known[column]}
    scores = scorer.scores(features).cpu().numpy()
    expected = common.probabilities(features) * (common.scores(features) > _OMITTED_SCORE)
    best, columns = expected.topk(min(4 * _MOST_OMITTED, len(common.words)))
    for row, captions in enumerate(used):
        by_caption = [
            {w: float(scores[row, known[w]]) for w in each if w in known} for each in captions
        ]
        likely = [common.words[c] for c in columns[row][best[row] >= _OMITTED_PROBABILITY].tolist()]
        omitted = [word for word in likely if not any(word in each for each in captions)]
        yield by_caption, omitted[:_MOST_OMITTED]
