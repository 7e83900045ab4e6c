"""Read and store configs of transformers, without letting a config choose code to run."""

from collections.abc import Mapping
from typing import Any

from vlp.errors import InputError

_TASK_KEYS = ("id2label", "label2id", "_name_or_path", "dtype")


def stored(config: Any) -> dict[str, Any]:
    """Return a config as the plain values that a model folder keeps."""
    return {key: value for key, value in config.to_dict().items() if key not in _TASK_KEYS}


def rebuild_config(args: dict[str, Any]) -> Any:
    """Turn the values that `stored` gave back into a config."""
    from transformers import AutoConfig

    _refuse_hub_kernels(args)
    return AutoConfig.for_model(**args)


def published_config(name: str) -> Any:
    """Read the config of a model on the hub or in a folder."""
    from transformers import AutoConfig, PretrainedConfig

    _refuse_hub_kernels(PretrainedConfig.get_config_dict(name)[0])
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def check_open_clip_text(text_config: Mapping[str, Any]) -> None:
    """Refuse a text tower for which open_clip would offer to run the code of a repository."""
    _refuse_hub_kernels(text_config)
    if name := text_config.get("hf_model_name"):
        from transformers import MODEL_MAPPING

        if type(published_config(name)) not in MODEL_MAPPING:
            raise InputError(f"The text tower {name} is not one that transformers has built in.")


def _refuse_hub_kernels(values: Mapping[str, Any], names_kernel: bool = False) -> None:
    """transformers downloads and imports an `attn_implementation` that names a repository."""
    for key, value in values.items():
        is_kernel = names_kernel or "_implementation" in str(key)
        if isinstance(value, Mapping):
            _refuse_hub_kernels(value, is_kernel)
        elif is_kernel and "/" in str(value):
            raise InputError(
                f"The model's config asks for the kernel {value!r:.200}, which is code from the "
                "hub, and is refused. Remove that key from the config."
            )
