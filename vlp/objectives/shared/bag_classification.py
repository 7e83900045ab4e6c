"""The steps of training a SuperClass head, for any objective that has one."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch, Inputs
from vlp.data.held_out import HeldOut
from vlp.errors import InputError
from vlp.models.heads.token_head import TaughtWords, TokenHead
from vlp.objectives.base import Context, Output, Preview, Term
from vlp.objectives.shared.bag_settings import SuperClassSettings, new_head
from vlp.objectives.shared.distillation import Distillation
from vlp.objectives.shared.teacher_words import TeacherWords, WordTargets, with_teachers_tokens
from vlp.text import tokenizers, words
from vlp.text.tokenizers.whole_words import WordTokenizer
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console

_IMAGES_TO_CALIBRATE = 8


def _tokenizer(
    settings: SuperClassSettings, context: Context, teacher: TeacherWords | None
) -> tokenizers.TokenizerSpec:
    corpus = context.corpus
    if settings.tokenizer == "wordnet":
        return tokenizers.describe(f"wordnet:{corpus.word_vocabulary(settings.most_nouns)}")
    if settings.tokenizer != "words":
        return tokenizers.describe(settings.tokenizer)
    labels = corpus.common_words(settings.least_captions, settings.most_words)
    labels += [word for name in (teacher.names if teacher else []) for word in words.split(name)]
    if not labels:
        raise InputError(
            f"No word is in {settings.least_captions} captions. Lower objective.least_captions."
        )
    return WordTokenizer.describe(list(dict.fromkeys(labels)))


def _common_enough(held_out: HeldOut, context: Context) -> list[str]:
    """List the words that enough held-out images have for a calibration of their own."""
    counts = Counter(
        word
        for _, captions in held_out.samples(context.corpus)
        for word in {*words.split(" ".join(captions))}
    )
    return sorted(word for word, images in counts.items() if images >= _IMAGES_TO_CALIBRATE)


class BagClassification:
    """A run's head, with its held-out images and any teacher's words."""

    def __init__(
        self,
        settings: SuperClassSettings,
        context: Context,
        width: int,
        reads_patches: bool = False,
        distillation: Distillation | None = None,
    ) -> None:
        self.counts_online = settings.counts_online
        self.couples_samples = settings.couples_samples
        self.is_new = not (context.resumed and context.resumed.head)
        self._widest_bag: int | None = None
        corpus = context.corpus
        self.held_out = None
        if share := settings.held_out:
            self.held_out = distributed.on_leader(lambda: HeldOut.choose(corpus, share))
            if corpus.places:
                console.warn("The shards have changed, so some held-out images may have trained.")
        teacher = distillation.teacher_words() if distillation else None
        if distillation and not teacher:
            try:
                distributed.on_leader(corpus.check_captions)
            except InputError as error:
                hint = "objective.name=distil learns a teacher's features without captions."
                raise InputError(f"{error} {hint}") from error
        self._needs_captions = not (teacher if distillation else settings.teacher)
        if context.resumed and context.resumed.head:
            self.head = TokenHead(context.resumed.head, width)
        else:
            self.head = self._new_head(settings, context, width, reads_patches, teacher)
        self.distillation = distillation
        self.targets = None
        if teacher and distillation:
            form, count = self.head.spec.text_form(), settings.distil.top_words
            self.targets = WordTargets(teacher, form, count, distillation.words)
        self._uncaptioned = sum(s.contents.samples for s in corpus.shards) - corpus.captioned
        if teacher and self._uncaptioned and not reads_patches:
            console.note(
                f"{self._uncaptioned:,} images have no caption, and get the teacher's words."
            )

    def _new_head(
        self,
        settings: SuperClassSettings,
        context: Context,
        width: int,
        reads_patches: bool,
        teacher: TeacherWords | None,
    ) -> TokenHead:
        corpus = context.corpus

        def count_tokens(form: TextForm, complete: bool) -> tuple[int, ArrayLike]:
            counts: tuple[int, Any] = 0, torch.zeros(form.size, dtype=torch.int64)
            if corpus.captioned or not teacher:
                counts = distributed.on_leader(lambda: corpus.token_counts(form, complete))
            return with_teachers_tokens(counts, teacher, form) if teacher else counts

        tokenizer = distributed.on_leader(lambda: _tokenizer(settings, context, teacher))
        calibrated = None
        if held_out := self.held_out:
            calibrated = distributed.on_leader(lambda: _common_enough(held_out, context))
        return new_head(settings, width, tokenizer, count_tokens, reads_patches, calibrated)

    def added_to(self, inputs: Inputs) -> Inputs:
        """Return the inputs with the head's bags after their first form of the caption, if any."""
        texts = (*inputs.texts[:1], self.head.spec.text_form(), *inputs.texts[1:])
        needs_caption = bool(inputs.texts) or self._needs_captions
        return replace(inputs, texts=texts, held_out=self.held_out, needs_caption=needs_caption)

    def continue_from(self, earlier: TokenHead, source: str | None) -> None:
        """Copy a trained head and its IDF counts, if it has the same tokenizer and layers.

        A head of seen tokens grows by those that only this run's captions hold.
        """
        head = self.head
        keys = {"tokenizer", "stop_words", "depth", "loss", "reads", "adapter"}
        same_spec = head.spec.model_dump(include=keys) == earlier.spec.model_dump(include=keys)
        ids, earlier_ids = head.vocabulary.ids, earlier.vocabulary.ids
        if not same_spec or (ids is None) != (earlier_ids is None):
            console.note(f"The head of {source} has other labels or layers, so a new one starts.")
            return
        if ids is not None and earlier_ids is not None:
            head.grow(earlier_ids)
            earlier.grow(ids)
        # A calibration belongs to one set of weights, so the earlier one is of no use.
        weights = {k: v for k, v in earlier.state_dict().items() if "calibration." not in k}
        if head.calibration:
            weights |= head.calibration.state_dict(prefix="calibration.")
        if not self.counts_online:
            weights |= head.idf.state_dict(prefix="idf.")
        head.load_state_dict(weights)
        self.is_new = False
        console.note(f"The head and its counts of tokens come from {source}.")

    def before_step(self, bags: list[Tokens]) -> None:
        """Add this step's captions to the IDF counts."""
        if self.counts_online:
            self.head.idf.count(bags)
        if self.couples_samples:
            widest = max(size for each in bags for size in each.sizes)
            self._widest_bag = max(1, distributed.all_reduce_max(widest, bags[0].ids.device))

    @torch.no_grad()
    def taught(self, batch: Batch) -> TaughtWords | None:
        """Return the teacher's top words for a micro-batch, if the head learns them."""
        if not (self.targets and self.distillation):
            return None
        return self.targets(self.distillation.lesson(batch).features, self.distillation.centre)

    def count_stand_ins(self, preview: Preview) -> None:
        """Count the teacher's top words as the captions of the images that have none."""
        targets, frequency = self.targets, self.head.idf.frequency
        if not (targets and self._uncaptioned and self.counts_online):
            return

        def count(batch: Batch) -> Tensor:
            taught = self.taught(batch)
            assert taught is not None
            return targets.stand_in_counts(taught, batch.captions, len(frequency))

        frequency += distributed.all_reduce_sum(torch.stack(preview(count)).sum(0))

    def output(self, features: Tensor, bags: Tokens, taught: TaughtWords | None = None) -> Output:
        """Return the loss, or for the two-way loss the rows that `batch_loss` needs."""
        if not self.couples_samples:
            terms = {"classification": Term(self.head(features, bags, taught=taught), len(bags))}
            return Output(terms, {}, {}, features)
        labels, _ = bags.padded(-1, self._widest_bag)
        return Output({}, {"classified": features, "labels": labels}, {}, features)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return this rank's part of the two-way loss. The other losses have no such term."""
        if not self.couples_samples:
            return {}
        loss = self.head(features["classified"], Tokens.unpadded(features["labels"], -1), own)
        return {"classification": Term(loss, own.stop - own.start)}
