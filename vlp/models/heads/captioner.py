"""CapPa's text decoder, which predicts a caption from an image's patch tokens."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.losses.bag_softmax import SparseTargets, bag_softmax_loss
from vlp.models.heads.blocks import DecoderBlock
from vlp.models.text.vocabulary import Vocabulary
from vlp.text.tokenizers import CLIP, TokenizerSpec, open_tokenizer
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import devices

_CHUNK_LOGITS = 2**25


class CaptionerSpec(Settings):
    """The architecture and the tokenizer of a `Captioner`."""

    layers: int
    heads: int
    context_length: int
    rows: int | None = None  # It is set where only the tokens that occur have a row.
    tokenizer: TokenizerSpec = CLIP

    def text_form(self) -> TextForm:
        """Return the way in which captions are tokenized for this decoder."""
        return TextForm("sequence", self.context_length, tokenizer=self.tokenizer)


class Captioner(nn.Module):
    """A transformer decoder that predicts a caption's tokens and attends to the image's patches."""

    def __init__(self, spec: CaptionerSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        tokenizer = open_tokenizer(spec.tokenizer)
        self._given = len(tokenizer.start)  # The start tokens are not predicted.
        self.vocabulary = Vocabulary(tokenizer.size, spec.rows)
        # The two extra rows are the `begin` and the `mask` token.
        self.embedding = nn.Embedding(self.vocabulary.size + 2, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(spec.context_length - self._given, width))
        self.blocks = nn.ModuleList(
            DecoderBlock(width, spec.heads, bias=False) for _ in range(spec.layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        self.weight = nn.Parameter(0.02 * torch.randn(self.vocabulary.size, width))

    def forward(self, patches: Tensor, captions: Tokens, parallel: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and its count of tokens.

        A caption for which `parallel` is true is predicted from mask tokens, and sees none of
        itself.
        """
        # Every place takes part, or the mask tokens would give away the caption's length.
        targets, real = self._targets(captions, self.spec.context_length)
        known = real & (targets < self.vocabulary.size)
        # The host knows which places are real. A mask on the device would make it wait.
        counts = np.array(captions.sizes)[:, None] - self._given
        places = devices.to_device_async(
            np.flatnonzero(np.arange(real.shape[1]) < counts), real.device
        )
        hidden, wanted, weights = (
            each.flatten(0, 1).index_select(0, places)
            for each in (self._hidden(patches, targets, parallel), targets, known)
        )
        rows = torch.arange(len(hidden), device=hidden.device)
        one_hot = SparseTargets(rows, wanted * weights, weights)
        no_bias = self.weight.new_zeros(len(self.weight))
        return bag_softmax_loss(hidden, self.weight, no_bias, one_hot), known.sum()

    def predicted_tokens(self, captions: Tokens) -> Tensor:
        """Count the tokens that `forward` will predict, from the captions alone."""
        targets, real = self._targets(captions, None)
        return (real & (targets < self.vocabulary.size)).sum()

    def log_likelihoods(self, patches: Tensor, texts: Tokens) -> Tensor:
        """Return the (images, texts) log-likelihoods.

        A token outside the vocabulary counts as the least likely one.
        """
        targets, real = self._targets(texts, None)
        widest = max(len(self.weight), 4 * patches.shape[-1])  # The logits or the MLP are widest.
        pairs = max(1, _CHUNK_LOGITS // max(1, targets.shape[1] * widest))
        scores = patches.new_empty(len(patches), len(texts))
        for first in range(0, len(texts), pairs):
            part = slice(first, first + pairs)
            step = max(1, pairs // len(targets[part]))
            for start in range(0, len(patches), step):
                images = patches[start : start + step]
                wanted, counted = (each[part].repeat(len(images), 1) for each in (targets, real))
                logits = self._hidden(images, wanted, None)[counted] @ self.weight.T
                rows = wanted[counted]
                rows = rows.where(rows < self.vocabulary.size, logits.argmin(1))
                losses = F.cross_entropy(logits, rows, reduction="none")
                by_token = losses.new_zeros(counted.shape).masked_scatter_(counted, losses)
                scores[start : start + step, part] = -by_token.sum(1).view(len(images), -1)
        return scores

    def _targets(self, captions: Tokens, length: int | None) -> tuple[Tensor, Tensor]:
        """Return each place's row, or `mask` for an unknown token, and which places are real."""
        ids, real = (each[:, self._given :].contiguous() for each in captions.padded(0, length))
        rows, known = self.vocabulary.rows(ids)
        return rows.where(known, self.vocabulary.size + 1), real

    def _hidden(self, patches: Tensor, targets: Tensor, parallel: Tensor | None) -> Tensor:
        begin = self.vocabulary.size
        length = targets.shape[1]
        inputs = F.pad(targets[:, :-1], (1, 0), value=begin)
        allowed = torch.ones(length, length, dtype=torch.bool, device=targets.device).tril()
        if parallel is not None:
            inputs = inputs.masked_fill(parallel[:, None], begin + 1)
            allowed = allowed | parallel[:, None, None, None]
        x = self.embedding(inputs) + self.positions[:length]
        for block in self.blocks:
            x = block(x, patches, allowed)
        return self.norm(x)
