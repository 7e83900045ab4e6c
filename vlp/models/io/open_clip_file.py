"""Read a weight file of open_clip or of the SuperClass authors' code, without running any code."""

import math
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from vlp.errors import InputError, abbreviated, first_line
from vlp.models.heads.token_head import HeadSpec, TokenHead
from vlp.models.image.towers import from_open_clip
from vlp.models.image.towers.base import Published
from vlp.models.io import open_clip_config
from vlp.models.io.weights import check_names
from vlp.utils import console

Weights = dict[str, Tensor]

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\.")
_DERIVED = ("position_ids", "attn_mask")  # Older versions stored these buffers.
_IDF = ("cap_fq", "num_samples")
_HEAD_NAMES = {"ln_mlp.": "norm.", "text_projection.": "", "mlps.": "mlps."}
_PUBLISHED_BATCH = 16_384


def read_weights(path: Path) -> Weights:
    """Read the tensors of a safetensors or a pickled file, without wrappers' name prefixes."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        with warnings.catch_warnings(action="ignore"):
            content = load_file(path) if is_safetensors else _unpickled(path)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds code ({named[1]}), and is refused. If you trust it, load it "
                "and save its state_dict alone."
            ) from error
        raise InputError(f"{path} is no checkpoint file, or is damaged. Check the path.") from error
    except InputError:
        raise
    except Exception as error:  # Both readers raise many kinds of error on damaged bytes.
        raise InputError(
            f"{path} is no checkpoint file, or is damaged: {first_line(error)}."
        ) from error
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    items = content.items() if isinstance(content, dict) else []
    weights = {_WRAPPERS.sub("", str(k)): v for k, v in items if isinstance(v, Tensor)}
    if not any(name.startswith("visual.") for name in weights):
        hint = (
            "For vlp's own, name the folder" if path.suffix == ".safetensors" else "Check the path"
        )
        raise InputError(f"{path} has no `visual.` tensors, as open_clip's files do. {hint}.")
    return {name: tensor for name, tensor in weights.items() if not name.endswith(_DERIVED)}


def _unpickled(path: Path) -> object:
    is_archive = zipfile.is_zipfile(path)
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(
                    f"{path} is TorchScript, which is code, and is refused. OpenAI's weights load "
                    "by name, as in open_clip:ViT-B-32/openai."
                )
    return torch.load(path, "cpu", weights_only=True, mmap=is_archive)


def read(path: Path, arch: str | None) -> tuple[Published, "StoredHead | None"]:
    """Read a weight file as a published tower, with SuperClass's head if the file has one."""
    weights = read_weights(path)
    described = open_clip_config.describe(path, arch)
    config = described.config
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
