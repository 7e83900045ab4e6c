"""SuperClass as one `nn.Module`, for a training loop of your own."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal

import torch
from torch import Tensor, nn

from vlp.config.settings import validated
from vlp.errors import InputError
from vlp.models.heads.token_head import Loss
from vlp.objectives.shared.bag_settings import SuperClassSettings, new_head
from vlp.text import tokenizers
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console

Captions = Sequence[str] | Tensor
"""Strings, or a (batch, length) integer tensor of token ids that is padded with -1."""

_PADDING = -1
_COUNTING_BATCH = 4096


class SuperClassLoss(nn.Module):
    """SuperClass's head, IDF counts and fused loss: `loss = criterion(features, captions)`.

    The head has parameters, so give them to the optimiser and move the module to the device. It is
    the head of the `superclass` objective, and the keyword arguments are that objective's keys.
    Paper: https://arxiv.org/abs/2411.03313.

    In training mode, each call first adds its captions to the IDF counts. The counts are buffers,
    so `state_dict` holds them. Until a caption has been counted, every IDF weight is 0, and so is
    the loss in evaluation mode.

    With `torch.distributed`, the counts are summed over all ranks, so every rank must make the
    same number of calls in training mode. Wrap the module in `DistributedDataParallel`, alone or
    with the tower, so that the head's gradients are averaged too.

    Args:
        width: The width of the tower's pooled features.
        corpus: The training captions, the same on every rank. They are read once, and only for
            `vocabulary="seen"`, `prior_bias=True`, or `idf="offline"` without an `idf_table`.

    Attributes:
        head: The `TokenHead`. Its `idf` holds the counts.
        captions_cut: How many strings lost tokens to `context_length` in this process.
    """

    def __init__(
        self,
        width: int,
        *,
        loss: Loss = "softmax",
        idf: Literal["online", "offline", "off"] | None = None,
        idf_table: str | os.PathLike[str] | None = None,
        tokenizer: str = "clip",
        context_length: int | None = CONTEXT_LENGTH,
        markers: bool = False,
        stop_words: str | None = None,
        vocabulary: Literal["full", "seen"] = "full",
        prior_bias: bool = False,
        head_init: float = 1.0,
        head_depth: int = 0,
        asl: tuple[float, float, float] = (0.0, 4.0, 0.05),
        two_way: tuple[float, float] = (4.0, 1.0),
        corpus: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(width, int) or width < 1:
            raise InputError(f"width must be a positive whole number, not {width!r}.")
        switches = {
            "name": "superclass",
            "loss": loss,
            "idf": idf,
            "idf_table": idf_table and os.fspath(idf_table),
            "tokenizer": tokenizer,
            "context_length": context_length,
            "markers": markers,
            "stop_words": stop_words,
            "vocabulary": vocabulary,
            "prior_bias": prior_bias,
            "head_init": head_init,
            "head_depth": head_depth,
            "asl": asl,
            "two_way": two_way,
        }
        self.settings = validated(SuperClassSettings, switches, "SuperClassLoss.")
        self.width = width
        self.captions_cut = 0
        self.head = new_head(
            self.settings,
            width,
            tokenizers.describe(tokenizer),
            lambda form, _complete: _count_tokens(corpus, form),
        )
        self._form = self.head.spec.text_form()

    def forward(self, features: Tensor, captions: Captions) -> Tensor:
        """Return the mean loss of (batch, width) features against their captions.

        The mean is over this rank's batch, as with PyTorch's own losses. The class-wise half of
        the `two_way` loss also compares the samples of that batch only.
        """
        features = self._checked(features)
        bags = self._bags(captions)
        if len(bags) != len(features):
            raise InputError(
                f"There are {len(features):,} rows of features and {len(bags):,} captions. Give "
                "one caption for each row."
            )
        if self.training and self.settings.counts_online:
            self.head.idf.count([bags])
        return self.head(features, bags) / max(1, len(bags))

    @torch.no_grad()
    def score(self, features: Tensor, texts: Captions) -> Tensor:
        """Return (images, texts) scores for zero-shot classification or retrieval.

        A score is the IDF-weighted mean, over the text's tokens, of their log-probability less
        their log prior. Tokens that training never saw are left out.
        """
        if not self.head.idf.captions:
            raise InputError(
                "No caption has been counted, so no token is known. Train first, or load a "
                "state_dict."
            )
        with torch.autocast(self.head.weight.device.type, enabled=False):
            images = self.head.image_vectors(self._checked(features))
            return images @ self.head.text_vectors(self._bags(texts)).T

    def extra_repr(self) -> str:
        """Describe the width, the loss and the number of labels."""
        return f"width={self.width}, loss={self.settings.loss!r}, labels={len(self.head.bias)}"

    def _checked(self, features: Tensor) -> Tensor:
        if features.ndim != 2 or features.shape[1] != self.width:
            raise InputError(
                f"The features have the shape {tuple(features.shape)}, and the head takes "
                f"(batch, {self.width}). Give the tower's pooled output, without a classifier."
            )
        return features.to(self.head.weight.dtype)

    def _bags(self, captions: Captions) -> Tokens:
        if isinstance(captions, Tensor):
            bags = _distinct_ids(captions, self._form.size)
        elif isinstance(captions, str) or not all(isinstance(text, str) for text in captions):
            raise InputError("Give the captions as a list of strings, or as one tensor of ids.")
        else:
            bags = self._form(list(captions))
        if bags.cut and not self.captions_cut:
            console.warn(
                f"Captions are being cut to {self._form.context_length} tokens, and `captions_cut` "
                "counts them. context_length=None keeps every token."
            )
        self.captions_cut += bags.cut
        return bags.to(self.head.weight.device)


def _distinct_ids(ids: Tensor, vocabulary: int) -> Tokens:
    """Turn padded rows into bags. A repeated id would otherwise be counted twice."""
    if ids.ndim != 2 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise InputError(
            f"Bags are a (batch, length) tensor of integers, and these are {tuple(ids.shape)} of "
            f"{ids.dtype}."
        )
    ids = ids.long().sort(1).values
    if ((ids < _PADDING) | (ids >= vocabulary)).any():
        raise InputError(
            f"The bags hold ids from {ids.min():,} to {ids.max():,}, and the tokenizer has "
            f"{vocabulary:,} tokens. Make them with the same tokenizer, and pad them with -1."
        )
    ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], _PADDING)
    return Tokens.unpadded(ids, _PADDING)


def _count_tokens(corpus: Iterable[str] | None, form: TextForm) -> tuple[int, Tensor]:
    """Return the number of captions, and how many of them hold each token."""
    remaining = iter(() if corpus is None or isinstance(corpus, str) else corpus)
    captions = 0
    frequency = torch.zeros(form.size, dtype=torch.int64, device="cpu")
    while batch := list(islice(remaining, _COUNTING_BATCH)):
        captions += len(batch)
        frequency += torch.bincount(form(batch).ids, minlength=form.size)
    if not frequency.any():
        raise InputError(
            "vocabulary='seen', prior_bias=True and idf='offline' count the training captions "
            "first. Give them as corpus=, a list or another iterable of strings."
        )
    return captions, frequency
