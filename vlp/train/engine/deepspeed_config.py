"""The JSON that DeepSpeed gets: the recipe's, with the user's own merged in."""

import json
import math
from pathlib import Path
from typing import Any

from vlp.errors import InputError, first_line
from vlp.train.recipe import EngineSettings, Recipe

_OWNED_BY = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "gradient_clipping": "optimizer.clip_norm",
    "optimizer": "optimizer.name",
    "scheduler": "optimizer.lr",
    "fp16": "engine.precision",
    "bf16": "engine.precision",
    "bfloat16": "engine.precision",
    "amp": "engine.precision",
    "torch_autocast": "engine.precision",
}
_LARGEST_BUCKET = 25_000_000  # DeepSpeed's default takes 2 GB, whatever the model's size.
_FEWEST_BUCKETS = 8  # The last bucket overlaps with nothing, so it should be a small part.


def bucket_elements(parameters: int) -> int:
    """Return the size of a gradient bucket for a model that trains so many parameters."""
    return min(_LARGEST_BUCKET, math.ceil(parameters / _FEWEST_BUCKETS))


def zero_stage(recipe: Recipe, world: int) -> int:
    """Return the ZeRO stage at which the recipe runs on so many ranks."""
    settings = recipe.engine
    if settings.zero_stage != "auto":
        return settings.zero_stage
    zero = _read(settings.deepspeed).get("zero_optimization", {}) if settings.deepspeed else {}
    if zero.get("stage") in range(4):
        return zero["stage"]
    # Stage 0 reduces only after the backward pass, but Muon needs its matrices whole.
    return int(bool(zero) or (world > 1 and recipe.optimizer.name != "muon"))


def deepspeed_config(
    settings: EngineSettings, overlap: bool = False, parameters: int | None = None
) -> dict[str, Any]:
    """Build the config for a model that trains so many `parameters`, the same on every device.

    With `overlap`, ZeRO reduces gradients during the backward pass.
    """
    user_config = _read(settings.deepspeed) if settings.deepspeed else {}
    zero = user_config.pop("zero_optimization", {})
    stage = 0 if settings.zero_stage == "auto" else settings.zero_stage
    if zero.get("stage", stage) != stage:
        raise InputError(
            f"{settings.deepspeed} sets ZeRO stage {zero['stage']}, and the recipe sets "
            f"{stage}. Add engine.zero_stage={zero['stage']}."
        )
    if stage == 0 and zero.keys() - {"stage"}:
        raise InputError(f"{settings.deepspeed} tunes ZeRO, which is off. Set engine.zero_stage.")
    for key, recipe_key in _OWNED_BY.items():
        value = user_config.pop(key, "auto")
        if value != "auto" and not (
            isinstance(value, dict) and value.get("enabled") in (False, "auto")
        ):
            raise InputError(
                f"{settings.deepspeed} sets '{key}', which the recipe decides. Remove it there, "
                f"and use {recipe_key}."
            )
    # The loop has the norm already, and DeepSpeed's own would make the host wait again.
    no_norm = stage in (1, 2) and not zero.keys() & {"offload_optimizer", "cpu_offload", "zenflow"}
    return {
        # The loop accumulates, clips and casts, the same way on every engine.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # DeepSpeed's default is 1.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # The timer would wait for the device around every pass.
        "timers": {"throughput": {"enabled": False}},
        **user_config,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket_elements(parameters) if parameters else _LARGEST_BUCKET,
            "allgather_bucket_size": _LARGEST_BUCKET,
            **({"overlap_comm": True} if overlap and stage else {}),
            # Either way it all-reduces each bucket, but `true` first cuts a view for every rank.
            **({"reduce_scatter": False} if stage in (1, 2) else {}),
            **({"compute_grad_norm": False} if no_norm else {}),
            **zero,
        },
    }


def _read(path: str) -> dict[str, Any]:
    try:
        config = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read engine.deepspeed={path}: {first_line(error)}.") from error
    if not isinstance(config, dict) or not isinstance(config.get("zero_optimization", {}), dict):
        raise InputError(f"{path} is not a DeepSpeed config. It should hold a JSON object.")
    return config
