"""Zero-shot classification with an ensemble of prompts."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.errors import InputError
from vlp.evaluate.ranking import ranks_of_truth, share_within
from vlp.inference import Model

_SLOT = re.compile(r"\{(?:c|0|label|name)?\}")


def check_templates(templates: Sequence[str]) -> None:
    for template in templates:
        if not _SLOT.search(template):
            raise InputError(f"The template '{template}' has no {{}} for the class name. Add one.")


def default_templates(model: Model) -> list[str]:
    """CLIP's 80 for a text encoder. A head sees a bag of tokens, so it gets the bare name."""
    if model.network.joint is None:
        return ["a photo of a {}." if model.scores_by_likelihood else "{}"]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [each("{}") if callable(each) else each for each in OPENAI_IMAGENET_TEMPLATES]


def prompts(names: Sequence[str], templates: Sequence[str]) -> list[str]:
    return [name.join(_SLOT.split(template)) for name in names for template in templates]


def class_vectors(model: Model, names: Sequence[str], templates: Sequence[str]) -> Tensor:
    means = (
        model.text_vectors(prompts(names, templates)).view(len(names), len(templates), -1).mean(1)
    )
    return means if model.network.joint is None else F.normalize(means, dim=1)


def accuracy(images: Tensor, labels: Tensor, classes: Tensor | None) -> dict[str, float]:
    """Without `classes`, `images` holds each image's score for each class."""
    keys = torch.arange(images.shape[1] if classes is None else len(classes))
    ranks = ranks_of_truth(images, labels, classes, keys, first_wins=True)
    recalls = [share_within(ranks[labels == label], 1) for label in labels.unique()]
    return {
        "top1": share_within(ranks, 1),
        "top5": share_within(ranks, 5),
        "mean_per_class_recall": sum(recalls) / len(recalls),
    }
