"""Read a weight file of open_clip or of the SuperClass authors' code, without running any code."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from vlp.errors import InputError, abbreviated, option
from vlp.models.heads.token_head import HeadSpec, TokenHead
from vlp.models.image.towers import from_open_clip
from vlp.models.image.towers.base import Published
from vlp.models.io import open_clip_config, tensor_file
from vlp.models.io.model_folder import foreign_name
from vlp.models.io.weights import check_names
from vlp.utils import console

Weights = dict[str, Tensor]

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_IMAGE_TOWER = re.compile(r"(?<![^.])visual\.")
# Trainers keep the model itself under these keys, and an average or a teacher under others.
_MAIN_MODEL = re.compile(r"((state_dict|model|model_state_dict|module)\.)*")
_DERIVED = ("position_ids", "attn_mask", "n_averaged")  # These buffers are no weights.
_OPENAI_SIZES = ("input_resolution", "context_length", "vocab_size")
_IDF = ("cap_fq", "num_samples")
_HEAD_NAMES = {"ln_mlp.": "norm.", "text_projection.": "", "mlps.": "mlps."}
_PUBLISHED_BATCH = 16_384


def read_weights(path: Path) -> Weights:
    """Read the tensors of the model in a file, whichever key and prefix they are stored under."""
    models: dict[str, Weights] = {}
    beside: dict[str, list[str]] = {}
    for place, stored in tensor_file.state_dicts(tensor_file.read(path)):
        tensors = {_WRAPPERS.sub("", k): v for k, v in stored.items() if not k.endswith(_DERIVED)}
        starts = {name[: at.start()] for name in tensors if (at := _IMAGE_TOWER.search(name))}
        prefixes = ["", *sorted(starts - {""})]
        # A tensor belongs to the model with the longest prefix that its name has.
        owners = {name: max(filter(name.startswith, prefixes), key=len) for name in tensors}
        for prefix in sorted(starts):
            names = [name for name in tensors if owners[name] == prefix]
            models[place + prefix] = {name.removeprefix(prefix): tensors[name] for name in names}
            beside[place + prefix] = [name for name in tensors if owners[name] not in starts]
    chosen = _main_model(list(models), path)
    if beside[chosen]:
        console.warn(
            f"These tensors of {path} lie outside its model, and are not used: "
            f"{abbreviated(beside[chosen])}."
        )
    return models[chosen]


def _main_model(places: list[str], path: Path) -> str:
    """Choose among the places at which a file holds a model, or refuse the file."""
    if not places:
        if name := foreign_name(path.parent):
            hint = f"If it belongs to the config beside it, write {name}"
        else:
            is_ours = path.suffix == ".safetensors"
            hint = "For vlp's own, name the folder" if is_ours else "Check the path"
        raise InputError(f"{path} has no `visual.` tensors, as open_clip's files do. {hint}.")
    if len(places) == 1:
        return places[0]
    shown = {place: f"'{place[:-1]:.60}'" if place else "the top level" for place in places}
    usual = [place for place in places if _MAIN_MODEL.fullmatch(place)]
    if not usual:
        raise InputError(
            f"{path} holds several models, under {abbreviated(shown.values())}. Save the "
            "state_dict of the one that you want in a file of its own."
        )
    chosen = min(usual, key=lambda place: (not place.startswith("state_dict."), len(place)))
    others = abbreviated(shown[place] for place in places if place != chosen)
    console.warn(f"{path} holds several models. That at {shown[chosen]} is used, and not {others}.")
    return chosen


def read(path: Path, arch: str | None) -> tuple[Published, "StoredHead | None"]:
    """Read a weight file as a published tower, with SuperClass's head if the file has one."""
    weights = read_weights(path)
    described = open_clip_config.describe(path, arch)
    config = described.config
    from_open_clip.check_supported(str(path), config)
    sizes = [weights.pop(name) for name in _OPENAI_SIZES if name in weights]
    if sizes and not config.get("quick_gelu"):
        console.warn(
            f"{path} is laid out as OpenAI's weights are, and they need QuickGELU. If it is one "
            f"of them, give {option('arch', 'NAME/openai')}, or set quick_gelu in its config."
        )
    head = None
    if "text_decoder.ln_mlp.weight" in weights or "cap_fq" in weights:
        names = [name for name in weights if name.startswith("text_decoder.") or name in _IDF]
        head = StoredHead({name: weights.pop(name) for name in names}, described.batch_size)
        config["vision_cfg"].setdefault("pool_type", "avg")
    if "logit_scale" not in weights:
        if others := [name for name in weights if not name.startswith("visual.")]:
            problem = "left over" if head else "missing: logit_scale; left over"
            raise InputError(
                f"The weights of {path} do not fit. Tensors {problem}: {abbreviated(others)}."
            )
        if "visual.proj" in weights:
            console.note(f"{path} has no text tower, so its projection visual.proj is not used.")
    _follow_positions(config["vision_cfg"], weights.get("visual.positional_embedding"), path)
    return from_open_clip.published(described.name, config, described.preprocess, weights), head


def _follow_positions(vision: dict[str, Any], positions: Tensor | None, path: Path) -> None:
    """Set a ViT's image size to the one that its position table was trained at."""
    if positions is None or positions.ndim != 2 or not (patch := vision.get("patch_size", 16)):
        return
    cells = max(1, len(positions) - 1)
    if (side := math.isqrt(cells)) ** 2 != cells:
        raise InputError(
            f"visual.positional_embedding of {path} has {cells:,} patches, which make no square "
            "image. vlp's images are square."
        )
    if vision.get("image_size", 224) // patch != side:
        console.note(f"The positions in {path} are those of {side * patch} px, which is used.")
        vision["image_size"] = side * patch


class StoredHead:
    """SuperClass's head and IDF state, under the names that the authors' code gives them."""

    def __init__(self, weights: Weights, batch_size: int | None) -> None:
        self.weights = weights
        self.batch_size = batch_size

    def built(self, width: int, what: str) -> TokenHead:
        """Build a `TokenHead` with these weights. `what` names it in an error."""
        depth = len({name.split(".")[2] for name in self.weights if ".mlps." in name})
        head = TokenHead(HeadSpec(depth=depth), width)
        their_names = {
            "text_decoder." + theirs + name.removeprefix(ours): name
            for name in head.state_dict()
            for theirs, ours in _HEAD_NAMES.items()
            if (name.startswith(ours) if ours else "." not in name)
        }
        tokens = len(head.weight)
        state = head.state_dict()
        shapes = {theirs: state[ours].shape for theirs, ours in their_names.items()}
        check_names(shapes | {"cap_fq": (1, tokens), "num_samples": (1, 1)}, self.weights, what)
        head.load_state_dict(
            {ours: self.weights[theirs] for theirs, ours in their_names.items()}, False
        )
        # The authors store each token's summed share of a batch, and the number of batches.
        shares, batches = (self.weights[name].double().flatten().numpy() for name in _IDF)
        size = self.batch_size or _batch_size(shares)
        head.idf.assign(round(batches[0] * size), np.rint(shares * size))
        return head


def _batch_size(shares: np.ndarray) -> int:
    """Infer the batch size, from rare tokens whose sums of shares differ by 1 / size."""
    gaps = np.diff(smallest := np.unique(np.append(shares, 0))[:2000])
    if (gaps := gaps[gaps > 5e-7]).size:
        size = max(1, round(1 / gaps.min()))
        if np.abs(smallest * size - np.rint(smallest * size)).max() < 0.05:
            return size
    console.warn(
        f"The IDF state does not show its batch size, so the published {_PUBLISHED_BATCH:,} is "
        'taken. It changes the weights of rare tokens alone; a config file may give "batch_size".'
    )
    return _PUBLISHED_BATCH
