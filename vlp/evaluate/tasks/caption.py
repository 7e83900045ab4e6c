"""Captions: their CIDEr, and whether a true one is likelier with its image than with another."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.conversations import padded
from vlp.data.images.file_slice import FileSlice
from vlp.errors import InputError
from vlp.evaluate.features.extractor import Extractor, Selection, each_or_problem
from vlp.evaluate.metrics import cider, intervals
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared import writing
from vlp.evaluate.tasks.shared.base import Opener
from vlp.inference import Model

_TOKENS = 40


class Caption(writing.WritingTask):
    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        if sum(bool(entry.captions) for entry in self.test.entries) < 2:
            raise InputError(f"{self.test.source} needs two captioned images or more. Give others.")
        self.asked = Selection(self.test).having("captions")

    def run(self, extractor: Extractor) -> dict[str, Any]:
        most = self.settings.max_tokens or _TOKENS
        opens = partial(each_or_problem, _opens)
        readable, _ = extractor.measure(opens, self.asked, [e.image for e in self.asked.entries])
        extractor.encoded -= len(self.asked)
        entries = readable.entries
        # From the other half of the set, since neighbours in a file are often alike.
        others = entries[len(entries) // 2 :] + entries[: len(entries) // 2]
        items = [(e.image, (e.captions[0], o.image)) for e, o in zip(entries, others, strict=True)]
        job = partial(writing.in_batches, partial(_described, most))
        scored, found = extractor.measure(job, readable, items)
        (said, ended, own, other), entries = zip(*found, strict=True), scored.entries
        scores = cider.cider(said, [entry.captions for entry in entries])
        share = float(np.less(own, other).mean())
        return {
            "protocol": "greedy",
            "metrics": {"cider": float(scores.mean()), "right_image": share},
            "intervals": {
                "cider": intervals.of_mean(scores, cider.MOST),
                "right_image": intervals.wilson(share, len(own)),
            },
            "loss": {"right_image": float(np.mean(own)), "another_image": float(np.mean(other))},
            **scored.counts(),
            **writing.unfinished(ended, most),
            "written": [
                {"image": entry.name, "asked": "", "said": text, "right": entry.captions[:1]}
                for entry, text in zip(entries[: writing.SAMPLES_SHOWN], said, strict=False)
            ],
        }


def _opens(model: Model, image: FileSlice) -> None:
    writing.pixels_of(model, image)


def _described(
    most: int, model: Model, patches: Tensor, told: list[tuple[str, FileSlice]]
) -> list[Any]:
    """A caption, whether it ended, and the first true caption's mean loss with either image."""
    assistant, reading = model.network.assistant, model.conversations
    assert assistant is not None
    rows = padded([reading.fitted(reading.of_caption(text))[0] for text, _ in told])
    ids, places = rows["ids"].to(model.device), rows["places"].to(model.device)
    owners, others = places // ids.shape[1], [writing.pixels_of(model, image) for _, image in told]
    images = patches, writing.patches_of(model, others)
    with model.autocast():
        by_token = [assistant(each, ids, places) for each in images]
        written = assistant.generate(patches, [None] * len(told), most)
    own, other = (
        (torch.bincount(owners, each) / torch.bincount(owners)).tolist() for each in by_token
    )
    return [(*text, *losses) for text, *losses in zip(written, own, other, strict=True)]
