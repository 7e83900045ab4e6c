"""Zero-shot classification with an ensemble of prompts."""

from typing import Any

from vlp.data.labels.class_names import distinct_classes
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics import accuracy
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared import prompts
from vlp.evaluate.tasks.shared.base import (
    Opener,
    Task,
    class_scores,
    encode_for_texts,
    need_text,
    way_of_matching,
)
from vlp.evaluate.tasks.shared.class_names import class_names
from vlp.evaluate.tasks.shared.probe import labelled, numbers
from vlp.models.network import Network
from vlp.utils import console


class ZeroShot(Task):
    """The `zeroshot` task, which classifies images by the prompts of their class names."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self.test_samples = labelled(self.test)
        self.templates = prompts.given_templates(settings, self.test)
        if (names := class_names(self.test, settings.classnames)) is None:
            raise InputError(
                f"The classes of {self.test.source} are numbers "
                f"({abbreviated(self.test.classes)}), which make no prompts. "
                f"Add {option('classnames', 'FILE')}, or {option('classnames', 'imagenet')}."
            )
        self.names = list(names.values())
        # A benchmark of digits has templates that are made for them.
        are_meant = settings.classnames or self.test.templates()
        if not are_meant and all(name.isdecimal() for name in self.names):
            console.warn(
                f"The classes of {self.test.source} are numbers ({abbreviated(self.names)}), and "
                f"so are the prompts. {option('classnames', 'FILE')} gives them names."
            )
        self.index = {label: number for number, label in enumerate(names)}

    def classes_as_read(self) -> object:
        """Return the class names, and the class number of each label."""
        return self.names, self.index

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that cannot score texts."""
        need_text(network, name)

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Classify each image as the class whose prompts it matches best."""
        templates = self.templates_for(self.names, prompts.default_templates(extractor.model))
        test = encode_for_texts(extractor, self.test_samples)
        scores = class_scores(extractor.model, test, self.names, templates)
        labels = numbers(test.selection, self.index)
        return {
            "protocol": way_of_matching(extractor.model),
            **accuracy.report([scores], labels, distinct_classes(self.names)),
            **test.selection.counts(),
            "templates": len(templates),
        }
