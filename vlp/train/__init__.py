"""Training: recipes, the one loop, engines and checkpoints. Start with `train`."""

from typing import TYPE_CHECKING

from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.train.results import DryRunResult, TrainResult
    from vlp.train.run import dry_run, train

__all__ = ["DryRunResult", "TrainResult", "dry_run", "train"]
__getattr__ = lazy_exports(
    __name__, DryRunResult="results", TrainResult="results", dry_run="run", train="run"
)
