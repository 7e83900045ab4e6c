"""The recipe's schema. The string below each key is its entry in the reference."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, SerializeAsAny, model_validator

from vlp.config.recipe_files import LENGTH_KEYS
from vlp.config.settings import Settings
from vlp.data.corpus import DataSettings
from vlp.errors import redacted
from vlp.evaluate.panel import PeriodicEval
from vlp.objectives.base import ModelSettings, ObjectiveSettings
from vlp.train.optim.optimizers import OptimizerSettings
from vlp.utils.arithmetic import ceil_div

VERSION = 1
MAX_BATCH_SIZE = 2**22  # The largest published batch, SigLIP's, is a quarter of this.

FREE_KEYS = (
    "version",
    "run_dir",
    "data.train",  # The shards are compared by their content, so they may move.
    "data.leave_out",
    "data.selection",  # What it selects is compared with the shards.
    "data.add_shards",
    "data.workers",
    "data.max_damaged",
    "model.image.allow_import",
    "objective.distil.cache",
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
"""Keys that may change when a run resumes: they alter no result, or ask for a change."""


class TrainSettings(Settings):
    """The `train` section: the run's length, its batches and its checkpoints."""

    steps: PositiveInt | None = None
    """The run's length. Give one of `steps`, `samples` and `epochs`."""
    samples: PositiveInt | None = None
    """The length in samples seen, rounded up to whole steps."""
    epochs: float | None = Field(default=None, gt=0)
    """The length in passes over the data, rounded up to whole steps."""
    batch_size: PositiveInt = Field(default=256, le=MAX_BATCH_SIZE)
    """The samples of one step, over all ranks."""
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    """The most samples in one pass on one rank. `auto` takes what fits in memory, up to the size
    at which speed stops growing."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""
    first_sizes: list[tuple[Annotated[float, Field(gt=0, le=1)], PositiveInt]] | None = None
    """Smaller images first: pairs of a share of the run and the side in pixels up to there, such
    as `[[0.6, 112], [0.9, 160]]`. The rest has the tower's size."""
    seed: int = 0
    """It decides the first weights, the order of the samples, the crops and the dropout."""
    log_every: PositiveInt = 10
    """Steps between the lines of `metrics.jsonl`. The first and the last step are logged too."""
    checkpoint_every: PositiveInt | None = 1000
    """Steps between checkpoints. The last step is always saved."""
    checkpoint_minutes: float | None = Field(default=None, gt=0)
    """Also save when the last checkpoint is this old."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    mirror: str | None = None
    """An fsspec URL that gets a copy of each checkpoint, and that a fresh machine resumes from."""
    max_skipped: PositiveInt = 5
    """The run stops after this many non-finite steps in a row."""
    lengthen: bool = False
    """Allow a longer length on resume. The schedule is then that of the longer run."""
    branch_from: str | None = None
    """A checkpoint of another run with this recipe. This run goes on from it, and cools its rate
    down over the steps that are left."""

    @model_validator(mode="after")
    def _one_length(self) -> "TrainSettings":
        if sum(getattr(self, key) is not None for key in LENGTH_KEYS) != 1:
            raise ValueError("give exactly one of steps, samples and epochs")
        shares = [share for share, _ in self.first_sizes or []]
        if shares != sorted(set(shares)):
            raise ValueError("the shares of first_sizes must rise")
        return self

    def total_steps(self, data_samples: int) -> int:
        """Return the run's length in steps, on a data set of so many samples."""
        samples = self.samples or max(1, round((self.epochs or 0) * data_samples))
        return self.steps or ceil_div(samples, self.batch_size)


class EngineSettings(Settings):
    """The `engine` section: the device, the precision and DeepSpeed."""

    name: Literal["auto", "deepspeed", "torch"] = "auto"
    """`auto` is DeepSpeed where it is installed. The plain `torch` engine runs one process."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The kind of device. `auto` is the first of `cuda`, `mps` and `cpu` that is there."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] | Literal["auto"] = "auto"
    """The ZeRO stage. `auto` takes it from `engine.deepspeed`. Without that file, it is 1 on
    several ranks, and 0 on one rank or with Muon."""
    precision: Literal["auto", "fastest", "fp32", "bf16", "fp16"] = "auto"
    """The precision of the forward pass. Weights stay fp32. `auto` is bf16 on a GPU that has it,
    and fp32 elsewhere. `fastest` is also bf16 on a CPU that has it."""
    deepspeed: str | None = None
    """A DeepSpeed JSON file to merge in, for offload or bucket sizes."""
    timeout: float = Field(default=600, gt=0)
    """Seconds to wait for a silent rank or loader worker before the job ends."""
    compile: Literal["auto"] | bool = "auto"
    """`torch.compile` a ViT's blocks and the head's softmax. `auto` does on a GPU of Ampere or
    later, below ZeRO-3, where there are a C compiler and `Python.h`."""
    peak_tflops: float | None = Field(default=None, gt=0)
    """One device's peak rate, for the log's `mfu`. The default is the maker's figure, or else a
    timed matrix product."""


class LogSettings(Settings):
    """The `log` section: dashboards that get the same numbers as `metrics.jsonl`."""

    tensorboard: bool = False
    """Also write TensorBoard events, to `tensorboard/` in the run folder."""
    wandb: str | None = None
    """A Weights & Biases project to log to."""


class Recipe(Settings):
    """Everything that defines a run, checked and with its defaults filled in."""

    version: int = Field(default=VERSION, ge=1)
    """The version of the recipe format."""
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
        """Return the recipe as plain values."""
        return self.model_dump(mode="json")

    def as_stored(self) -> dict[str, Any]:
        """Return the recipe as a run's files hold it, without the secrets of its URLs."""
        return redacted(self.as_dict())

    def differences(self, other: "Recipe") -> dict[str, tuple[Any, Any]]:
        """Return the keys that differ and can alter the result, except for the run's length."""
        return differing_keys(self.as_stored(), other.as_stored())


def differing_keys(first: dict[str, Any], second: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Do what `Recipe.differences` does, for recipes as plain values."""
    ours, theirs = flat(first), flat(second)
    free = (*FREE_KEYS, *(f"train.{key}" for key in LENGTH_KEYS))
    keys = sorted(ours | theirs, key=lambda key: key != "objective.name")
    return {
        key: (ours.get(key), theirs.get(key))
        for key in keys
        if ours.get(key) != theirs.get(key) and not {key, key.partition(".")[0]} & set(free)
    }


def flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into one dict with dotted keys."""
    dotted: dict[str, Any] = {}
    for key, value in tree.items():
        dotted |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return dotted
