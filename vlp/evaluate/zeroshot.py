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
        return ["{}"]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [each("{}") if callable(each) else each for each in OPENAI_IMAGENET_TEMPLATES]


def class_vectors(model: Model, names: Sequence[str], templates: Sequence[str]) -> Tensor:
    prompts = [name.join(_SLOT.split(template)) for name in names for template in templates]
    means = model.text_vectors(prompts).view(len(names), len(templates), -1).mean(1)
    return means if model.network.joint is None else F.normalize(means, dim=1)


def accuracy(images: Tensor, labels: Tensor, classes: Tensor) -> dict[str, float]:
    ranks = ranks_of_truth(images, labels, classes, torch.arange(len(classes)), first_wins=True)
    recalls = [share_within(ranks[labels == label], 1) for label in labels.unique()]
    return {
        "top1": share_within(ranks, 1),
        "top5": share_within(ranks, 5),
        "mean_per_class_recall": sum(recalls) / len(recalls),
    }
