"""Score SigLIP with `vlp eval` and with plain transformers code, and count where they differ.

    python eval/agree_with_transformers.py FOLDER

FOLDER holds cifar10/test/CLASS/ and flickr8k/ with images/ and dev.token.txt. It exits 1 if any
score differs by more than one sample.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoModel, AutoProcessor

from vlp.cli.scripts import run_script, script_parser
from vlp.errors import VlpError
from vlp.evaluate import evaluate
from vlp.utils import tables

MODEL = "google/siglip-base-patch16-224"
TEMPLATES = ["a photo of a {}.", "a blurry photo of a {}."]
Rows = list[tuple[Path, str]]


class Plain:
    """The two evaluations written with plain transformers code, and nothing of vlp's."""

    def __init__(self) -> None:
        self.model = AutoModel.from_pretrained(MODEL)
        self.processor = AutoProcessor.from_pretrained(MODEL)

    def images(self, paths: list[Path]) -> Tensor:
        """Return a unit vector for each image."""
        inputs = self.processor(
            images=[Image.open(p).convert("RGB") for p in paths], return_tensors="pt"
        )
        parts = inputs["pixel_values"].split(20)
        return F.normalize(torch.cat([self.model.vision_model(p).pooler_output for p in parts]))

    def texts(self, texts: list[str]) -> Tensor:
        """Return a unit vector for each text."""
        inputs = self.processor(
            text=texts, padding="max_length", truncation=True, return_tensors="pt"
        )
        parts = inputs["input_ids"].split(50)
        return F.normalize(torch.cat([self.model.text_model(p).pooler_output for p in parts]))

    def zeroshot(self, rows: Rows) -> dict[str, Tensor]:
        """Return, for top-1 and top-5, whether each image is classified rightly."""
        names = sorted({name for _, name in rows})
        prompts = self.texts([template.format(name) for name in names for template in TEMPLATES])
        classes = F.normalize(prompts.view(len(names), len(TEMPLATES), -1).mean(1))
        order = (self.images([path for path, _ in rows]) @ classes.T).argsort(descending=True)
        right = order == torch.tensor([names.index(name) for _, name in rows])[:, None]
        return {f"top{k}": right[:, :k].any(1) for k in (1, 5)}

    def retrieval(self, rows: Rows) -> dict[str, Tensor]:
        """Return, for each direction and depth, whether each query finds a right answer."""
        paths = sorted({path for path, _ in rows})
        scores = self.texts([caption for _, caption in rows]) @ self.images(paths).T
        right = torch.tensor([[owner == path for path in paths] for owner, _ in rows])
        ways = {"text_to_image": (scores, right), "image_to_text": (scores.T, right.T)}
        return {
            f"{way}_r{k}": truth.gather(1, values.topk(k).indices).any(1)
            for way, (values, truth) in ways.items()
            for k in (1, 5, 10)
        }


def ours(task: str, rows: Rows, column: str, **options: Any) -> dict[str, float]:
    """Return vlp's metrics for the same images and texts."""
    with tempfile.TemporaryDirectory() as folder:
        with (table := Path(folder, "rows.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", column), *rows])
        return evaluate(task, f"hf:{MODEL}", table, no_cache=True, **options).metrics


@torch.no_grad()
def compare(options: argparse.Namespace) -> None:
    """Print both counts of right answers, and raise an error if they differ by more than one."""
    root = options.folder.absolute()
    folders = sorted((root / "cifar10/test").iterdir())
    labelled = [(path, folder.name) for folder in folders for path in sorted(folder.iterdir())[:20]]
    lines = (root / "flickr8k/dev.token.txt").read_text("utf-8").splitlines()[:500]
    captioned = [
        (root / "flickr8k/images" / line.partition("#")[0], line.partition("\t")[2])
        for line in lines
    ]
    scores = ours("zeroshot", labelled, "label", templates=TEMPLATES)
    scores |= ours("retrieval", captioned, "caption")
    plain = Plain()
    hits = plain.zeroshot(labelled) | plain.retrieval(captioned)
    counts = {
        name: (round(scores[name] * len(h)), int(h.sum()), len(h)) for name, h in hits.items()
    }
    rows = [[name, *map(str, row)] for name, row in counts.items()]
    print(tables.markdown([["right answers", "vlp", "transformers", "of"], *rows]), end="")
    if any(abs(by_vlp - by_transformers) > 1 for by_vlp, by_transformers, _ in counts.values()):
        raise VlpError("A score differs by more than one sample.")


if __name__ == "__main__":
    parser = script_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    sys.exit(run_script(parser, compare))
