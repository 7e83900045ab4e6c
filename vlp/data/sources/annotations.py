"""Annotation files in the layouts of the public data sets: Flickr, COCO and Karpathy's splits."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlp.data.labels.class_names import distinct_classes
from vlp.data.limits import BadSample
from vlp.data.sources.cells import cell_texts
from vlp.data.sources.image_finder import ImageFinder
from vlp.data.sources.records import (
    Record,
    Rejected,
    Rows,
    Source,
    SourceOptions,
    refuse_options,
    tidy_captions,
)
from vlp.data.sources.row_filter import RowFilter
from vlp.errors import InputError, abbreviated
from vlp.utils import console

TOKEN_LINE = re.compile(r"\s*([^\t]+?\.\w+)#\d+(?:[\t ](.*))?\s*", re.DOTALL)
_INSTANCE_KEYS = ("bbox", "segmentation", "iscrowd", "area")
# VizWiz marks spam, and the stock sentence for a photo that cannot be described.
_FLAG = re.compile(r"(?:is_?)?(?:pre_?)?(rejected|canned)", re.IGNORECASE)


def _record(
    finder: ImageFinder, line: int, name: str, texts: Any, **extras: Any
) -> Record | Rejected:
    try:
        captions = tidy_captions(cell_texts(texts) if isinstance(texts, list) else [texts or ""])
        if not captions:
            raise BadSample("no caption")
        return Record(*finder.find(name), captions, extras=extras, line=line)
    except BadSample as problem:
        return Rejected(line, name, problem.reason, problem.detail)


def is_token_line(line: str) -> bool:
    """Return whether a line is one of Flickr's token file, and not a row of several cells."""
    match = TOKEN_LINE.fullmatch(line)
    return bool(match and {*match[1]}.isdisjoint(',;|"'))


def flickr_tokens(path: Path | str, lines: Iterable[str], options: SourceOptions) -> Source:
    """Read Flickr's token file, whose lines are `NAME#N<tab>caption`. Quotes are plain text."""
    refuse_options(path, "a Flickr token file", options, "split", "where")
    finder = ImageFinder(path, options.images)

    def rows() -> Rows:
        for number, line in enumerate(lines, 1):
            if match := TOKEN_LINE.fullmatch(line):
                yield _record(finder, number, match[1], match[2])
            elif line.strip():
                yield Rejected(number, "", "bad line", "expected NAME#N, a tab and a caption")

    return Source("Flickr token file", rows())


def coco(path: Path | str, document: dict[str, Any], options: SourceOptions) -> Source:
    """Read a parsed COCO file of captions or of instances."""
    # COCO publishes annotations/captions_val2017.json beside val2017/.
    beside = Path(path).absolute().parent.parent / Path(path).name.split(".")[0].rpartition("_")[2]
    finder = ImageFinder(path, options.images, also=(beside,))
    if not all(isinstance(each, dict) for each in (*document["images"], *document["annotations"])):
        raise InputError(f"{path} has images or annotations that are no JSON objects. Mend them.")
    ids = [each.get("id") for each in document["images"]]
    ids += [
        each.get(key) for each in document["annotations"] for key in ("image_id", "category_id")
    ]
    if any(isinstance(each, list | dict) for each in ids):
        raise InputError(f"{path} has an id that is no number or text. Mend it.")
    files = {(each.get("id"), str(each.get("file_name"))) for each in document["images"]}
    if len(dict(files)) < len(files):
        raise InputError(f"{path} gives two images the same id. Give each its own.")
    if any("caption" in annotation for annotation in document["annotations"]):
        return _coco_captions(path, document, finder, RowFilter(path, options))
    categories = document.get("categories")
    if not categories or not all(
        isinstance(c, dict) and {"id", "name"} <= {*c} for c in categories
    ):
        raise InputError(
            f"{path} is COCO JSON with no captions and no categories. Give a captions_*.json or an "
            "instances_*.json file."
        )
    return _coco_instances(document, finder, RowFilter(path, options))


def has_instances(told: dict[str, Any]) -> bool:
    """Return whether an image's metadata holds objects from a COCO instances file."""
    instances = told.get("instances")
    return isinstance(instances, list) and all(
        isinstance(each, dict) and "category" in each for each in instances
    )


def refuse_boxes_alone(images: Iterable[dict[str, Any]], source: object) -> None:
    """Refuse a data set whose objects all lack outlines, given each image's metadata."""
    objects = [
        each for metadata in images if has_instances(metadata) for each in metadata["instances"]
    ]
    if objects and not any(each.get("segmentation") for each in objects):
        raise InputError(
            f"{source} has boxes and no outlines, which Mask R-CNN needs. Give each object a "
            "polygon or run lengths."
        )


def _coco_instances(document: dict[str, Any], finder: ImageFinder, row_filter: RowFilter) -> Source:
    """Make a record for each image, even an empty one, with the annotations as its extras."""
    categories = document["categories"]
    classes = distinct_classes(str(category["name"]) for category in categories)
    names = dict(zip((category["id"] for category in categories), classes, strict=True))
    left_out = row_filter.check(document["images"])

    def rows() -> Rows:
        by_image: dict[Any, list] = {image.get("id"): [] for image in document["images"]}
        for number, annotation in enumerate(document["annotations"], 1):
            image_id = annotation.get("image_id")
            category = annotation.get("category_id")
            if image_id not in by_image:
                yield Rejected(number, str(image_id), "unknown image id")
            elif category not in names:
                yield Rejected(number, str(category), "unknown category id")
            else:
                kept = {key: annotation[key] for key in _INSTANCE_KEYS if key in annotation}
                by_image[image_id].append({"category": names[category], **kept})
        for number, image in enumerate(document["images"], 1):
            if not row_filter.keeps(image):
                continue
            name = str(image.get("file_name", ""))
            instances = by_image[image.get("id")]
            extras = {
                "image_id": image.get("id"),
                **{key: image[key] for key in ("width", "height") if key in image},
                "objects": sorted({instance["category"] for instance in instances}),
                "instances": instances,
            }
            try:
                yield Record(*finder.find(name), extras=extras, line=number)
            except BadSample as problem:
                yield Rejected(number, name, problem.reason, problem.detail)

    return Source("COCO instances", rows(), classes, left_out=left_out)


def _coco_captions(
    path: object, document: dict[str, Any], finder: ImageFinder, row_filter: RowFilter
) -> Source:
    annotations = document["annotations"]
    images = {image.get("id"): image for image in document["images"]}
    flags = {key for key in set().union(*annotations) if _FLAG.fullmatch(key)}

    def joined(annotation: dict[str, Any]) -> dict[str, Any]:
        return images.get(annotation.get("image_id"), {}) | annotation

    def flag_of(annotation: dict[str, Any]) -> str | None:
        marked = (key for key in sorted(flags) if annotation.get(key) in (True, "true", "True"))
        return next(marked, None)

    left_out = row_filter.check(map(joined, annotations))
    chosen = [(n, each) for n, each in enumerate(annotations, 1) if row_filter.keeps(joined(each))]
    if flagged := Counter(filter(None, (flag_of(each) for _, each in chosen)) if flags else ()):
        counts = abbreviated(f"{flag} ({count:,})" for flag, count in flagged.items())
        console.note(f"Captions that {path} flags are left out: {counts}.")
    usable = [(number, each) for number, each in chosen if not (flags and flag_of(each))]

    def rows() -> Rows:
        for number, annotation in usable:
            image_id = annotation.get("image_id")
            if image_id in images:
                name = str(images[image_id].get("file_name", ""))
                yield _record(finder, number, name, [annotation.get("caption")], image_id=image_id)
            else:
                yield Rejected(number, str(image_id), "unknown image id")
        captioned = {annotation.get("image_id") for _, annotation in usable}
        # An image is not rejected for the want of captions that were not chosen.
        passed_over = {each.get("image_id") for each in annotations}
        passed_over -= {each.get("image_id") for _, each in chosen}
        for image_id, image in images.items():
            if (
                image_id not in captioned
                and image_id not in passed_over
                and row_filter.keeps(image)
            ):
                yield Rejected(None, str(image.get("file_name", "")), "no caption")

    return Source("COCO captions", rows(), left_out=left_out | flagged)


def karpathy(path: Path | str, document: dict[str, Any], options: SourceOptions) -> Source:
    """Read the wanted splits of Karpathy's parsed `dataset_*.json`."""
    finder = ImageFinder(path, options.images)
    row_filter = RowFilter(path, options)
    left_out = row_filter.check(document["images"])

    def rows() -> Rows:
        for number, image in enumerate(document["images"], 1):
            if not isinstance(image, dict):
                yield Rejected(number, "", "not a JSON object")
            elif row_filter.keeps(image):
                name = str(image.get("filename", ""))
                texts = image.get("sentences", [])
                extras = {"split": image.get("split")}
                nested = f"{image['filepath']}/{name}" if image.get("filepath") else name
                row = _record(finder, number, nested, texts, **extras)
                # The images may all be in one folder.
                if isinstance(row, Rejected) and nested != name:
                    row = _record(finder, number, name, texts, **extras)
                yield row

    return Source("Karpathy splits", rows(), left_out=left_out)
