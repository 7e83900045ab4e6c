"""CapPa, LLaVA and Mask R-CNN, each trained to its end and scored on images that it never saw."""

import json
from pathlib import Path
from typing import Any

from eval.claims import questions
from eval.claims.lab import Findings, Lab
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.utils import files

_CAPPA_PHOTOS = 200  # The decoder runs once for each pair of a photo and a caption.
_TO_TRAIN, _TO_SCORE = 3000, 20


def cappa(lab: Lab) -> Findings:
    """Train `cpu/cappa`, and score its retrieval by likelihood."""
    run = lab.train("cpu/cappa", f"data.train={lab.flickr('train')}")
    scored = lab.score("retrieval", run.model, lab.flickr("dev"), limit=_CAPPA_PHOTOS)
    metrics = [f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in (1, 10)]
    return Findings([metrics, [str(scored.estimate(name)) for name in metrics]], {})


def maskrcnn(lab: Lab) -> Findings:
    """Train `cpu/maskrcnn-scenes`, and score it on the held-out synthetic scenes."""
    run = lab.train("cpu/maskrcnn-scenes", f"data.train={lab.scenes('train')}")
    scored = lab.score("detect", run.model, lab.scenes("val"))
    metrics = ["box_ap50", "mask_ap50", "box_ap", "mask_ap"]
    return Findings([metrics, [str(scored.estimate(name)) for name in metrics]], {})


def llava(lab: Lab) -> Findings:
    """Train both stages on Flickr8k, and ask about dev's photos, and about the wrong ones."""
    images = lab.data / "flickr8k/images"

    def asked(split: str, most: int) -> list[questions.Question]:
        entries = EvalDataset(str(lab.flickr(split))).entries
        return questions.questions({entry.name: entry.captions for entry in entries}, most)

    def written(name: str, items: list[dict[str, Any]]) -> Path:
        files.write_text(path := lab.out / "questions" / f"{name}.json", json.dumps(items))
        return path

    talks = written("train", questions.conversations(asked("train", _TO_TRAIN)))
    shards = lab.shards("conversations", talks, images=images, caption_column="none")
    first = lab.train("cpu/llava", f"data.train={lab.flickr('train')}")
    keys = f"data.train={shards}", f"init_from={first.model}"
    second = lab.train("cpu/llava-questions", *keys)
    dev = asked("dev", _TO_SCORE)
    table = [["photos", "questions", "right answers"]]
    for name, items in (("own", dev), ("swapped", questions.with_other_images(dev))):
        source = written(name, [each._asdict() for each in items])
        scored = lab.score("vqa", second.model, source, images=images, precision="fastest")
        table.append([name, str(scored.result.samples), str(scored.estimate("exact_match"))])
    return Findings(table, {})
