"""Evaluation of frozen models by published protocols. Start with `evaluate`."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.evaluate.api import EvalOptions, evaluate
    from vlp.evaluate.results import EvalResult

__all__ = ["EvalOptions", "EvalResult", "evaluate"]
__getattr__ = lazy_exports(__name__, EvalOptions="api", EvalResult="results", evaluate="api")
