"""SuperClass: classify an image into the subwords of its caption, weighted by their IDF."""

from typing import Literal

import torch
from pydantic import Field

from vlp import ranks
from vlp.data.stream import Batch, Inputs
from vlp.models.network import Network
from vlp.models.token_head import HeadSpec, TokenHead
from vlp.objectives.base import Context, Objective, ObjectiveSettings, Output, Step, Term
from vlp.text.idf import Idf
from vlp.text.stop_words import StopWords
from vlp.text.tokenizer import VOCABULARY_SIZE


class SuperClassSettings(ObjectiveSettings):
    vocabulary: Literal["full", "seen"] = "full"
    """A head over all 49,408 tokens, or only over those that occur in the training captions."""
    prior_bias: bool = False
    """Start the head's bias at the log of the token prior, and not at 0."""
    head_init: float = Field(default=1.0, ge=0)
    """The head's weights start at this multiple of their published deviation."""
    stop_words: str | None = None
    """A language, such as `english`: its nltk stop words and all punctuation are not labels."""


class SuperClass(Objective):
    Settings = SuperClassSettings

    def __init__(self, settings: SuperClassSettings, context: Context) -> None:
        super().__init__(settings, context)
        encoder, spec = context.image_encoder(), HeadSpec()
        if settings.stop_words:
            spec.stop_words = sorted(StopWords.from_nltk(settings.stop_words).words)
        form, seen_only = spec.text_form(), settings.vocabulary == "seen"
        corpus_idf = Idf(VOCABULARY_SIZE)
        if seen_only or settings.prior_bias:
            captions, frequency = ranks.on_leader(
                lambda: context.corpus.token_counts(form, seen_only)
            )
            corpus_idf.captions += captions
            corpus_idf.frequency += torch.from_numpy(frequency)
        seen = corpus_idf.frequency.nonzero()[:, 0]
        spec.rows = len(seen) if seen_only else None

        self.network = Network(encoder, head=spec)
        self.inputs = Inputs((context.corpus.settings.training_view(encoder.spec.size),), form)
        if seen_only:
            self.head.vocabulary.choose(seen)
        with torch.no_grad():
            self.head.weight.mul_(settings.head_init)
            if settings.prior_bias:
                self.head.bias.copy_(self.head.vocabulary.select(corpus_idf.log_prior()))

    @property
    def head(self) -> TokenHead:
        assert self.network.head is not None
        return self.network.head

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        self.head.idf.count([batch.captions for batch in batches])
        return {"classification": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        loss = self.head(self.network.image(batch.views[0]), batch.captions)
        return Output({"classification": Term(loss, len(batch))}, {}, {})
