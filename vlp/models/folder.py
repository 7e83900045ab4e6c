"""The model folder: `config.json`, `model.safetensors`, and the files of any tokenizer."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from vlp import console, files
from vlp.errors import InputError, first_line
from vlp.models.network import TEXT_PARTS, NetworkSpec
from vlp.models.weights import save_weights

VERSION = CHECKPOINT_VERSION = 1
_NETWORK = "network."
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def save_folder(
    folder: Path, spec: NetworkSpec, weights: dict[str, Tensor], training: dict[str, Any]
) -> None:
    config = spec.model_dump(mode="json") | {"training": training}
    with files.atomic(folder) as scratch:
        scratch.mkdir()
        save_weights(weights, scratch / WEIGHTS_FILE)
        for part in filter(config.get, TEXT_PARTS):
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


def read_folder(path: Path) -> tuple[NetworkSpec, dict[str, Tensor]]:
    """`path` is a model folder, a run folder that holds one, or one of a run's checkpoints."""
    if (path / "state.json").is_file():
        return _read_checkpoint(path)
    folder = path / "model" if (path / "model" / CONFIG_FILE).exists() else path
    if not (folder / CONFIG_FILE).is_file():
        if saved := sorted(path.glob("checkpoints/step-*")):  # a kill came before the model
            return _read_checkpoint(saved[-1])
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
        for part in filter(config.get, TEXT_PARTS):
            tokenizer, below = config[part]["tokenizer"], folder / f"{part}-tokenizer"
            tokenizer["files"] = {
                n: (below / Path(n).name).read_bytes() for n in tokenizer["files"]
            }
        return NetworkSpec.model_validate(config), load_file(folder / WEIGHTS_FILE)
    except (ValidationError, SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise InputError(
            f"The model in {folder} is damaged: {first_line(error)}. Restore it from a copy, or "
            "run its training command again to rewrite it."
        ) from None


def network_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's part of all that an objective holds."""
    return {k.removeprefix(_NETWORK): v for k, v in weights.items() if k.startswith(_NETWORK)}


def _read_checkpoint(folder: Path) -> tuple[NetworkSpec, dict[str, Tensor]]:
    stored, name = (
        files.read_json(folder / "state.json", "vlp-checkpoint", CHECKPOINT_VERSION),
        "weights.safetensors",
    )
    digest = stored.pop("digest", None)
    if digest != files.digest(stored) or files.file_digest(folder / name) != stored["sha256"][name]:
        raise InputError(f"The checkpoint {folder} is damaged. Name another.")
    if (step := stored["state"]["step"]) < stored["run"]["steps"]:
        console.warn(f"{folder} is unfinished: step {step:,} of {stored['run']['steps']:,}.")
    spec = NetworkSpec.model_validate_json(json.dumps(stored["run"]["network"]))
    return spec, network_weights(load_file(folder / name))


def training_of(path: Path) -> dict[str, Any]:
    """The `training_record` of any folder that `read_folder` opens; nothing for another MODEL."""
    if not (path / "state.json").is_file():
        return (training_record(path / "model") or training_record(path)) if path.is_dir() else {}
    stored = files.read_json(path / "state.json", "vlp-checkpoint", CHECKPOINT_VERSION)
    recipe, lengths = (
        stored["run"]["recipe"],
        {"step": stored["state"]["step"], "steps": stored["run"]["steps"]},
    )
    return {
        "objective": recipe["objective"]["name"],
        **lengths,
        "batch_size": recipe["train"]["batch_size"],
    }
