"""Studies of many runs or models: `sweep` trains, `suite` scores, and `compare` contrasts two."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.studies.comparison import compare
    from vlp.studies.results import Comparison, SuiteResult, SweepResult
    from vlp.studies.suite_runner import suite
    from vlp.studies.sweep_runner import sweep

__all__ = ["Comparison", "SuiteResult", "SweepResult", "compare", "suite", "sweep"]
__getattr__ = lazy_exports(
    __name__,
    Comparison="results",
    SuiteResult="results",
    SweepResult="results",
    compare="comparison",
    suite="suite_runner",
    sweep="sweep_runner",
)
