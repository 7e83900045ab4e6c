"""The recipe's schema. Each key's documentation is the string below it."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, SerializeAsAny, model_validator

from vlp.config.recipe_files import LENGTH_KEYS
from vlp.config.settings import Settings
from vlp.data.corpus import DataSettings
from vlp.evaluate.settings import METRICS, EvalSettings
from vlp.objectives.base import ModelSettings, ObjectiveSettings
from vlp.train.optim.optimizers import OptimizerSettings
from vlp.utils.arithmetic import ceil_div

VERSION = 1


FREE_KEYS = (
    "version",
    "run_dir",
    "data.train",  # the shards are compared by their content, so they may move
    "data.workers",
    "data.max_damaged",
    "train.micro_batch_size",
    "train.activation_checkpointing",
    "train.log_every",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "train.mirror",
    "train.max_skipped",
    "train.lengthen",
    "engine.name",
    "engine.device",
    "engine.zero_stage",
    "engine.deepspeed",
    "engine.timeout",
    "engine.compile",
    "engine.peak_tflops",
    "eval",
    "log",
)
"""Keys that cannot alter the result, and so may change when a run resumes."""


class TrainSettings(Settings):
    steps: PositiveInt | None = None
    """The run's length. Give one of `steps`, `samples` and `epochs`."""
    samples: PositiveInt | None = None
    """The length in samples seen, rounded up to whole steps."""
    epochs: float | None = Field(default=None, gt=0)
    """The length in passes over the data, rounded up to whole steps."""
    batch_size: PositiveInt = 256
    """Over all ranks."""
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    """The most samples in one pass on one rank. `auto` takes what fits in memory, up to the size
    at which speed stops growing."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""
    first_sizes: list[tuple[Annotated[float, Field(gt=0, le=1)], PositiveInt]] | None = None
    """Smaller images first: pairs of a share of the run and the side in pixels up to there, such
    as `[[0.6, 112], [0.9, 160]]`. The rest has the tower's size."""
    seed: int = 0
    log_every: PositiveInt = 10
    """Steps between the lines of `metrics.jsonl`. The first and the last step are logged too."""
    checkpoint_every: PositiveInt | None = 1000
    """Steps between checkpoints. The last step is always saved."""
    checkpoint_minutes: float | None = Field(default=None, gt=0)
    """Also save when the last checkpoint is this old."""
    keep_checkpoints: PositiveInt = 2
    mirror: str | None = None
    """An fsspec URL that gets a copy of each checkpoint, and that a fresh machine resumes from."""
    max_skipped: PositiveInt = 5
    """The run stops after this many non-finite steps in a row."""
    lengthen: bool = False
    """Allow a longer length on resume. The schedule is then that of the longer run."""

    @model_validator(mode="after")
    def _one_length(self) -> "TrainSettings":
        if sum(getattr(self, key) is not None for key in LENGTH_KEYS) != 1:
            raise ValueError("give exactly one of steps, samples and epochs")
        shares = [share for share, _ in self.first_sizes or []]
        if shares != sorted(set(shares)):
            raise ValueError("the shares of first_sizes must rise")
        return self

    def total_steps(self, data_samples: int) -> int:
        samples = self.samples or max(1, round((self.epochs or 0) * data_samples))
        return self.steps or ceil_div(samples, self.batch_size)


class EngineSettings(Settings):
    name: Literal["auto", "deepspeed", "torch"] = "auto"
    """DeepSpeed where it is installed. The plain `torch` engine runs one process."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    zero_stage: Annotated[int, Field(ge=0, le=3)] | Literal["auto"] = "auto"
    """`auto` is the stage of `engine.deepspeed`; without one, 1 on several ranks, which reduces
    gradients during the backward pass, and 0 on one rank or with Muon."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the forward pass; weights stay fp32. `auto` is bf16 on a GPU that has it, else fp32."""
    deepspeed: str | None = None
    """A DeepSpeed JSON file to merge in, for offload or bucket sizes."""
    timeout: float = Field(default=600, gt=0)
    """Seconds to wait for a silent rank or loader worker before the job ends."""
    compile: Literal["auto"] | bool = "auto"
    """`torch.compile` a ViT's blocks and the head's softmax. `auto` does on a GPU of Ampere or
    later, below ZeRO-3, where there are a C compiler and `Python.h`."""
    peak_tflops: float | None = Field(default=None, gt=0)
    """Of one device, for the log's `mfu`. By default the maker's figure, or else a timed one."""


class PeriodicEval(EvalSettings):
    every: PositiveInt = 1000
    """Steps between evaluations. The last step is evaluated too."""
    at_start: bool = False
    """Also evaluate before step 1. Its line in the log has step 0 and no loss."""
    keep_best: str | None = None
    """A metric, such as `mean_recall` or `top1`. `model/` then holds the best weights by it."""

    @model_validator(mode="after")
    def _known_metric(self) -> "PeriodicEval":
        if self.keep_best and self.keep_best not in METRICS[self.task]:
            raise ValueError(f"keep_best must be one of {', '.join(METRICS[self.task])}")
        return self


class LogSettings(Settings):
    tensorboard: bool = False
    """Also write TensorBoard events, to `tensorboard/` in the run folder."""
    wandb: str | None = None
    """A Weights & Biases project to log to."""


class Recipe(Settings):
    version: int = Field(default=VERSION, ge=1)
    """Of the recipe format."""
    run_dir: str | None = None
    """Where the run is written. The same command with the same folder resumes."""
    init_from: str | None = None
    """A model whose image tower the run starts from. A contrastive head takes both towers."""
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    objective: SerializeAsAny[ObjectiveSettings]
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    train: TrainSettings
    engine: EngineSettings = Field(default_factory=EngineSettings)
    eval: PeriodicEval | None = None
    log: LogSettings = Field(default_factory=LogSettings)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def differences(self, other: "Recipe") -> dict[str, tuple[Any, Any]]:
        """The keys that can alter the result and differ, but for the run's length."""
        ours, theirs = flat(self.as_dict()), flat(other.as_dict())
        free = (*FREE_KEYS, *(f"train.{key}" for key in LENGTH_KEYS))
        keys = sorted(ours | theirs, key=lambda key: key != "objective.name")
        return {
            key: (ours.get(key), theirs.get(key))
            for key in keys
            if ours.get(key) != theirs.get(key) and not {key, key.partition(".")[0]} & set(free)
        }


def flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in tree.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return found
