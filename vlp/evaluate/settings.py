"""The settings of an evaluation, and the task that each of them belongs to."""

from dataclasses import fields
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from vlp.config.settings import Stored
from vlp.data.sources import SourceOptions
from vlp.errors import InputError, abbreviated, did_you_mean, option

_ACCURACIES = ("top1", "top5", "mean_per_class_recall")
_RECALLS = tuple(f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in (1, 5, 10))
_PIXELS = ("miou", "pixel_accuracy")
_PRECISIONS = tuple(f"{kind}_ap{iou}" for kind in ("box", "mask") for iou in ("", 50, 75))

_TRAINS = ("train", "train_images", "train_split", "train_limit", "last_blocks")
_PROBES = (*_TRAINS, "features", "classnames")
_PROMPTS = ("classnames", "templates", "template_file")
_MASKS = ("masks", "ignore")


class TaskEntry(NamedTuple):
    """What is known of a task without importing it."""

    path: str
    """Its class, as `module:Class` below `vlp.evaluate.tasks`."""
    metrics: tuple[str, ...]
    """The metrics that it reports. The first is the one that a table shows by default."""
    settings: tuple[str, ...]
    """The settings that it takes beside those that every task takes."""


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
    "tags": TaskEntry("tags:Tags", ("map",), ("words", "top_words")),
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
        (*_MASKS, "instance_masks", "background", "clusters", "grid", "last_blocks"),
    ),
}
METRICS = {name: task.metrics for name, task in TASKS.items()}
Features = Literal["embedding", "pooled", "class", "mean", "class+mean", "projector"]


def belongs_elsewhere(setting: str, task: object) -> list[str]:
    """Return the tasks that take a setting, or an empty list if `task` takes it too."""
    owners = [name for name, entry in TASKS.items() if setting in entry.settings]
    return [] if task in owners else owners


class EvalSettings(Stored):
    """What to evaluate, and how.

    The fields are the keywords of `evaluate`, the flags of `vlp eval`, and the keys of a recipe's
    `eval` section. A field's docstring is also its flag's help.
    """

    task: str = "retrieval"
    """The protocol, which is any task of `vlp eval`. The keys below are its flags."""
    data: str
    """The images to score: shards, or anything that `vlp shards build` reads."""
    train: str | None = None
    """The labelled images that a probe learns from."""
    train_images: str | None = None
    """The folder of the training images, if it differs from that of the test images."""
    train_split: str | None = None
    """The splits to read from the training source, as in `train,restval`."""
    limit: PositiveInt | None = None
    """Score a seeded random subset of this many images."""
    train_limit: PositiveInt | None = None
    """Learn from a seeded random subset of this many images."""
    image_size: int | None = Field(default=None, ge=8)
    """The side of the input images in pixels, in place of the model's own."""
    features: Features | None = None
    """What a probe reads: `embedding`, `pooled`, `class`, `mean`, `class+mean` or `projector`
    (default: `embedding`, and `pooled` for fewshot)."""
    last_blocks: PositiveInt | None = None
    """Concatenate the features of this many last blocks (default: 1)."""
    k: PositiveInt | None = None
    """For knn, the number of neighbours that vote (default: 20)."""
    temperature: PositiveFloat | None = None
    """For knn, the softmax temperature of the votes (default: 0.07)."""
    shots: PositiveInt | list[PositiveInt] | None = None
    """For fewshot, the training images of each class: one number or several (default: 10)."""
    weight_decay: NonNegativeFloat | Literal["search"] | None = None
    """For linear and multilabel, the probe's weight decay (default: 0), or `search` to tune it."""
    classnames: str | None = None
    """A file of class names (lines, a table, JSON or YAML), `FILE#KEY` for one of several lists
    in it, or the word `imagenet`."""
    templates: list[str] | None = None
    """Prompt templates, each with `{}` for the class name (default: CLIP's 80)."""
    template_file: str | None = None
    """A file with a prompt template on each line, a JSON list, or `FILE#KEY`."""
    words: str | None = None
    """For tags, a file of the words to score, one on each line."""
    top_words: PositiveInt | None = None
    """For tags, score this many of the captions' commonest content words (default: 100)."""
    masks: str | None = None
    """A folder that holds a PNG of class numbers for each image, under the image's name."""
    train_masks: str | None = None
    """The folder of the training images' masks."""
    instance_masks: str | None = None
    """For discovery, a folder that holds a PNG of object numbers for each image."""
    ignore: int | list[int] | None = None
    """Mask values to leave out of the score, beside 255."""
    background: int | Literal["none"] | None = None
    """For discovery, the mask value of the background (default: 0), or `none`."""
    clusters: int | None = Field(default=None, ge=2)
    """For discovery, use k-means with this many clusters (default: the model's slots or
    concepts, or else 6 clusters)."""
    grid: int | None = Field(default=None, ge=2)
    """For discovery, score a fixed grid with this many cells on a side. It is the baseline that
    ignores the image."""
    prompt_denoising: bool = False
    """For zeroshot-seg, drop each class that reaches a probability of 0.5 in no patch."""
    key_smoothing: bool = False
    """For zeroshot-seg, smooth the patches' scores by the similarity of their attention keys."""
    images: str | None = None
    """The folder that the source's image names refer to."""
    image_column: str | None = None
    """The column of the images, by name, by number from 1, or as a path into nested JSON."""
    caption_column: str | None = None
    """The column of the captions, or `none`. For shards, it is a field of the JSON."""
    caption_template: str | None = None
    """A template that joins columns into a caption, as in `{brand} {title}`."""
    label_column: str | None = None
    """The column of the class labels."""
    group_column: str | None = None
    """For retrieval, images with the same value in this column count as right for each other."""
    encoding: str | None = None
    """The encoding of a text file, for when it is guessed wrongly."""
    sheet: str | None = None
    """The sheet to read from an xlsx workbook."""
    split: str | None = None
    """The splits to read from a source that has several, as in `val,test`."""
    delimiter: str | None = None
    """The character between a table's cells, `tab` or `space`, for when it is guessed wrongly."""
    where: str | list[str] | None = None
    """Conditions that choose the rows to read, each `FIELD=VALUE` or `FIELD!=VALUE`."""
    caption_ending: str | None = None
    """The ending of a folder's caption files, as in `.tags`."""
    max_tokens: PositiveInt | None = None
    """For vqa and caption, the most tokens to generate (default: 16 and 40)."""
    precision: Literal["auto", "fastest", "fp32", "bf16"] = "auto"
    """The precision of the towers and decoders: `fp32`, `bf16`, or the default `auto`, which is
    bf16 on a GPU that has it. `fastest` is also bf16 on a CPU that has it. Scores
    are computed in fp32."""

    later_keys: ClassVar[tuple[str, ...]] = (
        "max_tokens",
        "precision",
        "delimiter",
        "where",
        "caption_ending",
        "words",
        "top_words",
        "grid",
    )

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
            templates = option("templates", flag="--template")
            raise InputError(f"Give {templates} or {option('template_file')}, not both.")
        for one, other in (("words", "top_words"), ("clusters", "grid")):
            if getattr(self, one) and getattr(self, other):
                raise InputError(f"Give {option(one)} or {option(other)}, not both.")
        pools = "features" in TASKS[self.task].settings
        if self.last_blocks and pools and self.features not in ("class", "mean", "class+mean"):
            raise InputError(
                f"{option('last_blocks')} needs {option('features', 'class')}, mean or class+mean."
            )
        return self

    def given(self) -> dict[str, object]:
        """Return the task and the settings that differ from their defaults."""
        names = set(EvalSettings.model_fields)
        return {"task": self.task} | self.model_dump(include=names, exclude_defaults=True)

    def reading(self) -> SourceOptions:
        """Return the settings that say how to read the source."""
        names = {field.name for field in fields(SourceOptions)}
        return SourceOptions(**self.model_dump(include=names))
