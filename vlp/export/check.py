"""Load an export by its card's own code, and compare it with the model that it came from."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vlp.errors import InputError, VlpError, first_line
from vlp.export.base import Export
from vlp.inference import Model

LEAST_COSINE = 0.999
LEAST_LOSSY_COSINE = 0.95
_MOST_ERROR = 0.02  # This is a share of the mean distance between different inputs' features.
_ROUNDING = 1e-4
_TEXTS = ["a photo of a dog", "Two people, 3 bicycles and a café!", "a red ring on grass " * 200]


def _pictures(size: int) -> list[Image.Image]:
    """Draw three images of smooth noise: a square, a wide and a tall one."""
    generator = np.random.default_rng(0)
    side = 4 * size
    shapes = [(side, side), (2 * side, side), (side, 2 * side)]
    grids = (generator.integers(256, size=(6, 6, 3), dtype=np.uint8) for _ in shapes)
    return [Image.fromarray(g).resize(s) for g, s in zip(grids, shapes, strict=True)]


def compare(plan: Export, folder: Path, model: Model, is_lossy: bool = False) -> dict[str, float]:
    """Return the lowest cosine between the export's features and the model's, by kind of input.

    It raises an error if the export does not load or does not match. One that `is_lossy` was
    quantised from an export that matched, and need only be near.
    """
    images, texts = _pictures(model.view.size), [*_TEXTS, *plan.texts]
    # The export reports a crop that may shift, so the check crops as the library does.
    model.view = replace(model.view, rounds_down=plan.rounds_down)
    namespace: dict[str, Any] = {"folder": str(folder), "images": images, "texts": texts}
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            exec(plan.usage, namespace)  # The code is a constant of this package.
    except Exception as error:  # Each library raises its own kinds of error.
        raise VlpError(
            f"The export does not load, and is not kept: {first_line(error)}."
        ) from error
    cosines = {}
    for kind, ours in _expected(plan, model, images, texts).items():
        if not ours.isfinite().all():
            raise InputError(f"{model.name} gives features that are not finite. It has diverged.")
        theirs = torch.as_tensor(namespace.get(kind, namespace.get(f"{kind}_features"))).float()
        if "assistant" in plan.holds:  # Its vocabulary may have one more token, for the image.
            theirs = theirs[:, : ours.shape[1]]
        cosine = _least_cosine(ours, theirs)
        is_near = cosine > LEAST_LOSSY_COSINE
        if not (
            is_near if is_lossy else cosine > LEAST_COSINE and _tells_apart_alike(ours, theirs)
        ):
            raise VlpError(
                f"The export's {kind} features are not the model's (cosine {cosine:.5f}), so it "
                f"is not kept. {'Export it without int8' if is_lossy else 'Try another format'}."
            )
        cosines[kind] = cosine
    return cosines


def _expected(
    plan: Export, model: Model, images: list[Image.Image], texts: list[str]
) -> dict[str, Tensor]:
    expected = (
        plan.expected(model, images) if plan.expected else {"image": model.encode_images(images)}
    )

    def of_texts(matcher: Any) -> Tensor:
        # One text is too long on purpose, and the model's own methods would warn of it.
        return matcher.text_vectors(matcher.spec.text_form()(texts).to(model.device)).cpu()

    if plan.has_text:
        expected["text"] = of_texts(model.matcher)
    if "image_vectors" in expected:
        weight = 1.0 if model.head_weight is None else model.head_weight
        parts = [expected["text"]] if plan.has_text else []
        expected["text_vectors"] = torch.cat([*parts, weight * of_texts(model.network.head)], 1)
    return expected


def _least_cosine(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    # A head gives 0 to a text in which it knows no word.
    are_zero = ~(ours.any(1) | theirs.any(1))
    return F.cosine_similarity(ours, theirs).masked_fill(are_zero, 1).min().item()


def _tells_apart_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the error is small beside the distance between different inputs.

    Many models give all inputs nearly one direction, where even a wrong export's cosine is 1.
    """
    ours, theirs = F.normalize(ours), F.normalize(theirs)
    error = (ours - theirs).norm(dim=1).max()
    return bool(error <= _MOST_ERROR * torch.pdist(ours).mean() + _ROUNDING)
