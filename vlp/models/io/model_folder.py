"""The model folder: `config.json`, `model.safetensors`, and the files of any tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from vlp.errors import InputError, first_line
from vlp.models.io.weights import save_weights
from vlp.models.network import TOKENIZED_PARTS, NetworkSpec
from vlp.utils import console, files

VERSION = CHECKPOINT_VERSION = 1
_NETWORK, _STATE_FILE = "network.", "state.json"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
_PROJECTOR_LAYER = re.compile(r"projector\.(\d+)\.")


def save_folder(
    folder: Path, spec: NetworkSpec, weights: dict[str, Tensor], training: dict[str, Any]
) -> None:
    config = spec.model_dump(mode="json") | {"training": training}
    with files.atomic(folder) as scratch:
        scratch.mkdir()
        save_weights(weights, scratch / WEIGHTS_FILE)
        for part in filter(config.get, TOKENIZED_PARTS):
            stored = getattr(spec, part).tokenizer.files
            config[part]["tokenizer"]["files"] = sorted(stored)
            for name, content in stored.items():
                (scratch / f"{part}-tokenizer").mkdir(exist_ok=True)
                (scratch / f"{part}-tokenizer" / name).write_bytes(content)
        files.write_json(scratch / CONFIG_FILE, "vlp-model", VERSION, config)


def training_record(folder: Path) -> dict[str, Any]:
    """What a model folder says of the run that made it; nothing where there is no sound model."""
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt"):
            return _config(folder).get("training", {})
    except files.NewerFormat:
        raise
    except (FileNotFoundError, InputError, SafetensorError):
        return {}


def amend_training_record(folder: Path, changes: dict[str, Any]) -> None:
    config = _config(folder)
    config["training"] |= changes
    files.write_json(folder / CONFIG_FILE, "vlp-model", VERSION, config)


def _config(folder: Path) -> dict[str, Any]:
    text = (folder / CONFIG_FILE).read_text("utf-8", "replace")
    if '"model_type"' in text and "vlp-model" not in text:
        raise InputError(f"{folder} is a transformers folder. Write hf:{folder}.")
    return files.parse_json(text, folder / CONFIG_FILE, "vlp-model", VERSION)


def run_of(path: Path) -> Path | None:
    """The run whose folder, model folder or checkpoint `path` is."""
    path = path.expanduser().resolve()
    if not path.is_dir():
        return None
    run = path.parent if path.name == "model" else path
    run = path.parent.parent if path.parent.name == "checkpoints" else run
    return next((each for each in (path, run) if (each / "config.yaml").is_file()), None)


def _holder(path: Path) -> Path:
    """The model folder or the checkpoint that `path` stands for."""
    for folder in (path / "model", path):
        if (folder / CONFIG_FILE).is_file():
            return folder
    return max(path.glob("checkpoints/step-*"), default=path)  # a kill came before the model


def read_folder(path: Path) -> tuple[NetworkSpec, dict[str, Tensor]]:
    """`path` is a model folder, a run folder that holds one, or one of a run's checkpoints."""
    folder = _holder(path)
    if (folder / _STATE_FILE).is_file():
        return _read_checkpoint(folder)
    if (folder / "open_clip_config.json").is_file():
        raise InputError(f"{path} is an open_clip folder. Write open_clip:local-dir:{path}.")
    if not (folder / CONFIG_FILE).is_file():
        if (path / "config.yaml").exists():
            raise InputError(f"The run in {path} has saved no model yet. Resume its training.")
        problem = "is not a run folder or a model folder" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {problem}. A published model is timm:NAME, hf:NAME or open_clip:NAME/TAG."
        )
    config = _config(folder)
    training = config.pop("training", {})
    if training.get("step", 0) < training.get("steps", 0):
        console.warn(f"{path} is unfinished: step {training['step']:,} of {training['steps']:,}.")
    try:
        for part in filter(config.get, TOKENIZED_PARTS):
            tokenizer, below = config[part]["tokenizer"], folder / f"{part}-tokenizer"
            tokenizer["files"] = {
                n: (below / Path(n).name).read_bytes() for n in tokenizer["files"]
            }
        weights = load_file(folder / WEIGHTS_FILE)
        return _with_true_bias(NetworkSpec.model_validate(config), weights, training), weights
    except (ValidationError, SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise InputError(
            f"The model in {folder} is damaged: {first_line(error)}. Restore it from a copy, or "
            "run its training command again to rewrite it."
        ) from None


def network_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's part of all that an objective holds."""
    return {k.removeprefix(_NETWORK): v for k, v in weights.items() if k.startswith(_NETWORK)}


def _state(checkpoint: Path) -> dict[str, Any]:
    return files.read_json(checkpoint / _STATE_FILE, "vlp-checkpoint", CHECKPOINT_VERSION)


def _read_checkpoint(folder: Path) -> tuple[NetworkSpec, dict[str, Tensor]]:
    stored, name = _state(folder), "weights.safetensors"
    digest = stored.pop("digest", None)
    if digest != files.digest(stored) or files.file_digest(folder / name) != stored["sha256"][name]:
        raise InputError(f"The checkpoint {folder} is damaged. Name another.")
    if (step := stored["state"]["step"]) < stored["run"]["steps"]:
        console.warn(f"{folder} is unfinished: step {step:,} of {stored['run']['steps']:,}.")
    spec = NetworkSpec.model_validate_json(json.dumps(stored["run"]["network"]))
    weights = network_weights(load_file(folder / name))
    return _with_true_bias(spec, weights, training_of(folder)), weights


def _with_true_bias(
    spec: NetworkSpec, weights: dict[str, Tensor], training: dict[str, Any]
) -> NetworkSpec:
    """Correct a spec of vlp 0.1.0, which did not record that Barlow Twins drops its last bias."""
    objective = str(training.get("objective"))
    may_be_barlow = objective in ("barlow", "sum") or ":" in objective
    if may_be_barlow and spec.projector and spec.projector.last_norm == "none":
        layers = [int(match[1]) for name in weights if (match := _PROJECTOR_LAYER.match(name))]
        if layers and f"projector.{max(layers)}.bias" not in weights:
            spec.projector.last_bias = False
    return spec


def training_of(path: Path) -> dict[str, Any]:
    """The `training_record` of any folder that `read_folder` opens; nothing for another MODEL."""
    folder = _holder(path)
    if not (folder / _STATE_FILE).is_file():
        return training_record(folder) if folder.is_dir() else {}
    stored = _state(folder)
    return {
        "objective": stored["run"]["recipe"]["objective"]["name"],
        "step": stored["state"]["step"],
        "steps": stored["run"]["steps"],
        "batch_size": stored["run"]["recipe"]["train"]["batch_size"],
    }
