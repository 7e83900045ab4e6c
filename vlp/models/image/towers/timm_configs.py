"""Describe a timm model from timm's registry, from the hub or from a folder."""

from pathlib import Path
from typing import Any

import timm
import timm.data

from vlp.errors import InputError, did_you_mean
from vlp.models.image.towers.base import EXPORT_RECORD, ImageSpec, Published
from vlp.utils import console

PROJECTION = "projection_dim"
"""The key of `args` that keeps the classifier, where an export has put a projection there."""

# These arguments say where weights come from and go to, or describe the classifier.
_NO_ARCHITECTURE = ("pretrained", "checkpoint_path", "cache_dir", "device", "dtype", "num_classes")


def has_fixed_size(name: str) -> bool:
    """Whether an architecture must be told the size of its images when it is built."""
    config = timm.get_pretrained_cfg(name)
    return bool(config and config.fixed_input_size)


def load_published(name: str, pretrained: bool) -> Published:
    """Look up a model's settings, and with `pretrained` load its weights."""
    if ":" in name:
        return _from_folder(name, pretrained)
    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        is_folder = Path(name).expanduser().is_dir()
        hint = did_you_mean(name, timm.list_models())
        if is_folder or "/" in name:
            hint = f"Write timm:{'local-dir' if is_folder else 'hf-hub'}:{name}."
        raise InputError(f"timm has no model '{name}'. {hint}")
    config = timm.get_pretrained_cfg(name)
    weights = None
    if pretrained:
        weights = timm.create_model(name, pretrained=True, num_classes=0).state_dict(prefix="net.")
    prepared = preprocessing(f"timm:{name}", config.to_dict(), pretrained)
    # The tag is kept, so that a later default in timm cannot change the architecture.
    tagged = name if "." in name or not config.tag else f"{name}.{config.tag}"
    spec = ImageSpec(library="timm", name=tagged, args={}, **prepared)
    if pretrained:
        warn_of_naflex(spec.label, name, spec.size)
    return Published(spec, weights)


def _from_folder(name: str, pretrained: bool) -> Published:
    """Describe a model by its architecture, so that what vlp saves needs the folder no more."""
    source, place = timm.models.parse_model_name(name)
    if source == "local-dir":
        place = str(Path(place).expanduser())
    name = f"{source}:{place}"
    described = timm.models.resolve_model_input_args(name)
    architecture = described.pop("model_name")
    config = described.pop("pretrained_cfg")
    args = architecture_args(described)
    classes = config["num_classes"]
    if keeps_head := classes and _is_export(source, place):
        args[PROJECTION] = classes
    weights = None
    if pretrained:
        # Given another number of classes, timm would leave any missing tensor random.
        net = timm.create_model(name, pretrained=True)
        if not keeps_head:
            net.reset_classifier(0)
        weights = net.state_dict(prefix="net.")
    prepared = preprocessing(f"timm:{name}", config, pretrained)
    spec = ImageSpec(library="timm", name=architecture, args=args, **prepared)
    if pretrained:
        warn_of_naflex(f"timm:{name}", architecture, spec.size)
    return Published(spec, weights)


def _is_export(source: str, place: str) -> bool:
    if source == "local-dir":
        return Path(place, EXPORT_RECORD).is_file()
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = place.partition("@")
    try:
        return bool(hf_hub_download(repository, EXPORT_RECORD, revision=revision or None))
    except EntryNotFoundError:
        return False


def architecture_args(model_args: dict[str, Any]) -> dict[str, Any]:
    """Select from the `model_args` of a folder's config those that shape the tower."""
    return {k: v for k, v in model_args.items() if not k.startswith(_NO_ARCHITECTURE)}


def preprocessing(name: str, config: dict[str, Any], pretrained: bool = True) -> dict[str, Any]:
    """Convert timm's `pretrained_cfg` to keys of `ImageSpec`, and warn of what they cannot say."""
    data = timm.data.resolve_data_config(pretrained_cfg=config)
    channels, height, width = data["input_size"]
    if channels != 3:
        raise InputError(f"{name} takes images of {channels} channels, and vlp's have three.")
    departures = {
        f"a size of {width} x {height}": height != width,
        "padding": data["crop_mode"] == "border" or data["crop_pct"] > 1,
        f"{data['interpolation']} resizing": data["interpolation"] not in ("bilinear", "bicubic"),
    }
    if pretrained and (listed := [what for what, applies in departures.items() if applies]):
        console.warn(
            f"{name} prepares its images with {' and '.join(listed)}, which vlp does not support. "
            "Its features will differ from timm's."
        )
    return {
        "size": width,
        "mean": data["mean"],
        "std": data["std"],
        "crop_fraction": min(1.0, data["crop_pct"]) if pretrained else 1.0,
        "resize": "squash" if data["crop_mode"] == "squash" else "shortest",
        "interpolation": "bilinear" if data["interpolation"] == "bilinear" else "bicubic",
    }


def warn_of_naflex(name: str, architecture: str, size: int) -> None:
    """Say that a NaFlex tower gets square images, although it was trained on their own shapes."""
    if architecture.startswith("naflex"):
        console.warn(
            f"The tower of {name} is NaFlex. vlp does not support images of their own shapes, and "
            f"gives it squares of {size} px, so its scores may be below the published ones."
        )
