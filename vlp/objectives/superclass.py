"""SuperClass: classify an image into the subwords of its caption, weighted by their IDF."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

import torch
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch, Inputs
from vlp.data.build.label_tables import read_idf
from vlp.losses.multilabel import asymmetric_prior
from vlp.models.heads.token_head import HeadSpec, Loss, TokenHead
from vlp.models.network import Network
from vlp.objectives.base import Context, Objective, ObjectiveSettings, Output, Step, Term
from vlp.text import tokenizers
from vlp.text.idf import Idf
from vlp.text.stop_words import StopWords
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console


class SuperClassSettings(ObjectiveSettings):
    """The keys of `objective` for SuperClass."""

    loss: Loss = "softmax"
    """`softmax`, `bce`, `soft_margin`, `asl` or `two_way`. Only the first uses the IDF."""
    idf: Literal["online", "offline", "off"] | None = None
    """`online` counts tokens during training and is the softmax's default. `offline` counts them
    beforehand, and `off` weighs all tokens alike."""
    idf_table: str | None = None
    """For `offline`: a file from `vlp shards idf`. Without one, the captions are counted first."""
    tokenizer: str = "clip"
    """`clip`, `hf:NAME`, `wordnet` (the captions' nouns), or `wordnet:FILE`."""
    context_length: int | None = Field(default=CONTEXT_LENGTH, ge=3)
    """Tokens past this length, which includes start and end, are not labels. `null` keeps all."""
    markers: bool = False
    """Make the start, end and padding tokens labels too, as in the authors' code."""
    stop_words: str | None = None
    """A language, such as `english`: its nltk stop words and all punctuation are not labels."""
    vocabulary: Literal["full", "seen"] = "full"
    """The head has a row for every token, or only for those in the training captions."""
    prior_bias: bool = False
    """Start the head's bias at the tokens' prior instead of 0."""
    head_init: float = Field(default=1.0, ge=0)
    """The head's weights start at this multiple of their published standard deviation."""
    head_depth: int = Field(default=0, ge=0)
    """The number of residual MLPs before the head's linear layer."""
    asl: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.0, 4.0, 0.05)
    """The asymmetric loss's exponents for positives and for negatives, and its margin."""
    two_way: tuple[PositiveFloat, PositiveFloat] = (4.0, 1.0)
    """The two-way loss's temperatures for positives and for negatives."""

    @property
    def counts_online(self) -> bool:
        """Whether training counts tokens. Scoring needs the counts even with the IDF off."""
        return self.idf != "offline"

    @property
    def couples_samples(self) -> bool:
        """Whether the loss compares the samples of a batch."""
        return self.loss == "two_way"

    @model_validator(mode="before")
    @classmethod
    def _off_is_no_boolean(cls, value: object) -> object:
        # YAML reads a bare `off` as false.
        is_off = isinstance(value, dict) and value.get("idf") is False
        return value | {"idf": "off"} if isinstance(value, dict) and is_off else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.loss != "softmax" and self.idf in ("online", "offline"):
            raise ValueError(f"{self.loss} has binary targets, which take no IDF; set idf=off")
        if self.idf_table and self.idf != "offline":
            raise ValueError("idf_table is for idf=offline")
        if self.markers and self.tokenizer.startswith("wordnet"):
            raise ValueError("WordNet's labels have no start, end or padding; set markers=false")
        return self


def new_head(
    settings: SuperClassSettings,
    width: int,
    tokenizer: tokenizers.TokenizerSpec,
    count_tokens: Callable[[TextForm, bool], tuple[int, ArrayLike]],
    reads_patches: bool = False,
) -> TokenHead:
    """Build and initialise the head that the settings describe.

    `count_tokens(form, complete)` returns the number of training captions and how many of them
    hold each token. It is called only if a setting needs it, and may sample unless `complete`.
    """
    stop_words = StopWords.from_nltk(settings.stop_words) if settings.stop_words else None
    spec = HeadSpec(
        **settings.model_dump(include={"loss", "context_length", "markers", "asl", "two_way"}),
        tokenizer=tokenizer,
        stop_words=sorted(stop_words.words) if stop_words else None,
        depth=settings.head_depth,
        weighted=settings.loss == "softmax" and settings.idf != "off",
        reads="patch mean" if reads_patches else "pooled",
    )
    form = spec.text_form()
    form(["a dog"])  # A tokenizer that lacks its data should fail before any long work.
    table = settings.idf_table and read_idf(Path(settings.idf_table).expanduser(), form)
    seen_only = settings.vocabulary == "seen"
    complete = seen_only or not (settings.counts_online or table)
    counts = Idf(form.size)
    if complete or settings.prior_bias:
        counts.assign(*count_tokens(form, complete))
    seen = counts.frequency.nonzero()[:, 0] if seen_only else None
    spec.rows = None if seen is None else len(seen)

    head = TokenHead(spec, width)
    if seen is not None:
        head.vocabulary.choose(seen)
    if not settings.counts_online:
        head.idf.assign(*(table or (int(counts.captions), counts.frequency)))
    with torch.no_grad():
        head.weight.mul_(settings.head_init)
        if settings.prior_bias:
            head.bias.copy_(head.vocabulary.select(_prior_logits(spec, counts)))
    return head


def _prior_logits(spec: HeadSpec, counts: Idf) -> Tensor:
    """Return the logits that minimise the loss without seeing the image."""
    if spec.loss == "softmax":
        return counts.log_prior(spec.weighted)
    log_odds = counts.log_odds()
    return asymmetric_prior(log_odds, *spec.asl) if spec.loss == "asl" else log_odds


class BagClassification:
    """The steps of training a SuperClass head, for any objective that has one."""

    def __init__(
        self,
        settings: SuperClassSettings,
        context: Context,
        width: int,
        reads_patches: bool = False,
    ) -> None:
        self.counts_online = settings.counts_online
        self.couples_samples = settings.couples_samples
        self._widest_bag: int | None = None
        if context.resumed and context.resumed.head:
            self.head = TokenHead(context.resumed.head, width)
            return
        corpus = context.corpus

        def describe_tokenizer() -> tokenizers.TokenizerSpec:
            if settings.tokenizer == "wordnet":
                return tokenizers.describe(f"wordnet:{corpus.word_vocabulary()}")
            return tokenizers.describe(settings.tokenizer)

        def count_tokens(form: TextForm, complete: bool) -> tuple[int, ArrayLike]:
            return distributed.on_leader(lambda: corpus.token_counts(form, complete))

        tokenizer = distributed.on_leader(describe_tokenizer)
        self.head = new_head(settings, width, tokenizer, count_tokens, reads_patches)

    def continue_from(self, earlier: TokenHead, source: str | None) -> None:
        """Copy a trained head and its IDF counts, if it has the same tokenizer and layers.

        A head of seen tokens grows by those that only this run's captions hold.
        """
        head = self.head
        keys = {"tokenizer", "stop_words", "depth", "loss", "reads"}
        same_spec = head.spec.model_dump(include=keys) == earlier.spec.model_dump(include=keys)
        ids, earlier_ids = head.vocabulary.ids, earlier.vocabulary.ids
        if not same_spec or (ids is None) != (earlier_ids is None):
            console.note(f"The head of {source} has other labels or layers, so a new one starts.")
            return
        if ids is not None and earlier_ids is not None:
            head.grow(earlier_ids)
            earlier.grow(ids)
        weights = earlier.state_dict()
        if not self.counts_online:
            weights |= head.idf.state_dict(prefix="idf.")
        head.load_state_dict(weights)
        console.note(f"The head and its counts of tokens come from {source}.")

    def before_step(self, bags: list[Tokens]) -> None:
        """Add this step's captions to the IDF counts."""
        if self.counts_online:
            self.head.idf.count(bags)
        if self.couples_samples:
            widest = max(size for each in bags for size in each.sizes)
            self._widest_bag = max(1, distributed.all_reduce_max(widest, bags[0].ids.device))

    def output(self, features: Tensor, bags: Tokens) -> Output:
        """Return the loss, or for the two-way loss the rows that `batch_loss` needs."""
        if not self.couples_samples:
            terms = {"classification": Term(self.head(features, bags), len(bags))}
            return Output(terms, {}, {}, features)
        labels, _ = bags.padded(-1, self._widest_bag)
        return Output({}, {"classified": features, "labels": labels}, {}, features)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return this rank's part of the two-way loss. The other losses have no such term."""
        if not self.couples_samples:
            return {}
        loss = self.head(features["classified"], Tokens.unpadded(features["labels"], -1), own)
        return {"classification": Term(loss, own.stop - own.start)}


class SuperClass(Objective):
    """SuperClass trains a tower to predict which subwords its image's caption holds.

    Paper: Classification Done Right for Vision-Language Pre-Training,
    https://arxiv.org/abs/2411.03313.
    """

    Settings = SuperClassSettings
    takes_any_size = True

    @classmethod
    def least_batch_for(cls, settings: SuperClassSettings) -> int:
        """Return 2 for the two-way loss, which also ranks the samples of a batch."""
        return max(cls.least_batch, 2 if settings.couples_samples else 1)

    def __init__(self, settings: SuperClassSettings, context: Context) -> None:
        super().__init__(settings, context)
        start = context.start(text=False)
        self.network = Network(encoder := start.image)
        self.classifier = BagClassification(settings, context, encoder.width)
        if start.head:
            self.classifier.continue_from(start.head, context.init_from)
        self.network.head = self.classifier.head
        view = context.corpus.settings.training_view(encoder.spec.size)
        self.inputs = Inputs((view,), (self.classifier.head.spec.text_form(),))

    @property
    def couples_samples(self) -> bool:
        """Whether the loss is the two-way loss."""
        return self.classifier.couples_samples

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Count the captions' tokens, and return the loss's divisor."""
        self.classifier.before_step([batch.captions for batch in batches])
        return {"classification": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        """Classify the pooled features into the captions' tokens."""
        return self.classifier.output(self.network.image(batch.views[0]), batch.captions)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the two-way loss, if that is the one in use."""
        return self.classifier.batch_loss(features, own)
