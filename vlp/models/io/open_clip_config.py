"""Find the architecture, activation, pooling and preprocessing that a bare weight file lacks."""

import ast
import difflib
import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

import open_clip
from open_clip.model import CLIPTextCfg, CLIPVisionCfg
from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt, TypeAdapter, ValidationError

from vlp.errors import InputError, abbreviated, did_you_mean, first_line, option
from vlp.models.image.towers.from_open_clip import built_in_name, model_config
from vlp.utils import console

_TRAINER_LOG = "params.txt"


def _for_each_channel(value: Any) -> Any:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * 3 if len(values) == 1 else values


_Deviation = Annotated[FiniteFloat, Field(gt=0)]
_PREPROCESSING: dict[str, Any] = {
    "mean": Annotated[
        tuple[FiniteFloat, FiniteFloat, FiniteFloat], BeforeValidator(_for_each_channel)
    ],
    "std": Annotated[tuple[_Deviation, _Deviation, _Deviation], BeforeValidator(_for_each_channel)],
    "interpolation": Literal["bicubic", "bilinear", "random"],  # Evaluation's random is bicubic.
    "resize_mode": Literal["shortest", "squash", "longest"],
}
_SIZE = PositiveInt | list[PositiveInt]
_CONTEXT = Annotated[int, Field(ge=3)]
_MODEL = {"embed_dim": int, "quick_gelu": bool, "vision_cfg": dict, "text_cfg": dict}
_VISION = get_type_hints(CLIPVisionCfg) | {"image_size": _SIZE, "patch_size": PositiveInt}
_VISION |= {"pool_type": Literal["tok", "avg", "avg_all", "none"]}
_VISION |= {"attentional_pool": bool | Literal["parallel", "cascade"]}
_TEXT = get_type_hints(CLIPTextCfg) | {"context_length": _CONTEXT}
_FLAGS = {f"image_{key}": kind for key, kind in _PREPROCESSING.items()}
_FLAGS |= {"force_quick_gelu": bool, "force_image_size": _SIZE, "force_context_length": _CONTEXT}
_FLAGS |= dict.fromkeys(("batch_size", "world_size", "accum_freq"), PositiveInt)


class Described(NamedTuple):
    """An open_clip model config with its preprocessing."""

    name: str
    config: dict[str, Any]
    preprocess: dict[str, Any]
    batch_size: int | None = None  # This is the training run's, where its log gives it.


def describe(path: Path, arch: str | None) -> Described:
    """Describe a weight file by `arch`, by a config beside it, or by its trainer's log."""
    if arch:
        named = Path(arch).expanduser()
        is_file = named.suffix.lower() == ".json" or named.is_file()
        return _from_json(named) if is_file else _from_name(arch)
    if (beside := path.with_suffix(".json")).is_file() and "vision_cfg" in _text_of(beside):
        return _from_json(beside)
    if (shared := path.with_name("open_clip_config.json")).is_file():
        return _from_json(shared)
    for log in (path.with_name(_TRAINER_LOG), path.absolute().parent.with_name(_TRAINER_LOG)):
        if log.is_file():
            return _from_trainer_log(log)
    raise InputError(
        f"{path} does not say its activation, pooling or preprocessing, and a wrong guess would "
        f"lower every score. Add {option('arch')} with open_clip's name, such as "
        "ViT-B-16 or ViT-B-32-quickgelu, with the SuperClass authors' CLS-ViT-B-16 or "
        "ViT-B-16-avg, or with a config file."
    )


def _from_name(name: str, says_preprocessing: bool = False) -> Described:
    """Describe a built-in model. `NAME/TAG` takes that release's activation and preprocessing."""
    architecture, _, tag = name.removeprefix("open_clip:").partition("/")
    base = built_in_name(architecture)
    if base not in open_clip.list_models():
        raise InputError(
            f"open_clip has no model '{base}'. {did_you_mean(base, open_clip.list_models())}"
        )
    config = model_config(architecture)
    tags = open_clip.list_pretrained_tags_by_model(base)
    if tag and tag not in tags:
        raise InputError(f"{base} has no release '{tag}'. {did_you_mean(tag, tags)}")
    if tag:
        release = open_clip.get_pretrained_cfg(base, tag)
        config["quick_gelu"] = bool(config.get("quick_gelu") or release.get("quick_gelu"))
        return Described(
            name, config, {key: release[key] for key in _PREPROCESSING if key in release}
        )
    unusual = [tag for tag in tags if _departs(open_clip.get_pretrained_cfg(base, tag), config)]
    if unusual and base == architecture and not says_preprocessing:
        console.warn(
            f"{option('arch', base)} takes the defaults of open_clip's trainer. Weights from the "
            f"releases {abbreviated(unusual)} need their own: write {base}/{unusual[0]}."
        )
    return Described(name, config, {})


def _departs(release: dict[str, Any], config: dict[str, Any]) -> bool:
    usual = (
        release["mean"] == open_clip.OPENAI_DATASET_MEAN and release["resize_mode"] == "shortest"
    )
    return not usual or bool(release.get("quick_gelu") and not config.get("quick_gelu"))


def _text_of(path: Path) -> str:
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content), "replace")


def _typed(values: dict[str, Any], kinds: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert each value to its type or refuse it, since the text "false" is true in Python."""
    converted = dict(values)
    for key, value in values.items():
        try:
            if key in kinds and value is not None:
                converted[key] = TypeAdapter(kinds[key]).validate_python(value)
        except ValidationError as invalid:
            cause = invalid.errors()[0]["msg"].replace("Input should", "it should")
            raise InputError(f"{path} has a bad {key}, {value!r:.80}: {cause}.") from invalid
    return converted


def _refuse_misspelt(values: dict[str, Any], kinds: dict[str, Any], path: Path) -> None:
    """Refuse a key that is close to a known one. Other unknown keys may belong to a fork."""
    for key in values.keys() - kinds.keys():
        if close := difflib.get_close_matches(key.lower(), kinds.keys() - values.keys(), 1, 0.85):
            raise InputError(f"{path} has the unknown key '{key}'. Did you mean '{close[0]}'?")


def _side(size: int | list[int], path: Path) -> int:
    sides = {size} if isinstance(size, int) else set(size)
    if len(sides) != 1:
        raise InputError(f"{path} gives the image size {size}, and vlp's images are square.")
    return sides.pop()


def _from_json(path: Path) -> Described:
    """Read open_clip's `open_clip_config.json`, or a bare model config."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the config {path}: {first_line(error)}.") from error
    sections = {"model_cfg": dict, "preprocess_cfg": dict, "batch_size": PositiveInt}
    document = _typed(document if isinstance(document, dict) else {}, sections, path)
    config = _typed(document.get("model_cfg") or document, _MODEL, path)
    if "embed_dim" not in config or not config.get("vision_cfg"):
        raise InputError(f"{path} is no open_clip config: it needs embed_dim and vision_cfg.")
    _refuse_misspelt(config, _MODEL, path)
    config["embed_dim"] = config["embed_dim"] or 0  # A classifier has none.
    vision = config["vision_cfg"] = _typed(config["vision_cfg"], _VISION, path)
    vision["image_size"] = _side(vision.get("image_size") or 224, path)
    if text := config.pop("text_cfg", None):
        config["text_cfg"] = _typed(text, _TEXT, path)
    preprocess = _typed(document.get("preprocess_cfg") or {}, _PREPROCESSING, path)
    _refuse_misspelt(preprocess, _PREPROCESSING, path)
    return Described(path.name, config, preprocess, document.get("batch_size"))


def _trainer_flags(path: Path) -> dict[str, Any]:
    """Read the `name: value` lines of open_clip's trainer, and leave out the unset flags."""
    flags: dict[str, Any] = {}
    for line in _text_of(path).splitlines():
        key, _, text = (part.strip() for part in line.partition(":"))
        flags[key] = text
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            flags[key] = ast.literal_eval(text)
    return _typed({k: v for k, v in flags.items() if v not in (None, "")}, _FLAGS, path)


def _from_trainer_log(path: Path) -> Described:
    flags = _trainer_flags(path)
    name = str(flags.get("model", "")).replace("/", "-")
    start = flags.get("pretrained")
    if built_in_name(name) not in open_clip.list_models():
        raise InputError(
            f"{path} names no model that open_clip has built in ('{flags.get('model', '')}'). "
            f"Add {option('arch')} with its name or its config file."
        )
    config = _from_name(name, says_preprocessing=True).config
    config["quick_gelu"] = bool(config.get("quick_gelu") or flags.get("force_quick_gelu"))
    if start == "openai" and not config["quick_gelu"]:
        raise InputError(
            f"{path} began from OpenAI's weights, which only older versions of open_clip go on "
            f"training with QuickGELU. Add {option('arch', f'{name}/openai')} for those, or else "
            f"{option('arch', name)}."
        )
    if size := flags.get("force_image_size"):
        config["vision_cfg"]["image_size"] = _side(size, path)
    if length := flags.get("force_context_length"):
        config.get("text_cfg", {})["context_length"] = length
    # The trainer takes a release's preprocessing, but not its activation.
    release = open_clip.get_pretrained_cfg(name, str(start))
    preprocess = {key: flags.get(f"image_{key}") or release.get(key) for key in _PREPROCESSING}
    batch = flags.get("batch_size", 0) * flags.get("world_size", 1) * flags.get("accum_freq", 1)
    console.note(f"{path} describes the checkpoint: {name}.")
    return Described(name, config, preprocess, batch or None)
