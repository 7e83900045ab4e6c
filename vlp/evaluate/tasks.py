"""`vlp eval`: open and check the data once, then score any number of models on it."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from vlp import console
from vlp.data.examples import Examples
from vlp.data.sources import SourceOptions
from vlp.data.sources.records import plain_class_name
from vlp.data.sources.text_files import read_lines
from vlp.errors import InputError, some
from vlp.evaluate import fewshot, knn, retrieval, zeroshot
from vlp.evaluate.features import Encoded, encode
from vlp.inference import Model, no_text_error
from vlp.models.network import NetworkSpec
from vlp.settings import Settings

_ONLY_FOR = {
    "train": ("fewshot", "knn"),
    "shots": ("fewshot",),
    "k": ("knn",),
    "temperature": ("knn",),
    "classnames": ("zeroshot",),
    "templates": ("zeroshot",),
}
_ACCURACIES = ("top1", "top5", "mean_per_class_recall")
METRICS = {"retrieval": retrieval.METRICS} | dict.fromkeys(
    ("zeroshot", "fewshot", "knn"), _ACCURACIES
)


class EvalSettings(Settings):
    task: Literal["zeroshot", "retrieval", "fewshot", "knn"] = "retrieval"
    data: str
    """Shards, or anything that `vlp shards build` reads."""
    images: str | None = None
    """The folder that a caption file's image names refer to."""
    train: str | None = None
    """For `fewshot` and `knn`: the labelled images that they learn from."""
    k: PositiveInt | None = None
    """For `knn`: 20 neighbours by default."""
    temperature: PositiveFloat | None = None
    """For `knn`: 0.07 by default."""
    shots: PositiveInt | None = None
    """For `fewshot`: 10 by default."""
    classnames: str | None = None
    """For `zeroshot`: a file with one name on each line, in the order of the classes."""
    templates: list[str] | None = None
    """For `zeroshot`: prompts with `{}` for the class name."""


class Evaluation:
    def __init__(
        self,
        settings: EvalSettings,
        spec: NetworkSpec,
        model_name: str,
        reading: SourceOptions | None = None,
    ) -> None:
        self.settings, task = settings, settings.task
        for name, owners in _ONLY_FOR.items():
            if getattr(settings, name) and task not in owners:
                raise InputError(
                    f"'{name}' is a setting of {some(owners)}, not of {task}. Leave it out."
                )
        learns = task in _ONLY_FOR["train"]
        if not (learns or spec.head or spec.joint or spec.captioner):
            raise no_text_error(model_name)
        if learns and not settings.train:
            raise InputError(f"{task} learns from labelled images. Add --train DATA.")
        reading = reading or SourceOptions(images=settings.images)
        self.test = Examples(settings.data, reading)
        if task == "retrieval":
            if not any(entry.captions for entry in self.test.entries):
                raise InputError(
                    f"{settings.data} has no captions to retrieve. Give captioned images."
                )
            return
        self.classes = _classes(self.test)
        if task == "zeroshot":
            zeroshot.check_templates(settings.templates or [])
            self.names = self._class_names()
        else:
            self.train = Examples(settings.train or "", reading)
            self.classes = self._training_classes()

    def run(self, model: Model) -> dict[str, Any]:
        task = self.settings.task
        result = getattr(self, f"_{task}")(model)
        way = "text-encoder" if model.network.joint else "superclass-head"
        way = "likelihood" if model.scores_by_likelihood else way
        way = {"fewshot": "ridge", "knn": "weighted"}.get(task, way)
        protocol = f"{task}/{way}"
        return {"task": task, "protocol": protocol, **result, "image_size": model.view.size}

    def _retrieval(self, model: Model) -> dict[str, Any]:
        every = [caption for entry in self.test.entries for caption in entry.captions]
        how = model.likelihoods(every) if model.scores_by_likelihood else None
        test = encode(model, self.test, "captions", how=how)
        captions = [caption for entry in test.entries for caption in entry.captions]
        owners = torch.repeat_interleave(torch.tensor([len(e.captions) for e in test.entries]))
        if how:
            kept = set(map(id, test.entries))
            columns = [id(entry) in kept for entry in self.test.entries for _ in entry.captions]
            images, texts = test.features[:, torch.tensor(columns)], None
        else:
            images, texts = model.image_vectors(test.features), model.text_vectors(captions)
        metrics = retrieval.recall(images, texts, owners)
        return {"metrics": metrics, **test.counts(), "captions": len(captions)}

    def _zeroshot(self, model: Model) -> dict[str, Any]:
        templates = self.settings.templates or zeroshot.default_templates(model)
        if model.scores_by_likelihood:
            how = model.likelihoods(zeroshot.prompts(self.names, templates))
            test, classes = encode(model, self.test, "label", how=how), None
            images = test.features.unflatten(1, (len(self.names), -1)).mean(2)
        else:
            classes = zeroshot.class_vectors(model, self.names, templates)
            if unknown := [n for n, v in zip(self.names, classes, strict=True) if not v.any()]:
                console.warn(
                    f"The head met no token of these class names in training: {some(unknown)}."
                )
            test = encode(model, self.test, "label")
            images = model.image_vectors(test.features)
        return {
            "metrics": zeroshot.accuracy(images, self._labels(test), classes),
            **test.counts(),
            "classes": len(self.names),
            "templates": len(templates),
        }

    def _knn(self, model: Model) -> dict[str, Any]:
        train, test = (encode(model, examples, "label") for examples in (self.train, self.test))
        bank, queries = (
            model.image_vectors(each.features) if model.network.joint else each.features
            for each in (train, test)
        )
        k = min(self.settings.k or knn.NEIGHBOURS, len(bank))
        temperature = self.settings.temperature or knn.TEMPERATURE
        votes = knn.votes(bank, self._labels(train), len(self.classes), queries, k, temperature)
        return {
            "metrics": zeroshot.accuracy(votes, self._labels(test), None),
            **test.counts(),
            "classes": len(self.classes),
            "k": k,
            "temperature": temperature,
        }

    def _fewshot(self, model: Model) -> dict[str, Any]:
        shots, count = self.settings.shots or 10, len(self.classes)
        index = {name: number for number, name in enumerate(self.classes)}
        labels = np.array([index.get(entry.label or "", -1) for entry in self.train.entries])
        picks = [fewshot.pick_shots(labels, count, shots, seed) for seed in fewshot.SEEDS]
        needed = np.unique(np.concatenate(picks))
        train = encode(model, self.train, "label", [self.train.entries[i] for i in needed])
        if len(train.entries) < len(needed):
            broken = train.rejections[-1]
            raise InputError(
                f"The shot {broken.source} cannot be used: {broken.reason}. Remove it."
            )
        test, runs = encode(model, self.test, "label"), []
        for pick in picks:
            features, known = (
                train.features[np.searchsorted(needed, pick)],
                torch.from_numpy(labels[pick]),
            )
            images, weights = fewshot.fit(features, known, count, test.features)
            runs.append(zeroshot.accuracy(images, self._labels(test), weights))
        metrics = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
        metrics["top1_std"] = float(np.std([run["top1"] for run in runs]))
        return {"metrics": metrics, **test.counts(), "classes": count, "shots": shots}

    def _labels(self, encoded: Encoded) -> torch.Tensor:
        index = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([index[entry.label or ""] for entry in encoded.entries])

    def _class_names(self) -> list[str]:
        file = self.settings.classnames
        if file is None:
            if all(name.lstrip("n").isdecimal() for name in self.classes):
                raise InputError(
                    f"The classes of {self.test.source} are numbers ({some(self.classes)}), which "
                    "make no prompts. Give their names with --classnames FILE."
                )
            return [plain_class_name(name).replace("_", " ") for name in self.classes]
        if not Path(file).is_file():
            raise InputError(f"--classnames {file} does not exist. Check the path.")
        names = [line.strip() for line in read_lines(Path(file)) if line.strip()]
        if len(names) != len(self.classes):
            raise InputError(
                f"{file} has {len(names):,} names, and {self.test.source} has "
                f"{len(self.classes):,} classes. Give one for each: {some(self.classes)}."
            )
        return names

    def _training_classes(self) -> list[str]:
        """Test labels are matched to these by name."""
        sizes, shots = (
            Counter(entry.label for entry in self.train.entries),
            self.settings.shots or (10 if self.settings.task == "fewshot" else 1),
        )
        classes = [name for name in _classes(self.train) if sizes[name]]
        if absent := sorted({e.label for e in self.test.entries if e.label} - set(classes)):
            raise InputError(f"{self.train.source} has no images of the classes {some(absent)}.")
        if short := [f"{name} ({sizes[name]})" for name in classes if sizes[name] < shots]:
            raise InputError(
                f"{self.train.source} has fewer than {shots} of {some(short)}. Lower --shots."
            )
        return classes


def _classes(examples: Examples) -> list[str]:
    if len(examples.classes) < 2:
        raise InputError(
            f"{examples.source} has no classes to tell apart. Give class folders, labelled shards "
            "or a table with --label-column."
        )
    return examples.classes
