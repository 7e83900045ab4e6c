"""The towers and the shards that both sides get, in each side's own words."""

import csv
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import Settings
from peer_packages import peer_environment
from PIL import Image
from turns import Side

from vlp.data.build.build import BuildOptions, build_shards
from vlp.utils.parallel import cores

ON_GPU = torch.cuda.is_available()
# A CPU's cores are all taken by the step, and the peers are fastest with no worker.
WORKERS = min(12, cores() - 1) if ON_GPU else 0
STEPS_IN_A_LINE = 10 if ON_GPU else 1  # a line waits for the device
COMPILED = ["--torchcompile"] if ON_GPU else []  # a CPU gains nothing from it
ENDLESS = 100_000  # steps
# The published settings of both methods.
LR, BETAS, EPS, DECAY, WARM_UP = 5e-4, (0.9, 0.98), 1e-6, 0.2, 0.016


@dataclass(frozen=True)
class Towers:
    width: int
    layers: int
    patch: int
    size: int
    text_width: int
    text_layers: int
    batch: int
    accumulation: int = 1  # A step takes so many batches.

    @property
    def step_samples(self) -> int:
        return self.batch * self.accumulation

    def open_clip(self) -> dict[str, Any]:
        vision = {"width": self.width, "layers": self.layers, "patch_size": self.patch}
        text = {"width": self.text_width, "layers": self.text_layers}
        return {
            "embed_dim": self.text_width,
            "vision_cfg": vision | {"image_size": self.size},
            "text_cfg": text | {"heads": self.text_width // 64},
        }

    def recipe(self, objective: str, shards: Path) -> dict[str, Any]:
        config = self.open_clip()
        size, tower = config["vision_cfg"].pop("image_size"), "open_clip:ViT-B-16"
        image = {"name": tower, "args": config["vision_cfg"], "size": size}
        recipe: dict[str, Any] = {
            "data": {"train": str(shards), "workers": WORKERS},
            "model": {"image": image, "text": config["text_cfg"]},
            "objective": {"name": objective, "embed_dim": config["embed_dim"]},
            "optimizer": dict(lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY, warmup=WARM_UP),  # noqa: C408
            "train": {"steps": ENDLESS, "batch_size": self.step_samples, "checkpoint_every": None},
        }
        recipe["train"] |= {"log_every": STEPS_IN_A_LINE, "micro_batch_size": self.batch}
        if objective == "superclass":
            image["pooling"], recipe["objective"] = "mean", {"name": objective, "markers": True}
        elif objective == "lit":
            recipe["init_from"] = image.pop("name")
        return recipe


SMALL = Towers(width=192, layers=6, patch=8, size=64, text_width=192, text_layers=4, batch=128)
B16 = Towers(width=768, layers=12, patch=16, size=224, text_width=512, text_layers=12, batch=256)


def new_folder(settings: Settings) -> Path:
    return Path(tempfile.mkdtemp(dir=settings.scratch))


def recipe_folder(settings: Settings, recipe: dict[str, Any]) -> Path:
    """A new folder with `recipe.yaml`, whose run goes into `run` beside it."""
    folder = new_folder(settings)
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"run_dir": str(folder / "run")}))
    return folder


def ours(settings: Settings, recipe: dict[str, Any]) -> Side:
    """`vlp train`, with a cache that is empty."""
    folder = recipe_folder(settings, recipe)
    command = [sys.executable, "-m", "vlp", "train", folder / "recipe.yaml"]
    log, cache = folder / "run" / "metrics.jsonl", {"VLP_CACHE": str(folder / "cache")}
    return Side(command, folder / "output.txt", '"loss"', log, cache)


def peer(settings: Settings, role: str, towers: Towers, shards: Path, *flags: object) -> Side:
    """One of `peer.py`'s roles, on open_clip's own flags."""
    folder = new_folder(settings)
    (folder / "towers.json").write_text(json.dumps(towers.open_clip()))
    values = {
        "model": "towers",
        "train-data": "::".join(map(str, sorted(shards.glob("*.tar")))),
        "dataset-type": "webdataset",
        "train-num-samples": ENDLESS * towers.step_samples,
        "batch-size": towers.batch,
        "accum-freq": towers.accumulation,
        "workers": WORKERS,
        "precision": "amp_bf16" if ON_GPU else "fp32",
        "device": "cuda" if ON_GPU else "cpu",
        "opt-kwargs": "fused=True",
        "epochs": 1,
        "warmup": round(WARM_UP * ENDLESS),
        "log-every-n-steps": STEPS_IN_A_LINE,
        "log-metric-every-n-steps": STEPS_IN_A_LINE,
        "logs": folder,
    } | {"lr": LR, "beta1": BETAS[0], "beta2": BETAS[1], "eps": EPS, "wd": DECAY}
    words = [word for name, value in values.items() for word in (f"--{name}", value)]
    words += ["--dataset-resampled", *flags]
    command = [sys.executable, Path(__file__).with_name("peer.py"), role, folder, *words]
    # While its shuffle buffer fills it reads two samples for each that it gives, so that is small.
    shuffle = {f"OPENCLIP_WDS_SAMPLE_SHUFFLE_{key}": "64" for key in ("SIZE", "INITIAL")}
    return Side(command, folder / "output.txt", "Train Epoch", None, peer_environment() | shuffle)


def shards_of(settings: Settings, name: str, pairs: list[tuple[Path, str]], **options: Any) -> Path:
    """An image that comes twice is stored twice. Each has one caption, all that the peer reads."""
    folder = settings.scratch / name
    if not folder.exists():
        folder.mkdir()
        with (folder / "pairs.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", "caption"])
            for number, (image, caption) in enumerate(pairs):
                os.symlink(image.absolute(), folder / f"{number}.jpg")
                table.writerow([f"{number}.jpg", caption])
        build_shards(str(folder / "pairs.csv"), folder / "shards", BuildOptions(**options))
    return folder / "shards"


def flickr(settings: Settings, count: int, **options: Any) -> Path:
    folder = settings.needs("flickr8k")
    lines = [line.split("\t") for line in (folder / "train.token.txt").read_text().splitlines()]
    firsts = [(folder / "images" / name[:-2], text) for name, text in lines if name.endswith("#0")]
    return shards_of(settings, f"flickr-{count}-{options}", firsts[:count], **options)


def coco(settings: Settings, shorter_side: int | None) -> Path:
    """COCO's photos with their captions, as they are or as img2dataset stores them by default."""
    folder, pairs, smaller = settings.needs("coco"), [], new_folder(settings)
    photos = {path.name: path for path in folder.glob("*/*.jpg")}
    for annotations in sorted(folder.rglob("captions*.json")):
        told = json.loads(annotations.read_text())
        captions = {each["image_id"]: each["caption"] for each in told["annotations"]}
        pairs += [(photos[each["file_name"]], captions[each["id"]]) for each in told["images"]]
    for index, (path, caption) in enumerate(pairs if shorter_side else []):
        image = Image.open(path).convert("RGB")
        width, height = (round(n * (shorter_side or 0) / min(image.size)) for n in image.size)
        pairs[index] = smaller / path.name, caption
        image.resize((width, height), Image.Resampling.BICUBIC).save(pairs[index][0], quality=95)
    return shards_of(settings, f"coco-{shorter_side}", pairs * 10)


def drawn(settings: Settings) -> Path:
    """Where there are no photos: 341 x 256 noise whose JPEGs are about as large as theirs."""
    folder, generator, pairs = new_folder(settings), np.random.default_rng(0), []
    words = ["a", "dog", "on", "the", "red", "beach", "two", "men", "ride", "through", "snow"]
    for number in range(200):
        coarse = Image.fromarray(generator.integers(0, 256, (64, 85, 3), np.uint8))
        pairs.append((folder / f"{number}.jpg", " ".join(generator.choice(words, 12))))
        coarse.resize((341, 256), Image.Resampling.BICUBIC).save(pairs[-1][0], quality=90)
    return shards_of(settings, "drawn", pairs * 10)
