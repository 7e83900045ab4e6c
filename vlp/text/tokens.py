"""A batch of captions as ids laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from vlp.text.stop_words import StopWords
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokenizers import CLIP, TokenizerSpec, describe, open_tokenizer

_MIXER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class Tokens:
    """The token ids of several captions, packed into one flat tensor."""

    ids: Tensor  # (tokens,)
    rows: Tensor  # (tokens,) the caption that each id belongs to, ascending
    lengths: Tensor  # (captions,)
    # These are the lengths again, on the host, where reading them does not wait for a GPU.
    sizes: tuple[int, ...]
    cut: int = 0  # The number of captions that lost tokens to the context length.

    @classmethod
    def pack(cls, rows: Sequence[Sequence[int]], cut: int = 0) -> "Tokens":
        """Pack one list of ids for each caption."""
        lengths = np.array([len(row) for row in rows], dtype=np.int64)
        return cls(
            ids=torch.from_numpy(np.fromiter(chain.from_iterable(rows), np.int64)),
            rows=torch.from_numpy(np.repeat(np.arange(len(rows)), lengths)),
            lengths=torch.from_numpy(lengths),
            sizes=tuple(lengths.tolist()),
            cut=cut,
        )

    @classmethod
    def unpadded(cls, ids: Tensor, fill: int) -> "Tokens":
        """Pack a (captions, length) tensor, leaving out the padding id `fill`."""
        real = ids != fill
        lengths = real.sum(1)
        return cls(ids[real], real.nonzero()[:, 0], lengths, tuple(lengths.tolist()))

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, fill: int, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Return (captions, length) ids, and a mask of those that are not padding.

        The length is by default that of the longest caption.
        """
        length = length or max(self.sizes, default=0)
        ids = self.ids.new_full((len(self), length), fill)
        ids.index_put_((self.rows, self._places()), self.ids)
        return ids, torch.arange(length, device=ids.device) < self.lengths[:, None]

    def _places(self) -> Tensor:
        starts = self.lengths.cumsum(0) - self.lengths
        return torch.arange(len(self.ids), device=self.ids.device) - starts[self.rows]

    def fingerprints(self) -> Tensor:
        """Return an odd int64 hash of each caption's ids."""
        mixed = self.ids + ((self._places() + 1) << 32)
        for _ in range(3):  # The products wrap around, and the shifts bring their high bits down.
            mixed = mixed * _MIXER
            mixed = mixed ^ (mixed >> 29)
        return self.lengths.new_zeros(len(self)).index_add_(0, self.rows, mixed) | 1

    def to(self, device: torch.device) -> "Tokens":
        """Copy the tensors to a device without waiting."""
        ids, rows, lengths = (
            tensor.to(device, non_blocking=True) for tensor in (self.ids, self.rows, self.lengths)
        )
        return Tokens(ids, rows, lengths, self.sizes, self.cut)

    def pin_memory(self) -> "Tokens":
        """Return a copy in pinned memory."""
        ids, rows, lengths = (each.pin_memory() for each in (self.ids, self.rows, self.lengths))
        return Tokens(ids, rows, lengths, self.sizes, self.cut)


@dataclass(frozen=True)
class TextForm:
    """How captions become tokens: a `bag` of distinct ids, or a `sequence` from start to end."""

    kind: Literal["bag", "sequence"]
    # This counts the start and end tokens. None cuts nothing.
    context_length: int | None = CONTEXT_LENGTH
    stop_words: StopWords | None = None
    tokenizer: TokenizerSpec = CLIP
    # With markers, a bag also holds start, end and, unless the caption is full, padding.
    markers: bool = False

    @classmethod
    def bag(
        cls, tokenizer: str, context_length: int | None, stop_words: str | None, markers: bool
    ) -> "TextForm":
        """Make the form of SuperClass's labels from the recipe keys of these names."""
        removed = StopWords.from_nltk(stop_words) if stop_words else None
        return cls("bag", context_length, removed, describe(tokenizer), markers)

    @property
    def size(self) -> int:
        """The size of the vocabulary."""
        return open_tokenizer(self.tokenizer).size

    @property
    def room(self) -> int | None:
        """The most tokens that a caption keeps, beside the start and end tokens."""
        tokenizer = open_tokenizer(self.tokenizer)
        return self.context_length and self.context_length - len(tokenizer.start + tokenizer.end)

    def identity(self) -> dict[str, Any]:
        """Return everything that decides which tokens a caption holds."""
        return {
            "tokenizer": self.tokenizer.digest(),
            "context_length": self.context_length,
            "stop_words": sorted(self.stop_words.words) if self.stop_words else None,
            "markers": self.markers or self.kind == "sequence",
        }

    def content(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, uncut."""
        if self.stop_words:
            texts = [self.stop_words.remove(text) for text in texts]
        return open_tokenizer(self.tokenizer).encode(texts)

    def shaped(self, rows: list[list[int]]) -> Tokens:
        """Cut the rows that `content` gave, and make them bags or sequences."""
        tokenizer = open_tokenizer(self.tokenizer)
        room = self.room
        cut = sum(len(row) > room for row in rows) if room else 0
        rows = [row[:room] for row in rows]
        if self.kind == "sequence" or self.markers:
            rows = [[*tokenizer.start, *row, *tokenizer.end] for row in rows]
        if self.kind == "sequence":
            return Tokens.pack(rows, cut)
        if self.markers:
            rows = [[*r, tokenizer.pad] if len(r) != self.context_length else r for r in rows]
        return Tokens.pack([sorted(set(row)) for row in rows], cut)

    def __call__(self, texts: Sequence[str]) -> Tokens:
        return self.shaped(self.content(texts))
