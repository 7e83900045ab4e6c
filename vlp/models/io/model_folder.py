"""The model folder: `config.json`, `model.safetensors`, and the files of any tokenizer."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from vlp.errors import InputError, first_line
from vlp.models import lora
from vlp.models.io import checkpoint
from vlp.models.io.weights import save_weights
from vlp.models.network import TOKENIZED_PARTS, NetworkSpec
from vlp.utils import console, files

VERSION = 2
CHECKPOINT_VERSION = checkpoint.VERSION
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
RECIPE_FILE = "config.yaml"
"""The file that holds a run's recipe, and so marks a folder as that of a run."""
_KIND = "vlp-model"
_NETWORK = "network."
_PROJECTOR_LAYER = re.compile(r"projector\.(\d+)\.")


def save_folder(
    folder: Path, spec: NetworkSpec, weights: dict[str, Tensor], training: dict[str, Any]
) -> None:
    """Write a model folder, whole or not at all. `training` records the run that made it."""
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
        config["sha256"] = {
            path.relative_to(scratch).as_posix(): files.file_digest(path)
            for path in sorted(scratch.rglob("*"))
            if path.is_file()
        }
        files.write_json(scratch / CONFIG_FILE, _KIND, VERSION, config)


def checked_config(folder: Path) -> dict[str, Any]:
    """Read a model's config, and refuse the model if any of its files is not as it was written.

    A folder of version 1 has no checksums.
    """
    config = _config(folder)
    for name, expected in config.pop("sha256", {}).items():
        path = folder / name
        if not path.is_file() or files.file_digest(path) != expected:
            problem = "does not match its checksum" if path.exists() else "is missing"
            raise _damaged(folder, f"{name} {problem}")
    return config


def _damaged(folder: Path, problem: str) -> InputError:
    return InputError(
        f"The model in {folder} is damaged: {problem}. Restore it from a copy, or run its "
        "training command again to rewrite it."
    )


def training_record(folder: Path) -> dict[str, Any]:
    """Return what a model folder records about its run. A damaged model gives an empty dict."""
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt"):
            return _config(folder).get("training", {})
    except files.NewerFormat:
        raise
    except (FileNotFoundError, InputError, SafetensorError):
        return {}


def amend_training_record(folder: Path, changes: dict[str, Any]) -> None:
    """Change keys of a model folder's training record, and leave its weights as they are."""
    config = _config(folder)
    config["training"] |= changes
    files.write_json(folder / CONFIG_FILE, _KIND, VERSION, config)


def foreign_name(folder: Path) -> str | None:
    """Return the name by which another library's folder opens, or None for any other folder."""
    if (folder / "open_clip_config.json").is_file():
        return f"open_clip:local-dir:{folder}"
    config = folder / CONFIG_FILE
    text = config.read_text("utf-8", "replace") if config.is_file() else ""
    if _KIND in text:
        return None
    if '"model_type"' in text:
        return f"hf:{folder}"
    return f"timm:local-dir:{folder}" if '"architecture"' in text else None


def _config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG_FILE).is_file():
        raise _damaged(folder, f"{CONFIG_FILE} is missing")
    text = (folder / CONFIG_FILE).read_text("utf-8", "replace")
    return files.parse_json(text, folder / CONFIG_FILE, _KIND, VERSION)


def run_of(path: Path) -> Path | None:
    """Return the run's folder, given that folder, its model folder or one of its checkpoints."""
    path = path.expanduser().resolve()
    if not path.is_dir():
        return None
    run = path.parent if path.name == "model" else path
    run = path.parent.parent if path.parent.name == "checkpoints" else run
    return next((each for each in (path, run) if (each / RECIPE_FILE).is_file()), None)


def _model_folder(path: Path) -> Path:
    """Return the model folder inside a run's folder, or else `path` itself."""
    return path / "model" if _holds_model(path / "model") else path


def _holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CONFIG_FILE, WEIGHTS_FILE))


def _checkpoint_of(path: Path) -> checkpoint.StoredCheckpoint | None:
    """Read the checkpoint that `path` stands for. The optimiser's file may be missing."""
    needed = [checkpoint.WEIGHTS_FILE]
    if _holds_model(_model_folder(path)):
        return None
    if (path / checkpoint.STATE_FILE).is_file():
        try:
            return checkpoint.read(path, needed)
        except files.NewerFormat:
            raise
        except (InputError, OSError) as error:
            raise InputError(
                f"The checkpoint {path} is damaged: {first_line(error)}. Name another."
            ) from error
    # A run that was killed before it wrote its model may still have a checkpoint.
    newest = checkpoint.newest_whole(path / "checkpoints", needed)
    if newest is None and checkpoint.listed(path / "checkpoints"):
        raise InputError(f"{path} has no model, and each of its checkpoints is damaged.")
    return newest


def _warn_if_unfinished(path: Path, training: dict[str, Any]) -> None:
    if training.get("step", 0) < training.get("steps", 0):
        console.warn(f"{path} is unfinished: step {training['step']:,} of {training['steps']:,}.")


def read_folder(path: Path) -> tuple[NetworkSpec, dict[str, Tensor]]:
    """Read the architecture and the weights from a model folder, a run's folder or a checkpoint."""
    if stored := _checkpoint_of(path):
        _warn_if_unfinished(stored.folder, stored.training)
        weights = network_weights(stored.weights())
        return _with_true_bias(stored.network, weights, stored.training), weights
    folder = _model_folder(path)
    if name := foreign_name(folder):
        raise InputError(f"{path} is a folder of another library. Write {name}.")
    if not _holds_model(folder):
        if (path / RECIPE_FILE).exists():
            raise InputError(f"The run in {path} has saved no model yet. Resume its training.")
        problem = "is not a run folder or a model folder" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {problem}. A published model is timm:NAME, hf:NAME or open_clip:NAME/TAG."
        )
    config = checked_config(folder)
    training = config.pop("training", {})
    _warn_if_unfinished(path, training)
    try:
        for part in filter(config.get, TOKENIZED_PARTS):
            tokenizer = config[part]["tokenizer"]
            below = folder / f"{part}-tokenizer"
            tokenizer["files"] = {
                n: (below / Path(n).name).read_bytes() for n in tokenizer["files"]
            }
        weights = load_file(folder / WEIGHTS_FILE)
        return _with_true_bias(NetworkSpec.model_validate(config), weights, training), weights
    except (ValidationError, SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise _damaged(folder, first_line(error)) from error


def network_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Select the network's tensors from those of a whole objective, with any LoRA merged."""
    own = {k.removeprefix(_NETWORK): v for k, v in weights.items() if k.startswith(_NETWORK)}
    return lora.merged(own)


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
    """Return the training record of any folder that `read_folder` opens, or else an empty one."""
    if stored := _checkpoint_of(path):
        return stored.training
    return training_record(_model_folder(path)) if path.is_dir() else {}
