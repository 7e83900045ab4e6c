"""Whole commands that use a model, from their start to their result, with nothing cached."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
import workloads
from measure import Row, Settings, from_turns, seconds
from safetensors.torch import save_file
from same_work import TOLERANCE

import vlp

DINOV2 = "facebook/dinov2-small"
_VLP = [sys.executable, "-m", "vlp"]
_PEER = [sys.executable, Path(__file__).with_name("peer_use.py")]


def _race(
    settings: Settings, name: str, against: str, images: int, *commands: Sequence[object]
) -> Row:
    """Run our command and the peer's in turns. The last output of ours stays in `output.json`."""

    def timed(command: Sequence[object], output: str) -> float:
        environment = os.environ | {"VLP_CACHE": str(workloads.new_folder(settings))}
        words = list(map(str, command))
        with (settings.scratch / output).open("w") as file:
            return seconds(lambda: subprocess.run(words, check=True, env=environment, stdout=file))

    ours, peer = commands
    turns = range(1 if settings.quick else 3)
    times = [(timed(ours, "output.json"), timed(peer, "output.txt")) for _ in turns]
    return from_turns(name, against, images, *zip(*times, strict=True))


def _checked(row: Row, ours: np.ndarray, theirs: np.ndarray) -> Row:
    gap = float(np.abs(ours - theirs).max())
    if not gap <= TOLERANCE:
        raise RuntimeError(f"{row.name}'s results differ from its peer's by {gap}.")
    return replace(row, details={"largest_gap": gap})


def _linked(folder: Path, photos: Sequence[Path]) -> list[Path]:
    folder.mkdir(exist_ok=True)
    links = [folder / f"{number:05d}.jpg" for number in range(len(photos))]
    for link, photo in zip(links, photos, strict=True):
        link.symlink_to(photo.absolute())
    return links


def embed(settings: Settings) -> list[Row]:
    """Time COCO's photos to DINOv2-small's features. A photo that comes again is encoded again."""
    photos = sorted(settings.needs("coco").glob("*/*.jpg"))
    folder = workloads.new_folder(settings)
    count = len(_linked(folder / "photos", photos[:32] if settings.quick else photos * 3))
    vlp.load(f"hf:{DINOV2}", "cpu")  # The download is no part of either side's time.
    ours = [*_VLP, "embed", f"hf:{DINOV2}", folder / "photos", "--out", folder / "ours.npy"]
    peer = [*_PEER, "embed", DINOV2, folder / "photos", folder / "peer.npy"]
    row = _race(settings, "embed", "transformers", count, ours, peer)
    return [_checked(row, np.load(folder / "ours.npy"), np.load(folder / "peer.npy"))]


def zeroshot(settings: Settings) -> list[Row]:
    """Time CLIP's ViT-B/32 on 500 images and 800 prompts, which is ImageNet's proportion.

    The weights are random, since they change no time.
    """
    classes = sorted((settings.needs("cifar10") / "test").iterdir())[
        : 2 if settings.quick else None
    ]
    model, data, paths = workloads.new_folder(settings), workloads.new_folder(settings), []
    for each in classes:
        paths += _linked(data / each.name, sorted(each.iterdir())[:50])
    config = open_clip.get_model_config("ViT-B-32")
    (model / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), model / "open_clip_model.safetensors")
    name = f"local-dir:{model}"
    ours = [*_VLP, "eval", "zeroshot", f"open_clip:{name}", data, "--precision", "fp32", "--json"]
    peer = [*_PEER, "zeroshot", name, data, model / "peer.npy"]
    row = _race(settings, "zeroshot", "CLIP_benchmark", len(paths), ours, peer)

    cosines, loaded = np.load(model / "peer.npy"), vlp.load(f"open_clip:{name}")
    prompts = [[t(each.name) for t in open_clip.OPENAI_IMAGENET_TEMPLATES] for each in classes]
    columns = F.normalize(torch.stack([loaded.encode_texts(texts).mean(0) for texts in prompts]))
    row = _checked(row, (loaded.encode_images(paths[::10]) @ columns.T).numpy(), cosines[::10])
    top1 = {
        "top1": json.loads((settings.scratch / "output.json").read_text())["metrics"]["top1"],
        "peer_top1": float((cosines.argmax(1) == np.arange(len(paths)) // 50).mean()),
    }
    # Only an image whose two best classes nearly tie may be counted otherwise by the command.
    best = np.sort(cosines, 1)
    near_ties = (best[:, -1] - best[:, -2] <= 2 * row.details["largest_gap"]).sum()
    if round(abs(top1["top1"] - top1["peer_top1"]) * len(paths)) > near_ties:
        raise RuntimeError(f"zeroshot's score differs from its peer's: {top1}.")
    return [replace(row, details=row.details | top1)]


ROWS = {"embed": embed, "zeroshot": zeroshot}
