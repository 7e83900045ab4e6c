"""What can be asked of an evaluation, and which task each setting belongs to."""

from dataclasses import fields
from typing import Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from vlp.config.settings import Stored
from vlp.data.sources import SourceOptions
from vlp.errors import InputError, abbreviated, did_you_mean

_ACCURACIES = ("top1", "top5", "mean_per_class_recall")
_RECALLS = tuple(f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in (1, 5, 10))
_PIXELS = ("miou", "pixel_accuracy")
_PRECISIONS = tuple(f"{kind}_ap{iou}" for kind in ("box", "mask") for iou in ("", 50, 75))

_TRAINS = ("train", "train_images", "train_split", "train_limit", "last_blocks")
_PROBES = (*_TRAINS, "features", "classnames")
_PROMPTS = ("classnames", "templates", "template_file")
_MASKS = ("masks", "ignore")


class TaskEntry(NamedTuple):
    path: str  # module:Class, below vlp.evaluate.tasks
    metrics: tuple[str, ...]  # the first is its headline
    settings: tuple[str, ...]  # that it takes, beside those that all take


TASKS = {
    "zeroshot": TaskEntry("zeroshot:ZeroShot", _ACCURACIES, _PROMPTS),
    "retrieval": TaskEntry("retrieval:Retrieval", (*_RECALLS, "mean_recall"), ("group_column",)),
    "fewshot": TaskEntry("fewshot:FewShot", _ACCURACIES, (*_PROBES, "shots")),
    "knn": TaskEntry("knn:Knn", _ACCURACIES, (*_PROBES, "k", "temperature")),
    "linear": TaskEntry("linear:Linear", _ACCURACIES, (*_PROBES, "weight_decay")),
    "attentive": TaskEntry("attentive:Attentive", _ACCURACIES, (*_TRAINS, "classnames")),
    "classify": TaskEntry("classify:Classify", _ACCURACIES, ()),
    "segment": TaskEntry("segment:Segment", _PIXELS, _MASKS),
    "detect": TaskEntry("detect:Detect", _PRECISIONS, ()),
    "vqa": TaskEntry(
        "vqa:Vqa", ("exact_match", "vqa_accuracy", "multiple_choice", "yes_no_f1"), ("max_tokens",)
    ),
    "caption": TaskEntry("caption:Caption", ("cider", "right_image"), ("max_tokens",)),
    "multilabel": TaskEntry(
        "multilabel:MultiLabel", ("map", "map_all_classes"), (*_PROBES, *_PROMPTS, "weight_decay")
    ),
    "zeroshot-seg": TaskEntry(
        "zeroshot_seg:ZeroShotSeg",
        _PIXELS,
        (*_PROMPTS, *_MASKS, "prompt_denoising", "key_smoothing"),
    ),
    "linear-seg": TaskEntry(
        "linear_seg:LinearSeg",
        (*_PIXELS, "knn_miou", "knn_pixel_accuracy"),
        (*_TRAINS, *_MASKS, "train_masks", "classnames"),
    ),
    "discovery": TaskEntry(
        "discovery:Discovery",
        ("miou", "mbo", "mbo_class", "fg_ari", "jaccard"),
        (*_MASKS, "instance_masks", "background", "clusters", "last_blocks"),
    ),
}
METRICS = {name: task.metrics for name, task in TASKS.items()}
Features = Literal["embedding", "pooled", "class", "mean", "class+mean", "projector"]


def belongs_elsewhere(setting: str, task: object) -> list[str]:
    """The tasks that take a setting, if this task does not."""
    owners = [name for name, entry in TASKS.items() if setting in entry.settings]
    return [] if task in owners else owners


class EvalSettings(Stored):
    task: str = "retrieval"
    """Any task of `vlp eval`. The keys below are its flags."""
    data: str
    """Shards, or anything that `vlp shards build` reads."""
    train: str | None = None
    train_images: str | None = None
    train_split: str | None = None
    limit: PositiveInt | None = None
    train_limit: PositiveInt | None = None
    image_size: int | None = Field(default=None, ge=8)
    features: Features | None = None
    last_blocks: PositiveInt | None = None
    k: PositiveInt | None = None
    temperature: PositiveFloat | None = None
    shots: PositiveInt | list[PositiveInt] | None = None
    weight_decay: NonNegativeFloat | Literal["search"] | None = None
    classnames: str | None = None
    templates: list[str] | None = None
    template_file: str | None = None
    masks: str | None = None
    train_masks: str | None = None
    instance_masks: str | None = None
    ignore: int | list[int] | None = None
    background: int | Literal["none"] | None = None
    clusters: int | None = Field(default=None, ge=2)
    prompt_denoising: bool = False
    key_smoothing: bool = False
    images: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    caption_template: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    split: str | None = None
    max_tokens: PositiveInt | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the towers and decoders; scores are fp32. `auto` is bf16 on a GPU that has it."""

    later_keys = ("max_tokens", "precision")

    @model_validator(mode="after")
    def _fit_the_task(self) -> Self:
        if self.task not in TASKS:
            raise InputError(f"There is no task '{self.task}'. {did_you_mean(self.task, TASKS)}")
        for name in self.given():
            if owners := belongs_elsewhere(name, self.task):
                raise InputError(
                    f"'{name}' is a setting of {abbreviated(owners, 7)}, not of {self.task}. "
                    "Leave it out."
                )
        if self.templates and self.template_file:
            raise InputError("Give --template or --template-file, not both.")
        pools = "features" in TASKS[self.task].settings
        if self.last_blocks and pools and self.features not in ("class", "mean", "class+mean"):
            raise InputError("--last-blocks needs --features class, mean or class+mean.")
        return self

    def given(self) -> dict[str, object]:
        """All but the defaults: enough to repeat the evaluation."""
        own = set(EvalSettings.model_fields)
        return {"task": self.task} | self.model_dump(include=own, exclude_defaults=True)

    def reading(self) -> SourceOptions:
        names = {field.name for field in fields(SourceOptions)}
        return SourceOptions(**self.model_dump(include=names))
