"""Whole words' scores and probabilities, from a SuperClass head of any tokenizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlp.errors import abbreviated
from vlp.models.heads.calibration import Calibration
from vlp.models.heads.token_head import TokenHead
from vlp.text import words as whole_words
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console

EVERYWHERE = 0.9
"""A token in this share of the captions has almost no weight, is not learned, and is no tag."""


def word_ids(form: TextForm, words: Sequence[str]) -> list[list[int]]:
    """Return the ids that each word has inside a caption."""
    rows = form.content(words)
    if form.tokenizer.kind != "clip":
        return rows
    # CLIP's BPE marks the end of a run of letters, which in an unspaced script is no word's end.
    return [
        form.content([f"{word}a"])[0][:-1] or row if whole_words.is_unspaced(word) else row
        for word, row in zip(words, rows, strict=True)
    ]


def trained_frequency(head: TokenHead) -> Tensor:
    """Return how many captions held each token, or 0 for a token that has no row in the head."""
    frequency = head.idf.frequency
    _, has_row = head.vocabulary.rows(torch.arange(len(frequency), device=frequency.device))
    return frequency * has_row


def token_words(head: TokenHead) -> list[str]:
    """List the trained tokens that spell a word by themselves. Some are only word endings."""
    tokenizer = open_tokenizer(head.spec.tokenizer)
    ids = trained_frequency(head).nonzero()[:, 0].tolist()
    spelled = {each: word for each in ids if whole_words.is_word(word := tokenizer.decode([each]))}
    encoded = tokenizer.encode(list(spelled.values()))
    return [
        word
        for (token, word), tokens in zip(spelled.items(), encoded, strict=True)
        if tokens == [token]
    ]


class WordScorer:
    """A head's view of some words. One is `known` if training met all of its tokens."""

    def __init__(self, head: TokenHead, words: Sequence[str]) -> None:
        self.head = head
        self.words = words
        device = head.weight.device
        frequency = trained_frequency(head).cpu().numpy()
        rows = word_ids(head.spec.text_form(), words)
        known = [bool(row and frequency[row].all()) for row in rows]
        self.known = torch.tensor(known, dtype=torch.bool, device=device)
        self._vectors = head.text_vectors(Tokens.pack([sorted({*row}) for row in rows]).to(device))
        # A word is no commoner than its rarest token.
        rarest = [min(row, key=frequency.__getitem__, default=0) for row in rows]
        self.log_odds = head.idf.log_odds()[rarest]
        self.calibration = head.calibration or Calibration([]).to(device)
        self.rows = self.calibration.rows([" ".join(whole_words.split(word)) for word in words])

    def warn_of_unknown(self) -> None:
        """Name any words that are not known."""
        pairs = zip(self.words, self.known.tolist(), strict=True)
        if unknown := [word for word, is_known in pairs if not is_known]:
            console.warn(f"Words that the head never trained on get 0: {abbreviated(unknown)}.")

    def scores(self, features: Tensor) -> Tensor:
        """Return (images, words) log-probabilities less log priors, from the head's features."""
        return self.head.image_vectors(features) @ self._vectors.T

    def probabilities(self, features: Tensor) -> Tensor:
        """Return (images, words) probabilities, which are 0 for a word that is not known."""
        return self.probabilities_of_vectors(self.head.image_vectors(features))

    def probabilities_of_vectors(self, vectors: Tensor) -> Tensor:
        """Return the same from the head's `image_vectors`, on whichever device those are."""
        scores = (vectors @ self._vectors.to(vectors.device).T).to(self.known.device)
        return self.calibration(scores, self.log_odds, self.rows) * self.known
