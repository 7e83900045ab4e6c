"""SuperClass's head, which maps pooled image features to a logit for each subword."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Stored
from vlp.losses import multilabel
from vlp.losses.bag_softmax import SparseTargets, bag_softmax_loss, chunk_softmax
from vlp.models.heads.adapter import Adapter, AdapterSpec
from vlp.models.heads.calibration import Calibration
from vlp.models.image.kernels import Tuner
from vlp.models.image.readout import POOLED, Readout
from vlp.models.text.vocabulary import Vocabulary
from vlp.text.idf import Idf
from vlp.text.stop_words import StopWords
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokenizers import CLIP, TokenizerSpec
from vlp.text.tokens import TextForm, Tokens

Loss = Literal["softmax", "bce", "soft_margin", "asl", "two_way"]


class HeadSpec(Stored):
    """The architecture, the tokenizer and the loss of a `TokenHead`."""

    rows: int | None = None  # It is set where only the tokens that occur have a row.
    context_length: int | None = CONTEXT_LENGTH
    stop_words: list[str] | None = None
    tokenizer: TokenizerSpec = CLIP
    markers: bool = False
    depth: int = 0
    loss: Loss = "softmax"
    weighted: bool = True  # Whether training weights the targets by their IDF.
    asl: tuple[float, float, float] = (0.0, 4.0, 0.05)
    two_way: tuple[float, float] = (4.0, 1.0)
    reads: Literal["pooled", "patch mean"] = "pooled"
    adapter: AdapterSpec | None = None  # It takes the norm's place, on a frozen tower.
    # A head with a calibration lists the words that have their own, and any other has None.
    calibrated: list[str] | None = None

    later_keys = ("adapter", "calibrated")

    @property
    def readout(self) -> Readout:
        """The features of the tower that the head reads."""
        return POOLED if self.reads == "pooled" else Readout("mean")

    def text_form(self) -> TextForm:
        """Return the way in which a caption becomes a bag of tokens for this head."""
        removed = None if self.stop_words is None else StopWords(frozenset(self.stop_words))
        return TextForm("bag", self.context_length, removed, self.tokenizer, self.markers)


class TaughtWords(NamedTuple):
    """A teacher's top tokens for each image, and the share of the target that they get."""

    ids: Tensor  # (batch, count)
    weights: Tensor  # (batch, count). Each row sums to 1.
    share: float


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_norm = nn.LayerNorm(width)
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)
        for layer in (self.c_fc, self.c_proj):
            nn.init.normal_(layer.weight, std=(2 * width) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.c_proj(F.gelu(self.c_fc(self.c_norm(x))))


class TokenHead(nn.Module):
    """A linear classifier over a tokenizer's vocabulary, with the captions' IDF statistics."""

    def __init__(self, spec: HeadSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        tokens = spec.text_form().size
        self.vocabulary = Vocabulary(tokens, spec.rows)
        self.idf = Idf(tokens)
        self.adapter = Adapter(spec.adapter, width) if spec.adapter else None
        self.calibration = None if spec.calibrated is None else Calibration(spec.calibrated)
        width = spec.adapter.width if spec.adapter else width
        self.mlps = nn.Sequential(*(_Residual(width) for _ in range(spec.depth)))
        self.norm = nn.Identity() if spec.adapter else nn.LayerNorm(width)
        self.weight = nn.Parameter(width**-0.5 * torch.randn(self.vocabulary.size, width))
        self.bias = nn.Parameter(torch.zeros(self.vocabulary.size))
        self.softmax = chunk_softmax

    @torch.no_grad()
    def grow(self, ids: Tensor) -> Tensor:
        """Give a row to each of these tokens that has none, and return where the old rows went.

        A new row starts as the mean row with the lowest bias, so it is unlikely for every image.
        """
        old_ids = self.vocabulary.ids
        assert old_ids is not None
        every = torch.cat([old_ids, ids]).unique()
        moved = torch.searchsorted(every, old_ids)
        # A sum in float64 rounds to the same float32 on any number of threads.
        weight = self.weight.double().mean(0).float().repeat(len(every), 1)
        self.weight = nn.Parameter(weight.index_copy_(0, moved, self.weight))
        self.bias = nn.Parameter(
            self.bias.min().repeat(len(every)).index_copy_(0, moved, self.bias)
        )
        self.spec = self.spec.model_copy(update={"rows": len(every)})
        self.vocabulary = Vocabulary(len(self.idf.frequency), len(every))
        self.vocabulary.choose(every)
        return moved

    def tune_kernels(self, tuner: Tuner) -> None:
        """Compile the softmax over each chunk of logits, in a run that is compiled."""
        if tuner.compile:
            self.softmax = tuner.compile(self.softmax)

    def forward(
        self,
        features: Tensor,
        bags: Tokens,
        own: slice = slice(None),
        taught: TaughtWords | None = None,
    ) -> Tensor:
        """Return the loss summed over the batch. The two-way loss gives the `own` rows' part."""
        spec = self.spec
        layer = self._hidden(features), self.weight, self.bias
        columns, known = self.vocabulary.rows(bags.ids)
        if spec.loss == "softmax":
            weights = self.idf.targets(bags, spec.weighted, known_only=False) * known
            targets = SparseTargets(bags.rows, columns, weights)
            if taught:
                targets = self._mixed(targets, taught)
            return bag_softmax_loss(*layer, targets, softmax=self.softmax)
        present = SparseTargets(bags.rows, columns, known.float())
        if spec.loss == "two_way":
            return multilabel.two_way_loss(*layer, present, own, *spec.two_way)
        if spec.loss == "asl":
            return multilabel.asymmetric_loss(*layer, present, *spec.asl)
        scale = 1 / self.vocabulary.size if spec.loss == "soft_margin" else 1.0
        return multilabel.bce_loss(*layer, present) * scale

    def _mixed(self, captions: SparseTargets, taught: TaughtWords) -> SparseTargets:
        """Mix a teacher's targets into the captions'. They fill what a caption leaves empty."""
        mass = captions.weights.new_zeros(len(taught.ids))
        mass = mass.index_add_(0, captions.rows, captions.weights) * (1 - taught.share)
        columns, known = self.vocabulary.rows(taught.ids.flatten())
        rows = torch.arange(len(mass), device=mass.device).repeat_interleave(taught.ids.shape[1])
        weights = (taught.weights * (1 - mass[:, None])).flatten() * known
        return SparseTargets(
            torch.cat([captions.rows, rows]),
            torch.cat([captions.columns, columns]),
            torch.cat([captions.weights * (1 - taught.share), weights]),
        )

    def _hidden(self, features: Tensor) -> Tensor:
        return self.norm(self.mlps(self.adapter(features) if self.adapter else features))

    def logits(self, features: Tensor) -> Tensor:
        """Map (batch, width) features to (batch, rows) logits."""
        return F.linear(self._hidden(features), self.weight, self.bias)

    def log_prior(self) -> Tensor:
        """Return the (rows,) log-frequency of each token among the targets of training."""
        if self.spec.loss == "asl":  # Its logits of rare tokens lie far above their frequency.
            return self.usual_logits().log_softmax(0)
        return self.vocabulary.select(self.idf.log_prior(self.spec.weighted))

    def usual_logits(self) -> Tensor:
        """Return the (rows,) logits that a sigmoid head would give without seeing the image."""
        odds = self.vocabulary.select(self.idf.log_odds())
        return (
            multilabel.asymmetric_prior(odds, *self.spec.asl) if self.spec.loss == "asl" else odds
        )

    # score(text, image) = sum_c y_c (log_softmax(z)_c - log prior_c) is linear in the image's
    # features and its log-partition, so it is the dot product of these two (width + 2)-vectors.

    def image_vectors(self, features: Tensor) -> Tensor:
        """Return (batch, width + 2) vectors whose dot product with `text_vectors` is the score."""
        x = self._hidden(features)
        partition = F.linear(x, self.weight, self.bias).logsumexp(1, keepdim=True)
        return torch.cat([x, torch.ones_like(partition), -partition], 1)

    def text_vectors(self, bags: Tokens) -> Tensor:
        """Return the (texts, width + 2) IDF-weighted mean of each bag's rows of the head."""
        columns, known = self.vocabulary.rows(bags.ids)
        weights = self.idf.targets(bags) * known
        offsets = (self.bias - self.log_prior())[columns, None]
        tokens = torch.cat([self.weight[columns], offsets, torch.ones_like(offsets)], 1)
        vectors = tokens.new_zeros(len(bags), tokens.shape[1])
        return vectors.index_add_(0, bags.rows, tokens * weights[:, None])
