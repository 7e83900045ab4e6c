"""The base of the tasks that learn classes from labelled training images."""

from typing import Any

import torch
from torch import Tensor

from vlp.data.labels.class_names import distinct_classes
from vlp.data.shards.side_files import CLASS_NAMES_FILE
from vlp.data.sources.eval_dataset import MAX_REJECTED, EvalDataset
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Selection
from vlp.evaluate.metrics import accuracy
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.evaluate.tasks.shared.class_names import class_names


def labelled(examples: EvalDataset) -> Selection:
    """Select the images that have a label, and refuse a data set with fewer than two classes."""
    has_lists = [e.label is None and "labels" in e.extras for e in examples.entries]
    has_several = "Its images have several labels each: use `vlp eval multilabel`"
    if len(examples.classes) < 2:
        hint = f"Give class folders, labelled shards or a table with {option('label_column')}"
        if any(has_lists) or any("objects" in entry.extras for entry in examples.entries):
            hint = has_several
        raise InputError(f"{examples.source} has no classes to tell apart. {hint}.")
    if sum(has_lists) > MAX_REJECTED * len(has_lists):
        raise InputError(f"{examples.source} has no single class for each image. {has_several}.")
    return Selection(examples).having("label")


def numbers(selection: Selection, index: dict[str, int]) -> Tensor:
    """Return the class number of each selected image."""
    return torch.tensor([index[entry.label or ""] for entry in selection.entries])


def shown_names(examples: EvalDataset, file: str | None) -> dict[str, str]:
    """Return a distinct name for each label."""
    names = class_names(examples, file) or {label: label for label in examples.classes}
    return dict(zip(names, distinct_classes(names.values()), strict=True))


def matched(
    test: EvalDataset, file: str | None, known: dict[str, str], owner: str
) -> dict[str, int]:
    """Return the class number of each test label, matched by label or else by name.

    `known` gives the name of each training label, and `owner` names their source in errors.
    """
    present = {entry.label for entry in test.entries if entry.label is not None}
    by_label = {label: number for number, label in enumerate(known)}
    # Two sets that each come with their own class names may number the classes differently.
    both_name_numbers = (
        file is None
        and test.beside(CLASS_NAMES_FILE)
        and all(label.isdecimal() and label != name for label, name in known.items())
    )
    if present <= by_label.keys() and not both_name_numbers:
        return by_label
    by_name = {name.casefold(): number for number, name in enumerate(known.values())}
    names = shown_names(test, file)
    if absent := sorted(label for label in present if names[label].casefold() not in by_name):
        listed = abbreviated([label for label in absent if label not in known] or absent)
        raise InputError(
            f"{owner} has no images of the classes {listed}. Label both sets alike, and raise any "
            f"{option('train_limit')}."
        )
    return {label: by_name[names[label].casefold()] for label in present}


class Probe(Task):
    """The base class of the tasks that fit a classifier to frozen features."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self.test_samples = labelled(self.test)
        self.train_samples = labelled(train := self.open_train())
        present = {e.label for e in train.entries}
        names = shown_names(train, settings.classnames)
        known = {label: name for label, name in names.items() if label in present}
        self.names = list(known.values())
        self.train_index = {label: number for number, label in enumerate(known)}
        self.test_index = matched(self.test, settings.classnames, known, train.source)

    def classes_as_read(self) -> object:
        """Return the class names, and the class number of each test label."""
        return self.names, self.test_index

    def report(self, runs: list[Scores], test: Selection, train: Selection) -> dict[str, Any]:
        """Return the accuracies of `runs`, with the counts of the test and training images."""
        accuracies = accuracy.report(runs, numbers(test, self.test_index), self.names)
        return accuracies | test.counts() | train.counts("train_")
