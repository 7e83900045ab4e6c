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


def compare(plan: Export, folder: Path, model: Model) -> dict[str, float]:
    """Return the lowest cosine between the export's features and the model's, by kind of input.

    It raises an error if the export does not load or does not match.
    """
    images = _pictures(model.view.size)
    # The export reports a crop that may shift, so the check crops as the library does.
    model.view = replace(model.view, rounds_down=plan.rounds_down)
    namespace: dict[str, Any] = {"folder": str(folder), "images": images, "texts": _TEXTS}
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            exec(plan.usage, namespace)  # The code is a constant of this package.
    except Exception as error:  # Each library raises its own kinds of error.
        raise VlpError(
            f"The export does not load, and is not kept: {first_line(error)}."
        ) from error
    expected = (
        plan.expected(model, images) if plan.expected else {"image": model.encode_images(images)}
    )
    if plan.has_text:
        # One text is too long on purpose, and `encode_texts` would warn of it.
        form = model.matcher.spec.text_form()
        expected["text"] = model.matcher.text_vectors(form(_TEXTS).to(model.device)).cpu()
    cosines = {}
    for kind, ours in expected.items():
        if not ours.isfinite().all():
            raise InputError(f"{model.name} gives features that are not finite. It has diverged.")
        theirs = namespace[f"{kind}_features"].float()
        if plan.expected:  # The export's vocabulary may have one more token, for the image.
            theirs = theirs[:, : ours.shape[1]]
        cosine = F.cosine_similarity(ours, theirs).min().item() if ours.shape == theirs.shape else 0
        if not (cosine > LEAST_COSINE and _tells_apart_alike(ours, theirs)):
            raise VlpError(
                f"The export's {kind} features are not the model's (cosine {cosine:.5f}), so it "
                "is not kept. Try another format."
            )
        cosines[kind] = cosine
    return cosines


def _tells_apart_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the error is small beside the distance between different inputs.

    Many models give all inputs nearly one direction, where even a wrong export's cosine is 1.
    """
    ours, theirs = F.normalize(ours), F.normalize(theirs)
    error = (ours - theirs).norm(dim=1).max()
    return bool(error <= _MOST_ERROR * torch.pdist(ours).mean() + _ROUNDING)
