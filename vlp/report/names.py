"""The names under which a report shows tasks, metrics and data sets."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePath

from vlp.evaluate.settings import METRICS

_TASKS = {
    "zeroshot": "Zero-shot classification",
    "fewshot": "Few-shot classification",
    "knn": "k-NN classification",
    "linear": "Linear probe",
    "attentive": "Attentive probe",
    "classify": "Classification",
    "segment": "Segmentation",
    "detect": "Detection",
    "vqa": "Visual question answering",
    "caption": "Captioning",
    "multilabel": "Multi-label classification",
    "tags": "Tags",
    "zeroshot-seg": "Zero-shot segmentation",
    "linear-seg": "Linear segmentation",
    "discovery": "Object discovery",
}
_SPELLINGS = {
    r"r(\d+)": r"R@\1",
    r"top(\d+)": r"top-\1",
    r"(\d+)shot": r"\1-shot",
    r"ap(\d*)": r"AP\1",
    "map": "mAP",
    "miou": "mIoU",
    "mbo": "mBO",
    "cider": "CIDEr",
    "knn": "k-NN",
    "vqa": "VQA",
    "f1": "F1",
    "ari": "ARI",
}


def task_title(task: str) -> str:
    """Return a task's name in words."""
    return _TASKS.get(task, task.capitalize())


def metric_title(metric: str) -> str:
    """Spell a metric as papers do, so that `text_to_image_r1` becomes "text to image R@1"."""
    title = metric.replace("_", " ")
    for pattern, spelling in _SPELLINGS.items():
        title = re.sub(rf"\b{pattern}\b", spelling, title)
    return title


def main_metric(task: str, available: Collection[str]) -> str | None:
    """Return the one of the available metrics that a task's chart shows."""
    return next((name for name in (*METRICS.get(task, ()), *available) if name in available), None)


def data_names(sources: Iterable[str]) -> dict[str, str]:
    """Name each source by its path's last two parts, or by as many as tell it from the others."""
    parts = {source: PurePath(source).parts for source in sources}

    def shortest(path: tuple[str, ...]) -> str:
        others = set(parts.values()) - {path}
        length = 2
        while length < len(path) and any(other[-length:] == path[-length:] for other in others):
            length += 1
        return PurePath(*path[-length:]).as_posix()

    return {source: shortest(path) for source, path in parts.items()}
