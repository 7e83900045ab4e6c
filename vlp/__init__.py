"""Vision-language pretraining. `vlp.load(MODEL)` opens a trained or a published model."""

from typing import TYPE_CHECKING, Any

from vlp import moved
from vlp.errors import InputError

if TYPE_CHECKING:
    from vlp.inference import Model, load

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "load"]

moved.install()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `vlp --help` does not wait for torch.
    if name in ("Model", "load"):
        import importlib

        return getattr(importlib.import_module("vlp.inference"), name)
    raise AttributeError(f"module 'vlp' has no attribute {name!r}")
