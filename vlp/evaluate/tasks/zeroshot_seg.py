"""Zero-shot segmentation by MaskCLIP, which matches each patch against the classes' prompts."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vlp.data.images.picture import Picture
from vlp.data.labels.class_names import spoken_names
from vlp.data.labels.legend import Legend
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.data.sources.entry_masks import read_mask
from vlp.errors import InputError, first_line, option
from vlp.evaluate.features.extractor import Extractor, check_finite
from vlp.evaluate.metrics.iou import overlaps
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared import masks, prompts
from vlp.evaluate.tasks.shared.base import Opener, Task, need_text, way_of_matching
from vlp.evaluate.tasks.shared.masks import Masked
from vlp.inference import Model
from vlp.models.image import readout
from vlp.models.network import Network
from vlp.prediction import upsampled_best

_SCENE_TEMPLATES = [
    f"{start} {{}} in the scene."
    for start in ("there is a", "there is the", "this is a", "this is the", "this is one")
]
_LEAST_CONFIDENCE = 0.5
_LONGEST_RATIO = 4


class WholeImage:
    """A view of a whole image, with the tower's size as its shorter side.

    The image keeps its aspect ratio as nearly as whole patches allow. For a tower that takes only
    squares, it is squashed.
    """

    def __init__(self, model: Model) -> None:
        encoder = model.network.image
        self.size = model.view.size
        if (grid := encoder.grid(self.size, self.size)) is None or grid[0] != grid[1]:
            raise InputError(f"{model.name} gives no map of patches at {self.size} px.")
        self.side = grid[0]
        self.cell = self.size // grid[0]
        wider = encoder.grid(self.side * self.cell, (self.side + 1) * self.cell)
        self.keeps_shape = wider == (self.side, self.side + 1)

    def __call__(self, picture: Picture) -> tuple[Tensor, tuple[int, int]]:
        """Return (1, height, width, 3) pixels, and the rows and columns of their patch grid."""
        image = picture.decode()
        grid = (self.side, self.side)
        size = (self.size, self.size)
        if self.keeps_shape:
            ratios = (min(_LONGEST_RATIO, length / min(image.size)) for length in image.size)
            columns, rows = (round(self.side * ratio) for ratio in ratios)
            grid = (rows, columns)
            size = (columns * self.cell, rows * self.cell)
        return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC)))[None], grid


def refined(logits: Tensor, keys: Tensor | None, denoising: bool) -> Tensor:
    """Apply MaskCLIP's prompt denoising and key smoothing to (cells, classes) logits."""
    if denoising:
        unsure = logits.softmax(1).amax(0) < _LEAST_CONFIDENCE
        # This is the reference's -100 on a cosine. It is finite, so it can be interpolated.
        logits = logits if unsure.all() else logits.masked_fill(unsure, -1e4)
    if keys is not None:
        keys = F.normalize(keys, dim=0)  # The published code normalises along the tokens.
        shares = logits.softmax(1)
        logits = torch.where(shares.amax(1, keepdim=True) < 1, keys @ (keys.T @ shares), shares)
    return logits


@dataclass
class _Segment:
    """The job that segments images and counts their `overlaps` with the true masks."""

    view: WholeImage
    classes: Tensor
    legend: Legend
    settings: EvalSettings

    def __call__(self, model: Model, entries: Sequence[Entry]) -> list[Any]:
        return [self._overlaps(model, entry) for entry in entries]

    def _overlaps(self, model: Model, entry: Entry) -> np.ndarray | BadSample:
        try:
            truth = self.legend.numbers(read_mask(entry))
            pixels, grid = self.view(Picture(entry.image.read()))
        except BadSample as problem:
            return problem
        encoder = model.network.image
        trunk = model.network.image.tower.trunk()
        with ExitStack() as stack, model.autocast():
            smooths = self.settings.key_smoothing
            recorded_keys = (
                stack.enter_context(readout.last_keys(trunk)) if smooths and trunk else []
            )
            features = readout.maskclip_features(encoder, pixels.to(model.device))[0].float()
        check_finite(model, features)
        logits = model.image_vectors(features).to(model.device) @ self.classes.to(model.device).T
        keys = recorded_keys[0].float().reshape(len(features), -1) if recorded_keys else None
        logits = refined(
            logits * (100 if model.network.joint else 1), keys, self.settings.prompt_denoising
        )
        predicted = upsampled_best(logits.T.unflatten(1, grid), truth.shape)
        return overlaps(predicted, truth, len(self.legend))


class ZeroShotSeg(Task):
    """The `zeroshot-seg` task, which segments images by the prompts of their class names."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        self.templates = prompts.given_templates(settings, self.test)
        self.test_samples = Masked(self.test, settings.masks, option("masks"))
        self.legend = masks.legend_of(settings, [self.test_samples])
        if self.legend.names is None:
            raise InputError(
                "Mask values make no prompts. Give their names with "
                f"{option('classnames', 'FILE')}."
            )
        self.names = self.legend.names

    def classes_as_read(self) -> object:
        """Return the legend of the masks."""
        return self.legend

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that cannot score a single patch against a text."""
        need_text(network, name)
        if not (network.joint or network.head):
            raise InputError(f"{name} scores whole images alone. Give it a text encoder with LiT.")
        if settings.key_smoothing and network.image.tower.trunk() is None:
            raise InputError(
                f"{name} is no plain transformer. Leave out {option('key_smoothing')}."
            )
        size = network.image.spec.size
        blank = torch.zeros(
            1, size, size, 3, dtype=torch.uint8, device=next(network.parameters()).device
        )
        try:
            with torch.no_grad():
                readout.maskclip_features(network.image, blank)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"The last block of {name} cannot take each patch alone, as MaskCLIP needs: "
                f"{first_line(error)}."
            ) from error

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Segment each image, and return the mIoU and the pixel accuracy."""
        model = extractor.model
        names = spoken_names(self.names)
        defaults = prompts.default_templates(model) + (
            _SCENE_TEMPLATES if model.network.joint else []
        )
        templates = self.templates_for(names, defaults)
        view = WholeImage(model)
        job = _Segment(
            view, prompts.class_vectors(model, names, templates), self.legend, self.settings
        )
        selection, by_image = extractor.measure(
            job, self.test_samples.selection, self.test_samples.of(self.test_samples.selection)
        )
        return {
            "protocol": f"maskclip-{way_of_matching(model)}",
            **masks.report(np.stack(by_image), self.legend),
            **selection.counts(),
            "templates": len(templates),
            "resize": "shortest" if view.keeps_shape else "squash",
        }
