"""Mean average precision, from prompts or from a linear probe with a sigmoid on each class."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.labels.class_names import distinct_classes
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.data.sources.cells import cell_texts
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks import linear
from vlp.evaluate.tasks.shared import prompts
from vlp.evaluate.tasks.shared.base import (
    Opener,
    Task,
    class_scores,
    encode_for_texts,
    need_text,
    way_of_matching,
)
from vlp.evaluate.tasks.shared.class_names import names_of
from vlp.models.network import Network
from vlp.utils import console

_RESAMPLES = 200


class _Ranked:
    """One class's samples, sorted by falling score. Equal scores are one step of the curve."""

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self.order = np.argsort(-scores, kind="stable")
        falling = -scores[self.order]
        self.positives = np.flatnonzero(truth[self.order])
        positive_scores = falling[self.positives]
        self.last = np.searchsorted(falling, positive_scores, "right") - 1
        self.last_positive = np.searchsorted(positive_scores, positive_scores, "right") - 1

    def average_precision(self, weights: np.ndarray) -> float:
        """Return the average precision with these sample weights, or NaN without a positive."""
        weights = weights[self.order]
        hits = weights[self.positives]
        precision = hits.cumsum()[self.last_positive] / weights.cumsum()[self.last].clip(min=1)
        return float(precision @ hits / hits.sum()) if hits.any() else np.nan


def _ranked(scores: Scores, truth: Tensor) -> list[_Ranked]:
    columns = scores.rows(slice(None)).nan_to_num(-torch.inf).T.numpy()
    return [_Ranked(*pair) for pair in zip(columns, truth.T.numpy(), strict=True)]


def average_precisions(scores: Scores, truth: Tensor) -> np.ndarray:
    """Return each class's average precision, or NaN for a class with no positive."""
    return np.array(
        [each.average_precision(np.ones(len(truth))) for each in _ranked(scores, truth)]
    )


def _mean(precisions: Sequence[float] | np.ndarray) -> float:
    return float(np.nansum(precisions) / max(1, np.isfinite(precisions).sum()))


def report(scores: Scores, truth: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Return the mean average precision (mAP), with its bootstrap interval and each class's AP."""
    precisions = average_precisions(scores, truth)
    ranked = _ranked(scores, truth)
    present = np.flatnonzero(np.isfinite(precisions)).tolist()
    if absent := [name for index, name in enumerate(names) if np.isnan(precisions[index])]:
        console.note(
            f"No image has {abbreviated(absent)}; map leaves those out, "
            "map_all_classes has them as 0."
        )
    drawn = intervals.resamples(len(truth), _RESAMPLES)
    draws = [_mean([each.average_precision(weights) for each in ranked]) for weights in drawn]
    mean_ap = _mean(precisions)
    share = len(present) / len(names)
    low, high = intervals.around(mean_ap, draws)
    return {
        "metrics": {"map": mean_ap, "map_all_classes": mean_ap * share},
        "intervals": {"map": (low, high), "map_all_classes": (low * share, high * share)},
        "classes": len(names),
        "classes_without_positives": len(absent),
        "per_class": {names[index]: float(precisions[index]) for index in present},
        "per_class_samples": {names[index]: int(truth[:, index].sum()) for index in present},
    }


def _labels(entry: Entry, listed: list[str]) -> list[str]:
    for field in ("objects", "labels"):
        if isinstance(values := entry.extras.get(field), list):
            return [str(label) for label in values if label is not None]
    if "npy" in entry.members:  # CLIP_benchmark stores a row of 0 and 1.
        try:
            row = np.load(io.BytesIO(entry.members["npy"].read()), allow_pickle=False)
            return [name for name, value in zip(listed, row, strict=True) if value > 0]
        except (ValueError, TypeError, EOFError) as error:
            raise BadSample("bad label", "its .npy is not a number for each class name") from error
    if entry.label is None:
        raise BadSample("no label")
    cells = cell_texts(entry.label)
    return [
        label.strip()
        for cell in cells
        for label in cell.replace("|", ";").split(";")
        if label.strip()
    ]


def _labelled(examples: EvalDataset) -> tuple[Selection, dict[int, list[str]]]:
    """Return the usable entries, and their labels by index."""
    labels = {}
    problems = {}
    for index, entry in enumerate(examples.entries):
        try:
            labels[index] = _labels(entry, examples.listed_classes or [])
        except BadSample as problem:
            problems[index] = problem
    if not any(labels.values()):
        raise InputError(
            f"{examples.source} has no labels. Give COCO's instance JSON, or a table whose "
            f"{option('label_column')} lists an image's labels."
        )
    if all(len(each) < 2 for each in labels.values()):
        console.warn(f"No image of {examples.source} has two labels. Separate them with ; or |.")
    return Selection(examples).without(problems), labels


class MultiLabel(Task):
    """The `multilabel` task, which scores images that have several labels each."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self.test_samples, self.labels = _labelled(self.test)
        used = {label for labels in self.labels.values() for label in labels}
        if settings.train:
            self.train_samples, self.train_labels = _labelled(train := self.open_train())
            known = {label for labels in self.train_labels.values() for label in labels}
            if unseen := sorted(used - known - set(train.listed_classes or [])):
                raise InputError(
                    f"{train.source} has no images of the classes {abbreviated(unseen)}."
                )
            if unseen := sorted(used - known):
                console.warn(
                    f"{train.source} has no image with {abbreviated(unseen)}, which still count."
                )
            self.classes_not_in_training = len(unseen)
            used = used | known
        listed = self.test.listed_classes or []
        self.classes = [*listed, *sorted(used - set(listed))]
        self.templates = None if settings.train else prompts.given_templates(settings, self.test)
        names = names_of(self.classes, used, self.test, settings.classnames)
        if names is None and not settings.train:
            raise InputError(
                f"The labels of {self.test.source} are numbers. Add {option('classnames', 'FILE')}."
            )
        self.names = [(names or {}).get(label, label) for label in self.classes]

    def classes_as_read(self) -> object:
        """Return the class names."""
        return self.names

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a mix of zero-shot and probe options, and zero-shot without a text side."""
        super().check(settings, network, name)
        if settings.train:
            needless = {"templates", "template_file"}
            way = "a probe takes no prompts"
        else:
            need_text(network, name)
            needless = {"features", "weight_decay", "train_images", "train_split", "train_limit"}
            way = f"a probe needs {option('train')}"
        if needless & settings.given().keys():
            raise InputError(f"The options mix zero-shot scoring with a probe: {way}.")

    def _truth(self, selection: Selection, labels: dict[int, list[str]]) -> Tensor:
        columns = {label: number for number, label in enumerate(self.classes)}
        truth = torch.zeros(len(selection), len(columns))
        for row, index in enumerate(selection.indices.tolist()):
            truth[row, [columns[label] for label in labels[index]]] = 1
        return truth

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Score each class by a probe if there are training images, and otherwise by prompts."""
        model = extractor.model
        if self.settings.train:
            train, train_features = self.vectors(extractor, self.train_samples)
            test, test_features = self.vectors(extractor, self.test_samples)
            weights, record = linear.probe(
                self.settings,
                train.selection,
                linear.inputs(train_features),
                self._truth(train.selection, self.train_labels),
                len(self.classes),
                lambda scores, truth: _mean(average_precisions(scores, truth)),
                model.device,
            )
            scores = Scores(linear.inputs(test_features), weights)
            metadata = {
                "protocol": "linear",
                "probe": record,
                "classes_not_in_training": self.classes_not_in_training,
            }
            metadata |= train.selection.counts("train_") | self.described_features(model)
        else:
            templates = self.templates_for(self.names, prompts.default_templates(model))
            test = encode_for_texts(extractor, self.test_samples)
            scores = class_scores(model, test, self.names, templates)
            metadata = {"protocol": way_of_matching(model), "templates": len(templates)}
        truth = self._truth(test.selection, self.labels)
        return (
            report(scores, truth, distinct_classes(self.names)) | test.selection.counts() | metadata
        )
