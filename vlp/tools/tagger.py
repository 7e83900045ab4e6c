"""The candidate words of a SuperClass head, and the choice of each image's tags among them."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from vlp.data.limits import BadSample
from vlp.data.shards.reader import ShardReader
from vlp.errors import InputError, VlpError, abbreviated
from vlp.inference import Model, needed_head
from vlp.models.heads.token_head import TokenHead
from vlp.models.heads.word_scorer import (
    EVERYWHERE,
    WordScorer,
    token_words,
    trained_frequency,
    word_ids,
)
from vlp.models.io.model_folder import run_of
from vlp.text import words as whole_words
from vlp.text.tokens import Tokens
from vlp.tools.run_data import local_corpus
from vlp.utils import console
from vlp.utils.typed_result import TypedResult

_SAMPLES = 50_000
_MOST_WORDS = 50_000
_LEAST_SHARE = 0.05  # A word is listed if it has this share of the best word's score.


class Tag(TypedResult):
    """A word that the head sees in an image."""

    word: str
    score: float
    """The word's share of the head's softmax for this image, less its prior."""
    probability: float
    """The probability that one of the image's captions would use the word."""


def head_of(model: Model) -> TokenHead:
    """Return a model's SuperClass head, or refuse a model that has none."""
    return needed_head(model.network, model.name)


def caption_words(run: Path) -> Counter[str]:
    """Count the words of a run's first training captions, if its shards are on this machine."""
    counts: Counter[str] = Counter()
    with suppress(VlpError, OSError):
        if (corpus := local_corpus(run, needs_captions=True)) is not None:
            reader = ShardReader(corpus.shards)
            for place in islice(reader.places(), _SAMPLES):
                with suppress(BadSample):
                    for caption in reader.read(*place).captions(corpus.settings.caption_field):
                        counts.update({*filter(whole_words.is_word, whole_words.split(caption))})
    return Counter(dict(counts.most_common(_MOST_WORDS)))


class Tagger:
    """A scorer of whole words, built on a SuperClass head's probabilities of tokens.

    In a score, a word is as likely as its least likely token. Words that have the same rarest token
    divide its probability by how often each occurs in the captions.
    """

    def __init__(
        self, model: Model, words: list[str] | None = None, function_words: bool = False
    ) -> None:
        self.model = model
        self.head = head_of(model)
        self.given = words is not None
        counts = self._candidates(words)
        wanted = self.given or function_words
        names = sorted(name for name in counts if wanted or name not in whole_words.FUNCTION_WORDS)
        frequency = trained_frequency(self.head).cpu().numpy()
        rows = word_ids(self.head.spec.text_form(), names)
        known = {n: r for n, r in zip(names, rows, strict=True) if r and frequency[r].all()}
        if self.given and (unknown := [name for name in names if name not in known]):
            console.warn(f"The head was not trained on, and leaves out: {abbreviated(unknown)}.")
        everywhere = EVERYWHERE * self.head.idf.captions.item()
        known = {
            name: sorted(informative or ids, key=frequency.__getitem__)
            for name, ids in known.items()
            if (informative := [each for each in ids if frequency[each] < everywhere]) or self.given
        }
        if self.given and not known:
            raise InputError(f"The head of {model.name} knows none of the words. Try others.")
        self.words = list(known)
        self.tokens = Tokens.pack(list(known.values())).to(model.device)
        uses: Counter[int] = Counter()
        for name, ids in known.items():
            uses.update(dict.fromkeys(ids, counts[name]))
        shares = [
            1.0 if place or self.given else counts[name] / uses[each]
            for name, ids in known.items()
            for place, each in enumerate(ids)
        ]
        self._shares = torch.tensor(shares, device=model.device)
        self._columns = self.head.vocabulary.rows(self.tokens.ids)[0]
        self._scorer = WordScorer(self.head, self.words)

    def _candidates(self, given: list[str] | None) -> Counter[str]:
        """Set `source`, and return each candidate with how many captions hold it."""
        self.source = "given" if given else "captions"
        if given:
            return Counter(set(given))
        if self.head.spec.tokenizer.kind != "words":
            if (run := run_of(Path(self.model.name))) and (counts := caption_words(run)):
                return counts
            self.source = "tokens"
        return Counter(token_words(self.head))

    def _by_word(self, by_token: Tensor) -> Tensor:
        probabilities = by_token[:, self._columns] * self._shares
        by_word = by_token.new_ones(len(by_token), len(self.words))
        rows = self.tokens.rows.expand_as(probabilities)
        return by_word.scatter_reduce_(1, rows, probabilities, "amin")

    def _scores(self, features: Tensor) -> Tensor:
        """The prior is taken off, or a common word would be among the best of every image."""
        head = self.head
        logits = head.logits(features)
        if head.spec.loss == "softmax":
            return self._by_word(logits.softmax(1)) - self._by_word(head.log_prior().exp()[None])
        return self._by_word(logits.sigmoid()) - self._by_word(head.usual_logits().sigmoid()[None])

    def choose(
        self, features: Tensor, count: int | None, threshold: float | None = None
    ) -> list[list[Tag]]:
        """Return each image's best words, or those from a probability of `threshold` up.

        Probabilities decide the order, unless they are rough and nothing asks for them.
        """
        features = features.to(self.model.device)
        scores, probabilities = self._scores(features), self._scorer.probabilities(features)
        ranked = scores if threshold is None and not self.head.calibration else probabilities
        best, columns = ranked.topk(min(count or len(self.words), len(self.words)))
        if threshold is not None:
            is_kept = best >= threshold
        else:
            is_kept = (best > _LEAST_SHARE * best[:, :1].clamp_min(0)) | self.given
        tags: list[list[Tag]] = [[] for _ in features]
        places = is_kept.nonzero()[:, 0], columns[is_kept]
        values = (each.tolist() for each in (*places, scores[places], probabilities[places]))
        for image, column, score, probability in zip(*values, strict=True):
            tags[image].append(Tag(word=self.words[column], score=score, probability=probability))
        return tags

    def tags(self, pixels: Tensor, count: int) -> list[list[tuple[str, float]]]:
        """Return each image's best words, each with its score."""
        chosen = self.choose(self.model.head_features(pixels), count)
        return [[(tag.word, tag.score) for tag in tags] for tags in chosen]
