"""What the tasks that generate text share: batching, and the count of unfinished texts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture
from vlp.errors import option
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
    """The base class of the tasks in which a LLaVA model generates text."""

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that has no language model."""
        needed_part(network, name, "assistant", "llava")


def in_batches(
    work: Callable[[Model, Tensor, list[T]], list[Any]],
    model: Model,
    items: Sequence[tuple[FileSlice, T]],
) -> list[Any]:
    """Call `work` on batches of the readable images' patches and their items' other halves.

    `partial(in_batches, work)` is an `EncodeJob`.
    """
    results: list[Any] = []
    for start in range(0, len(items), _BATCH):
        images, inputs = zip(*items[start : start + _BATCH], strict=True)
        outcomes = each_or_problem(pixels_of, model, images)
        if usable := [index for index, each in enumerate(outcomes) if isinstance(each, Tensor)]:
            patches = patches_of(model, [outcomes[index] for index in usable])
            for index, each in zip(
                usable, work(model, patches, [inputs[i] for i in usable]), strict=True
            ):
                outcomes[index] = each
        results += outcomes
    return results


def pixels_of(model: Model, image: FileSlice) -> Tensor:
    """Decode an image as the language model's training did."""
    return model.conversations.view(Picture(image.read()))


def patches_of(model: Model, pixels: list[Tensor]) -> Tensor:
    """Encode images into the patch features that the language model reads."""
    with model.autocast():
        patches = patch_features(model.network.image, torch.stack(pixels).to(model.device)).float()
    check_finite(model, patches)
    return patches


def unfinished(ended: Sequence[bool], most: int) -> dict[str, int]:
    """Count the texts that reached the token limit, and warn about them."""
    if count := len(ended) - sum(ended):
        console.warn(
            f"{count:,} of {len(ended):,} texts were cut at {most} tokens ({option('max_tokens')})."
        )
    return {"max_tokens": most, "unfinished": count}
