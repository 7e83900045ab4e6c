"""Captioning: CIDEr, and whether a true caption is likelier with its image than with another."""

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
    """The `caption` task, which scores a LLaVA model's greedy captions."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        if sum(bool(entry.captions) for entry in self.test.entries) < 2:
            raise InputError(f"{self.test.source} needs two captioned images or more. Give others.")
        self.test_samples = Selection(self.test).having("captions")

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Generate a caption for each image, and compare it with the image's true captions."""
        max_tokens = self.settings.max_tokens or _TOKENS
        opens = partial(each_or_problem, _opens)
        readable, _ = extractor.measure(
            opens, self.test_samples, [e.image for e in self.test_samples.entries]
        )
        extractor.encoded -= len(self.test_samples)
        entries = readable.entries
        # The wrong image comes from the set's other half, since neighbours are often alike.
        others = entries[len(entries) // 2 :] + entries[: len(entries) // 2]
        items = [(e.image, (e.captions[0], o.image)) for e, o in zip(entries, others, strict=True)]
        job = partial(writing.in_batches, partial(_described, max_tokens))
        scored, outcomes = extractor.measure(job, readable, items)
        (captions, ended, right_losses, wrong_losses) = zip(*outcomes, strict=True)
        entries = scored.entries
        scores = cider.cider(captions, [entry.captions for entry in entries])
        share = float(np.less(right_losses, wrong_losses).mean())
        return {
            "protocol": "greedy",
            "metrics": {"cider": float(scores.mean()), "right_image": share},
            "intervals": {
                "cider": intervals.of_mean(scores, cider.MOST),
                "right_image": intervals.wilson(share, len(right_losses)),
            },
            "loss": {
                "right_image": float(np.mean(right_losses)),
                "another_image": float(np.mean(wrong_losses)),
            },
            **scored.counts(),
            **writing.unfinished(ended, max_tokens),
            "written": [
                {"image": entry.name, "asked": "", "said": text, "right": entry.captions[:1]}
                for entry, text in zip(entries[: writing.SAMPLES_SHOWN], captions, strict=False)
            ],
        }


def _opens(model: Model, image: FileSlice) -> None:
    writing.pixels_of(model, image)


def _described(
    max_tokens: int, model: Model, patches: Tensor, inputs: list[tuple[str, FileSlice]]
) -> list[Any]:
    """Return each caption, whether it ended, and the true caption's loss with both images."""
    assistant = model.network.assistant
    reading = model.conversations
    assert assistant is not None
    rows = padded([reading.fitted(reading.of_caption(text))[0] for text, _ in inputs])
    ids = rows["ids"].to(model.device)
    places = rows["places"].to(model.device)
    owners = places // ids.shape[1]
    others = [writing.pixels_of(model, image) for _, image in inputs]
    images = patches, writing.patches_of(model, others)
    with model.autocast():
        by_token = [assistant(each, ids, places) for each in images]
        written = assistant.generate(patches, [None] * len(inputs), max_tokens)
    right_losses, wrong_losses = (
        (torch.bincount(owners, each) / torch.bincount(owners)).tolist() for each in by_token
    )
    return [
        (*text, *losses) for text, *losses in zip(written, right_losses, wrong_losses, strict=True)
    ]
