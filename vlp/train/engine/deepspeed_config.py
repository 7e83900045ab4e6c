"""The JSON that DeepSpeed gets: the recipe's, with the user's own merged in."""

import json
from pathlib import Path
from typing import Any

from vlp.errors import InputError, first_line
from vlp.train.recipe import EngineSettings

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


def deepspeed_config(settings: EngineSettings, overlap: bool = False) -> dict[str, Any]:
    """With `overlap`, ZeRO reduces gradients on a stream of its own during the backward pass."""
    own = _read(settings.deepspeed) if settings.deepspeed else {}
    zero = own.pop("zero_optimization", {})
    if zero.get("stage", settings.zero_stage) != settings.zero_stage:
        raise InputError(
            f"{settings.deepspeed} sets ZeRO stage {zero['stage']}, and the recipe sets "
            f"{settings.zero_stage}. Add engine.zero_stage={zero['stage']}."
        )
    if settings.zero_stage == 0 and zero.keys() - {"stage"}:
        raise InputError(f"{settings.deepspeed} tunes ZeRO, which is off. Set engine.zero_stage.")
    for key, recipe_key in _OWNED_BY.items():
        value = own.pop(key, "auto")
        if value != "auto" and not (
            isinstance(value, dict) and value.get("enabled") in (False, "auto")
        ):
            raise InputError(
                f"{settings.deepspeed} sets '{key}', which the recipe decides. Remove it there, "
                f"and use {recipe_key}."
            )
    return {
        # The loop accumulates, clips and casts, the same way on every engine.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # DeepSpeed's default is 1
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **own,
        "zero_optimization": {
            "stage": settings.zero_stage,
            # The default buckets take 2 GB each, whatever the model's size.
            "reduce_bucket_size": 25_000_000,
            "allgather_bucket_size": 25_000_000,
            **({"overlap_comm": True} if overlap and settings.zero_stage else {}),
            **zero,
        },
    }


def _read(path: str) -> dict[str, Any]:
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read engine.deepspeed={path}: {first_line(error)}.") from None
    if not isinstance(config, dict) or not isinstance(config.get("zero_optimization", {}), dict):
        raise InputError(f"{path} is not a DeepSpeed config. It should hold a JSON object.")
    return config
