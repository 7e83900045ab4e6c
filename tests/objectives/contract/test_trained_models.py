"""Every objective's model loads, embeds, evaluates and exports as the network that was trained.

The reference is the objective itself with its last checkpoint's weights, so it does not depend on
how `model/` is written or read.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

import vlp
from tests.objectives.contract.runs import all_weights
from tests.support.data import class_folders
from tests.support.one_step import build
from vlp.evaluate import evaluate
from vlp.export import export
from vlp.objectives import OBJECTIVES
from vlp.tools import embed

pytestmark = pytest.mark.slow

# These variants leave other layers in their models.
VARIANTS = ["ocl-groups", "slotcon-batch-norm", "upernet-batch-norm"]
CLASSES = [("blue", "circle"), ("blue", "star"), ("red", "star")]
# The part of a model -> the task that reads it
TASKS = {
    "head": "retrieval",
    "joint": "retrieval",
    "captioner": "retrieval",
    "classifier": "classify",
    "segmenter": "segment",
    "detector": "detect",
    "assistant": "vqa",
    "slots": "discovery",
    "concepts": "discovery",
}


class Trained(NamedTuple):
    name: str
    folder: Path
    reference: vlp.Model


@pytest.fixture(scope="module", params=[*OBJECTIVES, *VARIANTS])
def trained(request, runs):
    folder = runs.reference(request.param)
    objective = build(runs.words(request.param, "unused"))
    # A checkpoint holds a tensor that has several names under one of them.
    assert not objective.load_state_dict(all_weights(folder), strict=False).unexpected_keys
    return Trained(request.param, folder, vlp.Model(objective.eval().network, torch.device("cpu")))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Class folders of 12 pictures each, of which every other one is held out in `test`."""
    root = tmp_path_factory.mktemp("pictures")
    for path in sorted(class_folders(root / "train", CLASSES, 12).glob("*/*"))[::2]:
        (root / "test" / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(root / "test" / path.parent.name / path.name)
    return root


def test_it_loads_with_every_trained_tensor(trained):
    loaded = vlp.load(trained.folder, "cpu").network
    expected = trained.reference.network
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert loaded.spec == expected.spec


def test_it_embeds_each_picture_as_the_trained_network_does(trained, pictures, tmp_path):
    result = embed(trained.folder, pictures / "test", tmp_path / "rows.npy", device="cpu")
    paths = [pictures / "test" / key for key in result.keys_file.read_text().splitlines()]
    expected = trained.reference.encode_images(paths)
    assert len(expected.unique(dim=0)) == 18
    torch.testing.assert_close(torch.from_numpy(np.load(result.out)), expected)


def test_its_nearest_neighbour_score_is_that_of_the_trained_features(trained, pictures):
    train, test = (sorted(pictures.glob(f"{split}/*/*")) for split in ("train", "test"))
    known, queries = (F.normalize(trained.reference.encode_images(x)) for x in (train, test))
    nearest = (queries @ known.T).argmax(1)
    right = [
        train[n].parent.name == path.parent.name for n, path in zip(nearest, test, strict=True)
    ]
    options = {"train": pictures / "train", "k": 1, "device": "cpu"}
    scores = evaluate("knn", trained.folder, pictures / "test", **options)
    assert scores.metrics["top1"] == pytest.approx(np.mean(right))


def test_each_head_scores_its_task_as_the_trained_one_does(trained, shards_for):
    parts = dict(trained.reference.network.named_children())
    assert parts.keys() - TASKS.keys() <= {"image", "projector"}, "A new part needs its task here."
    for task in {TASKS[part] for part in parts.keys() & TASKS.keys()}:
        data = shards_for("upernet" if task == "discovery" else trained.name.partition("-")[0])
        options = {"limit": 8, "no_cache": True} | ({"max_tokens": 4} if task == "vqa" else {})
        scores = evaluate(task, trained.folder, data, device="cpu", **options)
        assert scores.metrics == evaluate(task, trained.reference, data, **options).metrics != {}


def test_stock_timm_gives_the_trained_features_from_its_export(trained, pictures, tmp_path):
    export(trained.folder, "timm", tmp_path / "out", image_only=True)
    stock = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    (pixels,) = trained.reference.decoded(sorted(pictures.glob("test/*/*"))[::6])
    config = stock.pretrained_cfg
    normalised = (pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    with torch.no_grad():
        features = stock.forward_features(normalised.permute(0, 3, 1, 2))
        features = stock.forward_head(features, pre_logits=True)
    expected = trained.reference.encode_pixels([pixels])
    torch.testing.assert_close(features, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", ["clip", "siglip", "superclip", "lit", "llava"])
def test_a_model_with_a_text_side_exports_whole(case, runs, tmp_path):
    kind, text = ("transformers", "answer") if case == "llava" else ("open_clip", "text")
    result = export(runs.reference(case), kind, tmp_path / "out")
    assert result.least_cosine[text] > 0.9999
    assert result.left_out == (["head"] if case == "superclip" else [])
