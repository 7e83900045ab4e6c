"""SuperClass's head: from pooled image features to a softmax over subwords."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.losses.bag_softmax import SparseTargets, bag_softmax_loss
from vlp.models.vocabulary import Vocabulary
from vlp.settings import Settings
from vlp.text.idf import Idf
from vlp.text.stop_words import StopWords
from vlp.text.tokenizer import CONTEXT_LENGTH, VOCABULARY_SIZE
from vlp.text.tokens import TextForm, Tokens


class HeadSpec(Settings):
    rows: int | None = None  # where the head covers only the tokens that occur
    context_length: int = CONTEXT_LENGTH
    stop_words: list[str] | None = None

    def text_form(self) -> TextForm:
        removed = None if self.stop_words is None else StopWords(frozenset(self.stop_words))
        return TextForm("bag", self.context_length, removed)


class TokenHead(nn.Module):
    def __init__(self, spec: HeadSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.vocabulary = Vocabulary(spec.rows)
        self.idf = Idf(VOCABULARY_SIZE)
        self.norm = nn.LayerNorm(width)
        self.weight = nn.Parameter(width**-0.5 * torch.randn(self.vocabulary.size, width))
        self.bias = nn.Parameter(torch.zeros(self.vocabulary.size))

    def forward(self, features: Tensor, bags: Tokens) -> Tensor:
        """The loss, summed over the batch."""
        return bag_softmax_loss(self.norm(features), self.weight, self.bias, self._targets(bags))

    def _targets(self, bags: Tokens) -> SparseTargets:
        columns, known = self.vocabulary.rows(bags.ids)
        return SparseTargets(bags.rows, columns, self.idf.targets(bags) * known)

    # score(text, image) = sum_c y_c (log_softmax(z)_c - log prior_c) is linear in the image's
    # features and its log-partition, so it is the dot product of these two (width + 2)-vectors.

    def image_vectors(self, features: Tensor) -> Tensor:
        x = self.norm(features)
        partition = F.linear(x, self.weight, self.bias).logsumexp(1, keepdim=True)
        return torch.cat([x, torch.ones_like(partition), -partition], 1)

    def text_vectors(self, bags: Tokens) -> Tensor:
        rows, columns, weights = self._targets(bags)
        offsets = (self.bias - self.vocabulary.select(self.idf.log_prior()))[columns, None]
        tokens = torch.cat([self.weight[columns], offsets, torch.ones_like(offsets)], 1)
        vectors = tokens.new_zeros(len(bags), tokens.shape[1])
        return vectors.index_add_(0, rows, tokens * weights[:, None])
