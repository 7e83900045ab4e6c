"""A teacher's top words for each image, as tokens of the student's head."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from vlp import distributed
from vlp.data.labels.class_names import read_text_list
from vlp.errors import InputError, abbreviated
from vlp.models.heads.contrastive import JointSpace
from vlp.models.heads.token_head import TaughtWords, TokenHead
from vlp.models.heads.word_scorer import word_ids
from vlp.objectives.base import Context
from vlp.text import words
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import console, devices

_PROMPT = "a photo of a {}."
_PROMPT_BATCH = 256
_MOST_LISTED = 2000
_CAPTION_WORDS = 8  # So many top words stand in for a missing caption in the IDF's counts.


class TeacherWords:
    """The base of both kinds of teacher. Each label has a name, which may be empty."""

    names: list[str]

    def logits(self, features: Tensor, centre: Tensor) -> Tensor:
        """Return (images, labels) logits. `centre` is the mean of a pair's image vectors."""
        raise NotImplementedError

    def student_ids(self, form: TextForm) -> list[list[int]]:
        """Return each label's tokens in the student's tokenizer."""
        return [sorted({*row}) for row in word_ids(form, self.names)]


class HeadWords(TeacherWords):
    """A SuperClass head, whose labels are the tokens that it trained on."""

    def __init__(self, head: TokenHead) -> None:
        self.head = head
        every = head.vocabulary.select(torch.arange(len(head.idf.frequency)))
        is_trained = (head.idf.frequency[every] > 0) | (head.idf.captions == 0)
        self._rows = is_trained.nonzero()[:, 0]
        self._ids = every[is_trained].tolist()
        tokenizer = open_tokenizer(head.spec.tokenizer)
        spelled = [tokenizer.decode([each]) for each in self._ids]
        # A piece of a word means nothing to another tokenizer.
        self.names = [
            name if name.isalnum() and again == [token] else ""
            for token, name, again in zip(
                self._ids, spelled, tokenizer.encode(spelled), strict=True
            )
        ]

    def logits(self, features: Tensor, centre: Tensor) -> Tensor:
        """Return the head's own logits."""
        self._rows = self._rows.to(features.device)
        return self.head.logits(features).index_select(1, self._rows)

    def student_ids(self, form: TextForm) -> list[list[int]]:
        """Return each token as it is, or its word's tokens if the student has another tokenizer."""
        if form.tokenizer.digest() == self.head.spec.tokenizer.digest() and not form.stop_words:
            return [[each] for each in self._ids]
        return super().student_ids(form)


class PairWords(TeacherWords):
    """A pair, which scores a list of words by prompts."""

    def __init__(
        self, joint: JointSpace, scale: float, listed: str | None, context: Context
    ) -> None:
        self.joint = joint
        self.scale = scale
        if listed:
            self.names = list(dict.fromkeys(read_text_list(listed, "objective.distil.word_list")))
            return
        common = distributed.on_leader(lambda: context.corpus.common_words(1, 2 * _MOST_LISTED))
        self.names = [*filter(words.is_content_word, common)][:_MOST_LISTED]
        if not self.names:
            raise InputError(
                "The teacher is a pair, and there are no captions to take its words from. Add "
                "objective.distil.word_list=FILE."
            )

    @cached_property
    def _vectors(self) -> Tensor:
        form, device = self.joint.spec.text_form(), self.joint.temperature.log_scale.device
        prompts = [_PROMPT.format(name) for name in self.names]
        parts = (prompts[at : at + _PROMPT_BATCH] for at in range(0, len(prompts), _PROMPT_BATCH))
        return torch.cat([self.joint.text_vectors(form(part).to(device)) for part in parts])

    def logits(self, features: Tensor, centre: Tensor) -> Tensor:
        """Return the scaled cosines less each word's mean, since some words fit every image."""
        return self.scale * (self.joint.image_vectors(features) - centre) @ self._vectors.T


class WordTargets:
    """The map from a teacher's top labels to sparse targets. A label's tokens share its weight."""

    def __init__(self, teacher: TeacherWords, form: TextForm, count: int, share: float) -> None:
        rows = teacher.student_ids(form)
        if not any(rows):
            raise InputError(
                "The student's tokenizer has none of the teacher's words. Set objective.tokenizer "
                "to the teacher's, or objective.distil.words=0."
            )
        if lost := [
            name for name, row in zip(teacher.names, rows, strict=True) if name and not row
        ]:
            console.note(f"The student has no label for the teacher's {abbreviated(lost)}.")
        self.teacher = teacher
        self.share = share
        self._count = min(count, sum(map(bool, rows)))
        self._ids, is_real = Tokens.pack(rows).padded(-1)
        self._parts = is_real / is_real.sum(1, keepdim=True).clamp_min(1)

    def __call__(self, features: Tensor, centre: Tensor) -> TaughtWords:
        """Return the softmax over each image's top labels, from the best down."""
        self._ids, self._parts = (
            devices.to_device_async(each, features.device) for each in (self._ids, self._parts)
        )
        logits = self.teacher.logits(features, centre).float()
        best, labels = logits.masked_fill(self._ids[:, 0] < 0, -torch.inf).topk(self._count)
        weights = best.softmax(1)[..., None] * self._parts[labels]
        # Padding has no weight, and repeats its label's first token.
        ids = self._ids[labels]
        ids = ids.where(ids >= 0, ids[..., :1])
        return TaughtWords(ids.flatten(1), weights.flatten(1), self.share)

    def stand_in_counts(self, taught: TaughtWords, captions: Tokens, tokens: int) -> Tensor:
        """Count each token among the top words of the images that have no caption."""
        ids = taught.ids[:, : _CAPTION_WORDS * self._ids.shape[1]].sort(1).values
        is_first = ids.diff(dim=1, prepend=ids[:, :1] - 1) != 0
        counted = is_first & (captions.lengths == 0)[:, None]
        return ids.new_zeros(tokens).index_add_(0, ids.flatten(), counted.flatten().long())


def with_teachers_tokens(
    counts: tuple[int, Sequence[int] | Tensor], teacher: TeacherWords, form: TextForm
) -> tuple[int, Tensor]:
    """Count each of the teacher's tokens at least once, so that a head has a row for it."""
    captions, frequency = counts[0], torch.as_tensor(counts[1]).clone()
    taught = [token for row in teacher.student_ids(form) for token in row]
    frequency[taught] = frequency[taught].clamp_min(1)
    return max(captions, len(taught)), frequency
