"""Box and mask AP of a model's own detector, by pycocotools. Categories are matched by name."""

import io
from contextlib import redirect_stdout
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from vlp import prediction
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.limits import BadSample
from vlp.data.sources.annotations import has_instances, refuse_boxes_alone
from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Extractor, Selection, each_or_problem
from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.coco_matches import Matches
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import Opener, Task
from vlp.inference import Model, needed_part
from vlp.models.network import Network
from vlp.utils import console

_THRESHOLDS = {"": slice(None), "50": slice(0, 1), "75": slice(5, 6)}
_RESAMPLES = 200  # Each is a pass over all detections.

Objects = list[dict[str, Any]]
"""An image's objects in COCO's form, with a `category` name and, if predicted, a `score`."""


class Detect(Task):
    """The `detect` task, which scores the Mask R-CNN that a model was trained with."""

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        segmentation_maps.coco_masks()
        super().__init__(settings, opener)
        lacking = [
            i for i, entry in enumerate(self.test.entries) if not has_instances(entry.extras)
        ]
        if len(lacking) == len(self.test.entries):
            raise InputError(f"{self.test.source} has no boxes. Give COCO's instances JSON.")
        refuse_boxes_alone((entry.extras for entry in self.test.entries), self.test.source)
        self.test_samples = Selection(self.test).without(
            dict.fromkeys(lacking, BadSample("no instances"))
        )

    @classmethod
    def check(cls, settings: EvalSettings, network: Network, name: str) -> None:
        """Refuse a model that has no detector."""
        needed_part(network, name, "detector", "maskrcnn")

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Detect the objects in each image, and return COCO's box and mask AP."""
        model = extractor.model
        entries = self.test_samples.entries
        known = needed_part(model.network, model.name, "detector", "maskrcnn").spec.classes
        present = {each["category"] for entry in entries for each in entry.extras["instances"]}
        if present and present.isdisjoint(known):
            raise InputError(
                f"{model.name} knows {abbreviated(known)}, "
                f"and none of {abbreviated(sorted(present))}."
            )
        if unknown := sorted(present.difference(known)):
            console.warn(f"{model.name} does not know, and scores 0 on: {abbreviated(unknown)}.")
        scored, pairs = extractor.measure(
            partial(each_or_problem, _compared), self.test_samples, entries
        )
        truths, predictions = zip(*pairs, strict=True)
        return {"protocol": "coco", **report(list(truths), list(predictions)), **scored.counts()}


def _run_lengths(mask: np.ndarray) -> dict[str, Any]:
    return segmentation_maps.coco_masks().encode(np.asfortranarray(mask, np.uint8))


def true_objects(entry: Entry, frame: tuple[int, int]) -> Objects:
    """Return an image's annotated objects, in a frame of this size."""
    objects = []
    for each in entry.extras["instances"]:
        inside = segmentation_maps.outline(each, *frame)
        area = each.get("area")
        objects.append(
            {
                "category": each["category"],
                "bbox": segmentation_maps.box(each, *frame),
                "segmentation": _run_lengths(inside),
                "area": area if isinstance(area, int | float) else int(inside.sum()),
                "iscrowd": int(bool(each.get("iscrowd"))),
            }
        )
    return objects


def _compared(model: Model, entry: Entry) -> tuple[Objects, Objects]:
    frame = segmentation_maps.frame(entry.extras, picture := Picture(entry.image.read()))
    truth = true_objects(entry, frame)
    with model.autocast():
        detections = prediction.detect(model.network, picture, frame, model.device)
    return truth, [
        {
            "category": detections.names[index],
            "score": detections.scores[index].item(),
            "bbox": [left, top, right - left, bottom - top],
            "segmentation": _run_lengths(detections.mask(index).numpy()),
            "area": (right - left) * (bottom - top),
        }
        for index, (left, top, right, bottom) in enumerate(detections.boxes.tolist())
    ]


def report(truths: list[Objects], predictions: list[Objects]) -> dict[str, Any]:
    """Return COCO's AP over IoU 0.50 to 0.95, with at most 100 detections in an image."""
    names = sorted({o["category"] for objects in truths for o in objects if not o["iscrowd"]})
    if not names:
        raise InputError(
            f"The images hold no object to find. Give others, or raise {option('limit')}."
        )
    metrics: dict[str, float] = {}
    bounds = {}
    for kind, measure in (("box", "bbox"), ("mask", "segm")):
        scorer = _scorer(_as_coco(truths, names), _as_coco(predictions, names), measure)
        precision = scorer.eval["precision"][..., 0, 0]  # It is (IoUs, recalls, categories).
        matches = Matches(scorer)
        resamples = intervals.resamples(len(truths), _RESAMPLES)
        draws = np.stack([matches.average_precision(counts) for counts in resamples])
        for iou, part in _THRESHOLDS.items():
            metrics[name := f"{kind}_ap{iou}"] = float(precision[part].mean())
            bounds[name] = intervals.around(metrics[name], draws[:, part].mean(1).tolist())
    return {
        "metrics": metrics,
        "intervals": bounds,
        "classes": len(names),
        "per_class": dict(zip(names, precision.mean((0, 1)).tolist(), strict=True)),
    }


def _as_coco(images: list[Objects], names: list[str]) -> Any:
    from pycocotools.coco import COCO

    numbers = {name: number for number, name in enumerate(names)}
    coco = COCO()
    listed = [
        (i, o) for i, objects in enumerate(images) for o in objects if o["category"] in numbers
    ]
    coco.dataset = {
        # pycocotools needs an image's size only for polygons, and these masks are run lengths.
        "images": [{"id": image, "height": 0, "width": 0} for image in range(len(images))],
        "categories": [{"id": number} for number in numbers.values()],
        "annotations": [
            deepcopy(each) | {"id": n, "image_id": image, "category_id": numbers[each["category"]]}
            for n, (image, each) in enumerate(listed, 1)
        ],
    }
    return coco


def _scorer(truth: Any, predicted: Any, measure: str) -> Any:
    """Run pycocotools' evaluation, for objects of any size."""
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        truth.createIndex()
        predicted.createIndex()
        scorer = COCOeval(truth, predicted, measure)
        scorer.params.areaRng = scorer.params.areaRng[:1]
        scorer.params.maxDets = [100]
        scorer.evaluate()
        scorer.accumulate()
    return scorer
