"""Prompt ensembles, which turn class names into one text vector for each class."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.labels.class_names import read_text_list
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.settings import EvalSettings
from vlp.inference import Model
from vlp.utils import console

_SLOT = re.compile(r"\{(?:c|0|label|name)?\}")
_SHOWN_PROMPTS = 3


def given_templates(settings: EvalSettings, examples: EvalDataset) -> list[str] | None:
    """Return the templates of the settings, or those that CLIP_benchmark keeps with its shards."""
    templates = settings.templates
    if not templates and settings.template_file:
        flag = option("template_file")
        templates = read_text_list(settings.template_file, flag, settings.encoding)
    templates = templates or examples.templates()
    for template in templates or []:
        if not _SLOT.search(template):
            raise InputError(
                f"The template '{template[:80]}' has no {{}} for the class name. Add one."
            )
    return templates


def default_templates(model: Model) -> list[str]:
    """Return CLIP's 80 templates for a text encoder, and a single one for any other model.

    A SuperClass head reads a bag of tokens, so it gets the bare class name.
    """
    if model.network.joint is None:
        return ["a photo of a {}." if model.scores_by_likelihood else "{}"]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [each("{}") if callable(each) else each for each in OPENAI_IMAGENET_TEMPLATES]


def prompts(names: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Fill every template with every name, class by class."""
    return [name.join(_SLOT.split(template)) for name in names for template in templates]


def show_first(names: Sequence[str], templates: Sequence[str]) -> None:
    """Print a prompt for each of the first classes, so that a misread name is seen at once."""
    first = prompts(names[:_SHOWN_PROMPTS], templates[:1])
    shown = ", ".join(f'"{prompt[:80]}"' for prompt in first)
    console.note(f"The first of {len(names) * len(templates):,} prompts: {shown}")


def class_vectors(model: Model, names: Sequence[str], templates: Sequence[str]) -> Tensor:
    """Return the mean of each class's prompt vectors, normalised if they come from an encoder."""
    vectors = model.vectors_of(model.matcher, prompts(names, templates))
    means = vectors.view(len(names), len(templates), -1).mean(1)
    if (weight := model.head_weight) is not None and model.network.head:
        # The head reads the bare name, since a template's words are the same for every class.
        by_head = weight * model.vectors_of(model.network.head, names)
        return torch.cat([F.normalize(means, dim=1), by_head], 1)
    if model.network.joint:
        return F.normalize(means, dim=1)
    if unknown := [names[index] for index in torch.where(~means.any(1))[0]]:
        console.warn(
            f"The head met no token of these class names in training: {abbreviated(unknown)}."
        )
    return means
