"""Vision-language pretraining. `vlp.load(MODEL)` opens a trained or a published model."""

from typing import TYPE_CHECKING

from vlp import moved
from vlp.errors import InputError, VlpError
from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.inference import Model, load

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "VlpError", "load"]
__getattr__ = lazy_exports(__name__, Model="inference", load="inference")

moved.install()
