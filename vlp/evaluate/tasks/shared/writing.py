"""What the tasks share in which a model writes: its batches, and the count of unfinished texts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture
from vlp.evaluate.features.extractor import check_finite, each_or_problem
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import Task
from vlp.inference import Model, needed_part
from vlp.models.heads.llava import patch_features
from vlp.models.network import Network
from vlp.utils import console

T = TypeVar("T")
SAMPLES_SHOWN = 8
_BATCH = 16


class WritingTask(Task):
    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        needed_part(network, name, "assistant", "llava")


def in_batches(
    work: Callable[[Model, Tensor, list[T]], list[Any]],
    model: Model,
    items: Sequence[tuple[FileSlice, T]],
) -> list[Any]:
    """With its first argument given, a job. `work` gets the patches of the images that open."""
    results: list[Any] = []
    for start in range(0, len(items), _BATCH):
        images, told = zip(*items[start : start + _BATCH], strict=True)
        found = each_or_problem(pixels_of, model, images)
        if usable := [index for index, each in enumerate(found) if isinstance(each, Tensor)]:
            patches = patches_of(model, [found[index] for index in usable])
            for index, each in zip(
                usable, work(model, patches, [told[i] for i in usable]), strict=True
            ):
                found[index] = each
        results += found
    return results


def pixels_of(model: Model, image: FileSlice) -> Tensor:
    return model.conversations.view(Picture(image.read()))


def patches_of(model: Model, pixels: list[Tensor]) -> Tensor:
    with model.autocast():
        patches = patch_features(model.network.image, torch.stack(pixels).to(model.device)).float()
    check_finite(model, patches)
    return patches


def unfinished(ended: Sequence[bool], most: int) -> dict[str, int]:
    if count := len(ended) - sum(ended):
        console.warn(f"{count:,} of {len(ended):,} texts were cut at {most} tokens (--max-tokens).")
    return {"max_tokens": most, "unfinished": count}
