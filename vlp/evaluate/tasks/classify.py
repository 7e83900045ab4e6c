"""The accuracy of a model's own trained classifier."""

from typing import Any

import torch

from vlp.data.labels.class_names import distinct_classes, spoken_names
from vlp.errors import InputError
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics import accuracy
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.evaluate.tasks.shared.probe import labelled, matched, numbers
from vlp.models.network import Network


class Classify(Task):
    """The `classify` task, which scores the classifier that a model was trained with."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self.test_samples = labelled(self.test)

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that has no classifier."""
        if not network.classifier:
            raise InputError(
                f"{name} has no classifier. Use `vlp eval linear`, or train one with "
                "`vlp train cpu/finetune init_from=MODEL`."
            )

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Classify the test images, whose labels are matched with the model's classes by name."""
        model = extractor.model
        classifier = extractor.model.network.classifier
        assert classifier is not None
        names = classifier.spec.classes
        known = dict(zip(names, distinct_classes(spoken_names(names)), strict=True))
        index = matched(self.test, None, known, f"The training data of {model.name}")
        test = extractor.encode(self.test_samples)
        logits = [classifier(part.to(model.device)).cpu() for part in test.rows[:].split(1024)]
        accuracies = accuracy.report(
            [Scores(torch.cat(logits))], numbers(test.selection, index), names
        )
        return {"protocol": "own-classifier", **accuracies, **test.selection.counts()}
