"""What the tasks share: opening their data, choosing features, and matching texts to images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vlp.data.sources import SourceOptions
from vlp.data.sources.eval_dataset import EvalDataset, benchmark_split, is_table, with_split
from vlp.data.views import CentreView
from vlp.errors import InputError, option, options_renamed
from vlp.evaluate.features.extractor import EncodedImages, Extractor, Selection
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings, Features
from vlp.evaluate.tasks.shared import prompts
from vlp.inference import Model, no_text_error
from vlp.models.image.readout import POOLED, Readout
from vlp.models.network import TEXT_PARTS, Network
from vlp.utils import console

Opener = Callable[[str, SourceOptions, int | None], EvalDataset]

_VALIDATION_SHARE = 0.1
_PATCH_PROBE_SIZE = 224
_ROWS = 64


class Task:
    """The base class of the protocols. A task opens its data once, and then scores any model."""

    features: ClassVar[Features] = "embedding"
    """What the task's probe reads by default."""
    templates: Sequence[str] | None = None
    """The prompt templates that the user or the data gave."""
    _has_shown_prompts = False

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        self.settings = settings
        self._open = opener
        source, reading = with_split(settings.data, settings.reading(), "test", "val")
        self.test = opener(source, _for_source(reading, source, settings.train), settings.limit)
        self.train: EvalDataset | None = None

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that lacks what the task needs, before any data is read."""
        cls.readout(settings).check(network.image, name)
        if settings.features == "projector" and not (network.joint or network.projector):
            raise InputError(f"{name} has no projector. Use {option('features', 'pooled')}.")

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Score the extractor's model, and return `protocol`, `metrics`, `intervals` and counts."""
        raise NotImplementedError

    def classes_as_read(self) -> object:
        """Return the class names as they were read, so that a suite notices when they change."""
        return None

    def templates_for(self, names: Sequence[str], defaults: Sequence[str]) -> Sequence[str]:
        """Return the templates to use, and print the first prompts if no earlier run has."""
        templates = self.templates or defaults
        if not self._has_shown_prompts:
            prompts.show_first(names, templates)
            self._has_shown_prompts = True
        return templates

    def open_train(self) -> EvalDataset:
        """Open the training images, and warn if any of them are test images too."""
        settings = self.settings
        split = settings.train_split
        folder = benchmark_split(settings.train or settings.data, split or "train")
        source = folder or settings.train
        if source is None:
            hint = f"Add {option('train', 'DATA')}"
            raise InputError(f"{settings.task} learns from labelled images. {hint}.")
        reading = _for_source(settings.reading(), source, settings.data)
        reading = replace(reading, split=None if folder else split)
        images = settings.train_images or reading.images
        limit = settings.train_limit
        with options_renamed(split="train_split", images="train_images"):
            try:
                self.train = self._open(source, replace(reading, images=images), limit)
            except InputError:
                if settings.train_images or not reading.images:
                    raise
                self.train = self._open(source, replace(reading, images=None), limit)
        if shared := int(np.isin(self.test.keys, self.train.keys).sum()):
            console.warn(
                f"{shared:,} of the {len(self.test.keys):,} test images are training images too, "
                f"which raises the score. Check {option('train')}, {option('train_split')} and "
                f"{option('train_images')}."
            )
        return self.train

    @classmethod
    def readout(cls, settings: EvalSettings) -> Readout:
        """Return what the task reads from the image encoder under these settings."""
        kind = settings.features or cls.features
        if kind in ("class", "mean", "class+mean"):
            return Readout(kind, settings.last_blocks or 1)
        return POOLED

    def vectors(self, extractor: Extractor, selection: Selection) -> tuple[EncodedImages, Tensor]:
        """Encode a selection, and return it with one row of the chosen features for each image."""
        encoded = extractor.encode(selection, self.readout(self.settings))
        model = extractor.model
        features = encoded.rows[:]
        kind = self.settings.features
        if (kind or self.features) in ("embedding", "projector") and model.network.joint:
            return encoded, model.embeddings(features)
        if kind == "projector" and (projector := model.network.projector):
            parts = [projector(part.to(model.device)).cpu() for part in features.split(1024)]
            return encoded, torch.cat(parts)
        return encoded, features

    def described_features(self, model: Model) -> dict[str, str]:
        """Name the features that the task used, for its result."""
        kind = self.settings.features or self.features
        readout = self.readout(self.settings)
        is_projected = kind == "projector" or (kind == "embedding" and model.network.joint)
        return {"features": kind if is_projected else str(readout)}


def _for_source(reading: SourceOptions, source: str, other: str | None) -> SourceOptions:
    """Return how to read a source. If only one of two is a table, the options are its alone."""
    if other and is_table(other) and not is_table(source):
        return SourceOptions(encoding=reading.encoding)
    return reading


class PatchTask(Task):
    """The base class of the tasks that read patch features."""

    @classmethod
    def readout(cls, settings: EvalSettings) -> Readout:
        """Return the readout of the last blocks' patches."""
        return Readout("patches", settings.last_blocks or 1)

    def square_view(self, model: Model) -> tuple[CentreView, int]:
        """Return a view of the whole image as a square, and the side of its grid of patches.

        The size is the protocols' 224 px if the tower takes that and no other size was given.
        """
        model_size = model.view.size
        for size in (model_size,) if self.settings.image_size else (_PATCH_PROBE_SIZE, model_size):
            if (grid := model.network.image.grid(size, size)) and grid[0] == grid[1] > 1:
                return CentreView(size, resize="squash"), grid[0]
        raise InputError(
            f"{model.name} gives no map of patches at {model_size} px. Try {option('image_size')}."
        )


def need_text(network: Network, name: str) -> None:
    """Refuse a network that cannot score texts."""
    if not any(getattr(network, part) for part in TEXT_PARTS):
        raise no_text_error(name)


def way_of_matching(model: Model) -> str:
    """Name the way in which a model scores texts, for a result's `protocol`."""
    if model.scores_by_likelihood:
        return "likelihood"
    if model.head_weight is not None:
        return "text-encoder-and-head"
    return "text-encoder" if model.network.joint else "superclass-head"


def encode_for_texts(extractor: Extractor, selection: Selection) -> EncodedImages:
    """Encode the features that texts are scored against, which are patches for a captioner."""
    reads_patches = extractor.model.scores_by_likelihood
    return extractor.encode(selection, Readout("patches") if reads_patches else POOLED)


def text_scores(model: Model, images: EncodedImages, texts: Sequence[str]) -> Scores:
    """Return each image's score for each text."""
    if not model.scores_by_likelihood:
        return Scores(model.image_vectors(images.rows[:]), model.text_vectors(texts))
    rows = images.rows
    score = model.likelihoods(texts)
    return Scores(torch.cat([score(rows[i : i + _ROWS]) for i in range(0, len(rows), _ROWS)]))


def class_scores(
    model: Model, images: EncodedImages, names: Sequence[str], templates: Sequence[str]
) -> Scores:
    """Return each image's score for each class, by the class's ensemble of prompts."""
    if model.scores_by_likelihood:
        scores = text_scores(model, images, prompts.prompts(names, templates)).queries
        return Scores(scores.unflatten(1, (len(names), -1)).mean(2))
    classes = prompts.class_vectors(model, names, templates)
    return Scores(model.image_vectors(images.rows[:]), classes)


def validation_split(count: int, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Split the training images into those to fit on, and a seeded tenth for validation."""
    if count < 2:
        raise InputError(f"{source} has one image, too few to choose a probe's settings by.")
    order = np.random.default_rng(0).permutation(count)
    held = max(1, round(count * _VALIDATION_SHARE))
    return np.sort(order[held:]), np.sort(order[:held])


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the device if it fits. If not, the caller moves one piece at a time."""
    fits = device.type != "cuda" or tensor.nbytes < 0.6 * torch.cuda.mem_get_info(device)[0]
    return tensor.to(device) if fits else tensor
