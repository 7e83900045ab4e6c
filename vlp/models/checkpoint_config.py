"""What a bare weight file does not say: its architecture, activation, pooling and preprocessing."""

import ast
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import open_clip

from vlp import console
from vlp.errors import InputError, first_line, nearest, some

_SUPERCLASS_PREFIX = "CLS-"
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
_TRAINER_LOG = "params.txt"


class Described(NamedTuple):
    name: str
    config: dict[str, Any]  # open_clip's
    preprocess: dict[str, Any]
    batch_size: int | None = None  # of the run, where its log gives that


def describe(path: Path, arch: str | None) -> Described:
    if arch:
        named = Path(arch).expanduser()
        return _from_json(named) if arch.endswith(".json") or named.is_file() else _from_name(arch)
    for beside in (path.with_suffix(".json"), path.with_name("open_clip_config.json")):
        if beside.is_file() and b"vision_cfg" in beside.read_bytes():
            return _from_json(beside)
    for log in (path.with_name(_TRAINER_LOG), path.absolute().parent.with_name(_TRAINER_LOG)):
        if log.is_file():
            return _from_trainer_log(log)
    raise InputError(
        f"{path} does not say its activation, pooling or preprocessing, and a wrong guess would "
        "lower every score. Add --arch (in a recipe, model.image.arch) with open_clip's name, such "
        "as ViT-B-16, ViT-B-32-quickgelu or CLS-ViT-B-16 for SuperClass's, or with a config file."
    )


def _from_name(name: str, says_preprocessing: bool = False) -> Described:
    """`NAME/TAG` takes that release's activation and preprocessing."""
    architecture, _, tag = name.removeprefix("open_clip:").partition("/")
    base = architecture.removeprefix(_SUPERCLASS_PREFIX)
    if base not in open_clip.list_models():
        raise InputError(
            f"open_clip has no model '{base}'. {nearest(base, open_clip.list_models())}"
        )
    config, tags = open_clip.get_model_config(base), open_clip.list_pretrained_tags_by_model(base)
    if base != architecture:
        config["vision_cfg"]["pool_type"] = "avg"
    if tag and tag not in tags:
        raise InputError(f"{base} has no release '{tag}'. {nearest(tag, tags)}")
    if tag:
        release = open_clip.get_pretrained_cfg(base, tag)
        config["quick_gelu"] = bool(config.get("quick_gelu") or release.get("quick_gelu"))
        return Described(
            name, config, {key: release[key] for key in _PREPROCESSING if key in release}
        )
    unusual = [tag for tag in tags if _departs(open_clip.get_pretrained_cfg(base, tag), config)]
    if unusual and base == architecture and not says_preprocessing:
        console.warn(
            f"--arch {base} takes the defaults of open_clip's trainer. Weights from the releases "
            f"{some(unusual)} need their own: write {base}/{unusual[0]}."
        )
    return Described(name, config, {})


def _departs(release: dict[str, Any], config: dict[str, Any]) -> bool:
    usual = (
        release["mean"] == open_clip.OPENAI_DATASET_MEAN and release["resize_mode"] == "shortest"
    )
    return not usual or bool(release.get("quick_gelu") and not config.get("quick_gelu"))


def _from_json(path: Path) -> Described:
    """open_clip's `open_clip_config.json`, or a bare model config."""
    try:
        document = json.loads(path.read_bytes())
        config = document.get("model_cfg", document)
        config = config | {
            "vision_cfg": {**config["vision_cfg"]},
            "embed_dim": config["embed_dim"] or 0,
        }
        return Described(
            path.name, config, {**document.get("preprocess_cfg", {})}, document.get("batch_size")
        )
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the config {path}: {first_line(error)}.") from None
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{path} is no open_clip config: it needs embed_dim and vision_cfg."
        ) from None


def _from_trainer_log(path: Path) -> Described:
    """open_clip's trainer writes each flag as `name: value`, a folder above its checkpoints."""
    flags: dict[str, Any] = {}
    for line in path.read_text("utf-8-sig", "replace").splitlines():
        key, _, text = (part.strip() for part in line.partition(":"))
        flags[key] = text
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            flags[key] = ast.literal_eval(text)
    if not isinstance(flags.get("model"), str):
        raise InputError(f"{path} names no model. Add --arch NAME.")
    name, start = flags["model"].replace("/", "-"), flags.get("pretrained")
    if start in open_clip.list_pretrained_tags_by_model(name):
        name = f"{name}/{start}"
    described = _from_name(name, says_preprocessing=True)
    if flags.get("force_quick_gelu"):
        described.config["quick_gelu"] = True
    if size := flags.get("force_image_size"):
        described.config["vision_cfg"]["image_size"] = size
    own = {key: flags[f"image_{key}"] for key in _PREPROCESSING if flags.get(f"image_{key}")}
    batch = [flags.get(key, 1) for key in ("world_size", "accum_freq")] + [flags.get("batch_size")]
    known = all(isinstance(each, int) for each in batch)
    console.note(f"{path} describes the checkpoint: {name}.")
    return Described(
        name, described.config, described.preprocess | own, math.prod(batch) if known else None
    )
