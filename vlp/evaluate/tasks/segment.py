"""The mIoU of a model's own segmenter, by a sliding window, at each mask's own size."""

from functools import partial
from typing import Any

import numpy as np

from vlp import prediction
from vlp.data.images.picture import Picture
from vlp.data.labels.legend import Legend
from vlp.data.sources.catalog import Entry
from vlp.data.sources.entry_masks import read_mask
from vlp.errors import InputError, option
from vlp.evaluate.features.extractor import Extractor, each_or_problem
from vlp.evaluate.metrics.iou import overlaps
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared import masks
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.inference import Model, needed_part
from vlp.models.network import Network


def own_legend(model: Model) -> Legend:
    """Return the classes that a model's segmenter was trained on."""
    spec = needed_part(model.network, model.name, "segmenter", "upernet").spec
    return Legend(tuple(spec.values), spec.names and tuple(spec.names), tuple(spec.ignored))


class Segment(Task):
    """The `segment` task, which scores the segmenter that a model was trained with.

    The test masks must number their classes as the training masks did.
    """

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self.test_samples = masks.Masked(self.test, settings.masks, option("masks"))

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that has no segmenter."""
        needed_part(network, name, "segmenter", "upernet")

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Segment each image, and return the mIoU and the pixel accuracy."""
        trained = own_legend(extractor.model)
        masked = self.test_samples
        self._refuse_other_names(trained, extractor.model.name)
        legend = trained.ignoring(masks.given_ignore(self.settings) or ())
        masks.refuse_strays(legend, masked.first_with, extractor.model.name)
        job = partial(each_or_problem, partial(_overlaps, legend))
        scored, by_image = extractor.measure(job, masked.selection, masked.of(masked.selection))
        return {
            "protocol": "sliding-window",
            **masks.report(np.stack(by_image), legend),
            **scored.counts(),
        }

    def _refuse_other_names(self, trained: Legend, name: str) -> None:
        if self.settings.masks or not (stored := self.test.legend()):
            return
        named = dict(zip(stored.values, stored.names or (), strict=False))
        for value, label in zip(trained.values, trained.names or (), strict=False):
            if named.get(value, label) != label:
                raise InputError(
                    f"The mask value {value} is '{label}' to {name}, and '{named[value]}' in "
                    f"{self.test.source}. Build both sets with the same {option('classnames')}."
                )


def _overlaps(legend: Legend, model: Model, entry: Entry) -> np.ndarray:
    truth = read_mask(entry)
    picture = Picture(entry.image.read())
    with model.autocast():
        numbers = prediction.segment(model.network, picture, truth.shape, model.device)
    predicted = np.array(own_legend(model).values)[numbers]
    return overlaps(legend.numbers(predicted), legend.numbers(truth), len(legend))
