"""What `train` and `dry_run` return."""

from pathlib import Path
from typing import Any

from vlp.train.monitor.metrics import read_history
from vlp.utils.typed_result import TypedResult


class TrainResult(TypedResult):
    """The summary of a finished run."""

    run_dir: Path
    model: Path
    """The model folder, which `evaluate`, `export` and `vlp.load` take."""
    steps: int
    samples: int
    loss: float | None
    """The loss of the last step that updated the weights."""
    skipped: int
    """How many steps had a loss or a gradient that was not finite."""
    damaged: int
    """How many samples could not be read, and were replaced."""
    captions_cut: int
    seconds: float
    metrics: dict[str, float] | None = None
    """The scores of the last evaluation in this call, if the recipe has an `eval` section."""
    best: dict[str, Any] | None = None
    """The `metric`, `score` and `step` of the model that `eval.keep_best` kept."""

    @property
    def history(self) -> list[dict[str, Any]]:
        """The run's log, with a dict for each logged step. `pandas.DataFrame` takes it as it is."""
        return read_history(self.run_dir)


class DryRunResult(TypedResult):
    """What a run would cost, from an estimate and three real steps."""

    samples: int
    shards: int
    steps: int
    steps_left: int
    parameters: int
    micro_batch_size: int
    loss: float
    flops_per_sample: float
    seconds_per_step: float
    estimated_seconds: float
    estimated_memory_bytes: int
    available_memory_bytes: int
    warnings: list[str]
