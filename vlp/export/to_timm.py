"""Export a folder of timm. A projection into the shared space takes the classifier's place."""

import json
from pathlib import Path

import timm

from vlp.export.as_timm import preprocessing, timm_form
from vlp.export.base import Export, Inexpressible, prefixed, save
from vlp.models.network import Network

_USAGE = """\
import timm
import torch

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image_features = model(torch.stack([transform(image) for image in images]))
"""


def plan(network: Network) -> Export:
    """Plan the export of a network's image side as a timm model."""
    form = timm_form(network)
    defaults = preprocessing(network)
    weights = prefixed("", form.weights)
    classes = 0
    classifier = timm.get_pretrained_cfg(form.architecture).classifier
    if form.projection:
        if not isinstance(classifier, str):
            raise Inexpressible(
                f"timm's {form.architecture} has no single classifier for a projection"
            )
        classes = len(form.projection[0])
        weights |= prefixed(
            f"{classifier}.", dict(zip(("weight", "bias"), form.projection, strict=True))
        )
    config = {
        "architecture": form.architecture,
        "num_classes": classes,
        "model_args": form.args,
        "pretrained_cfg": defaults | {"num_classes": classes, "classifier": classifier},
    }

    def write(folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
        save(weights, folder / "model.safetensors")

    return Export(form.architecture, write, _USAGE)
