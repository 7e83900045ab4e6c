"""A batch of captions as ids laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from vlp.text import tokenizer
from vlp.text.stop_words import StopWords


@dataclass(frozen=True)
class Tokens:
    ids: Tensor  # (tokens,)
    rows: Tensor  # (tokens,) the caption that each id belongs to, ascending
    lengths: Tensor  # (captions,)
    sizes: tuple[int, ...]  # the lengths again, where reading them does not wait for a device
    cut: int = 0  # how many captions lost tokens to the context length

    @classmethod
    def pack(cls, rows: Sequence[Sequence[int]], cut: int = 0) -> "Tokens":
        lengths = np.array([len(row) for row in rows], dtype=np.int64)
        return cls(
            ids=torch.from_numpy(np.fromiter(chain.from_iterable(rows), np.int64)),
            rows=torch.from_numpy(np.repeat(np.arange(len(rows)), lengths)),
            lengths=torch.from_numpy(lengths),
            sizes=tuple(lengths.tolist()),
            cut=cut,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def to(self, device: torch.device) -> "Tokens":
        ids, rows, lengths = (
            tensor.to(device, non_blocking=True) for tensor in (self.ids, self.rows, self.lengths)
        )
        return Tokens(ids, rows, lengths, self.sizes, self.cut)


@dataclass(frozen=True)
class TextForm:
    """How captions become tokens: a `bag` of distinct ids, or a `sequence` from start to end."""

    kind: Literal["bag", "sequence"]
    context_length: int = tokenizer.CONTEXT_LENGTH
    stop_words: StopWords | None = None

    def content(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, uncut."""
        if self.stop_words:
            texts = [self.stop_words.remove(text) for text in texts]
        return tokenizer.encode(texts)

    def __call__(self, texts: Sequence[str]) -> Tokens:
        rows = self.content(texts)
        room = self.context_length - 2
        cut = sum(len(row) > room for row in rows)
        if self.kind == "bag":
            return Tokens.pack([sorted(set(row[:room])) for row in rows], cut)
        return Tokens.pack([[tokenizer.START, *row[:room], tokenizer.END] for row in rows], cut)
