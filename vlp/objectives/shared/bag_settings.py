"""The keys of a SuperClass head, and the building of a new head from them."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

import torch
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from vlp.data.build.label_tables import read_idf
from vlp.losses.multilabel import asymmetric_prior
from vlp.models.heads.adapter import AdapterSpec
from vlp.models.heads.token_head import HeadSpec, Loss, TokenHead
from vlp.objectives.shared.distillation import StudentSettings
from vlp.text import tokenizers
from vlp.text.idf import Idf
from vlp.text.stop_words import StopWords
from vlp.text.tokenizer import CONTEXT_LENGTH
from vlp.text.tokenizers.wordnet import CATLIP_SIZE
from vlp.text.tokens import TextForm


class SuperClassSettings(StudentSettings):
    """The keys of `objective` for SuperClass."""

    loss: Loss = "softmax"
    """`softmax`, `bce`, `soft_margin`, `asl` or `two_way`. Only the first uses the IDF."""
    idf: Literal["online", "offline", "off"] | None = None
    """`online` counts tokens during training and is the softmax's default. `offline` counts them
    beforehand, and `off` weighs all tokens alike."""
    idf_table: str | None = None
    """For `offline`: a file from `vlp shards idf`. Without one, the captions are counted first."""
    tokenizer: str = "clip"
    """`clip`, `hf:NAME`, `words` (the captions' whole words), `wordnet` (their nouns), or
    `wordnet:FILE`."""
    least_captions: PositiveInt = 3
    """With `words`, a label needs this many captions."""
    most_words: PositiveInt = 40_000
    """With `words`, only so many of the commonest are labels."""
    most_nouns: PositiveInt = CATLIP_SIZE
    """With `wordnet`, only so many of the commonest nouns are labels."""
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
    held_out: float = Field(default=0.0, ge=0, le=0.5)
    """The share of the images, up to 5,000, that calibrate the tags and are not trained on."""

    def forms_learned(self) -> set[str]:
        """Return the forms of distillation that the head takes. Binary targets take none."""
        return {"words"} if self.loss == "softmax" else set()

    def head_adapter(self) -> AdapterSpec | None:
        """Return the head's adapter, which only a frozen tower's head has."""
        return None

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
        if self.markers and self.tokenizer.startswith("word"):
            raise ValueError(
                "words and WordNet's labels have no start, end or padding; set markers=false"
            )
        return self


def new_head(
    settings: SuperClassSettings,
    width: int,
    tokenizer: tokenizers.TokenizerSpec,
    count_tokens: Callable[[TextForm, bool], tuple[int, ArrayLike]],
    reads_patches: bool = False,
    calibrated: list[str] | None = None,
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
        adapter=settings.head_adapter(),
        calibrated=calibrated,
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
