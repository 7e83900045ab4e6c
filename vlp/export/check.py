"""Load an export by its card's own code, and hold it to the model that it came from."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from vlp.errors import VlpError, first_line
from vlp.export.base import Export
from vlp.inference import Model

LEAST_COSINE = 0.999
_TEXTS = ["a photo of a dog", "Two people, 3 bicycles and a café!", "a red ring on grass " * 200]


def _pictures(size: int) -> list[Image.Image]:
    """Smooth noise. The libraries round an odd margin differently, so these leave none."""
    generator, side = np.random.default_rng(0), 4 * size
    shapes = [(side, side), (2 * side, side), (side, 2 * side)]
    grids = (generator.integers(256, size=(6, 6, 3), dtype=np.uint8) for _ in shapes)
    return [Image.fromarray(g).resize(s) for g, s in zip(grids, shapes, strict=True)]


def compare(plan: Export, folder: Path, model: Model) -> dict[str, float]:
    """The least cosine of the images' features, and of any texts'."""
    images = _pictures(model.view.size)
    found: dict[str, Any] = {"folder": str(folder), "images": images, "texts": _TEXTS}
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            exec(plan.usage, found)  # a constant of this package
    except Exception as error:  # each library raises its own kinds
        raise VlpError(f"The export does not load, and is not kept: {first_line(error)}.") from None
    expected = {"image": model.encode_images(images)}
    if plan.has_text:
        form = model.matcher.spec.text_form()  # directly, as one text is too long on purpose
        expected["text"] = model.matcher.text_vectors(form(_TEXTS).to(model.device)).cpu()
    cosines = {}
    for kind, ours in expected.items():
        theirs = found[f"{kind}_features"].float()
        cosines[kind] = (
            F.cosine_similarity(ours, theirs).min().item() if ours.shape == theirs.shape else 0.0
        )
        if not cosines[kind] > LEAST_COSINE:
            raise VlpError(
                f"The export's {kind} features are not the model's (cosine "
                f"{cosines[kind]:.4f}), so it is not kept. Try another --format."
            )
    return cosines
