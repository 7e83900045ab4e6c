"""Studies of several runs or models: `sweep`, `suite`, `compare` and `blend`."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.studies.blending import blend
    from vlp.studies.comparison import compare
    from vlp.studies.results import BlendResult, Comparison, SuiteResult, SweepResult
    from vlp.studies.suite_runner import suite
    from vlp.studies.sweep_runner import sweep

__all__ = [
    "BlendResult",
    "Comparison",
    "SuiteResult",
    "SweepResult",
    "blend",
    "compare",
    "suite",
    "sweep",
]
__getattr__ = lazy_exports(
    __name__,
    BlendResult="results",
    Comparison="results",
    SuiteResult="results",
    SweepResult="results",
    blend="blending",
    compare="comparison",
    suite="suite_runner",
    sweep="sweep_runner",
)
