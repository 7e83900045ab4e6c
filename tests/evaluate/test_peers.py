"""Whole evaluations against other people's code."""

import json

import open_clip
import pytest
import torch
import torch.nn.functional as F
from clip_benchmark.metrics import zeroshot_classification, zeroshot_retrieval
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from tests.support.data import write
from tests.support.running import vlp

TEMPLATES = ["a photo of a {c}.", "{c} on a plain ground"]


@pytest.fixture(scope="module")
def random_clip(tmp_path_factory):
    config = {
        "embed_dim": 32,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8},
        "text_cfg": {"width": 32, "heads": 2, "layers": 2},
    }
    folder = tmp_path_factory.mktemp("clip")
    write(folder / "open_clip_config.json", json.dumps({"model_cfg": config}))
    torch.manual_seed(3)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    return f"open_clip:local-dir:{folder}", model.eval(), preprocess, open_clip.SimpleTokenizer()


def test_zeroshot_agrees_with_clip_benchmark(random_clip, pool):
    name, model, preprocess, tokenizer = random_clip
    data = ImageFolder(pool, preprocess)
    names = [each.replace("_", " ") for each in data.classes]
    columns = zeroshot_classification.zero_shot_classifier(
        model, tokenizer, names, TEMPLATES, "cpu", False
    )
    # Its `evaluate` turns an array into a float in a way that NumPy 2.4 refuses.
    logits, truth = zeroshot_classification.run_classification(
        model, columns, DataLoader(data, 50), "cpu", False
    )
    found = vlp("eval", "zeroshot", name, pool, "--template", *TEMPLATES)
    assert len(set(logits.argmax(1).tolist())) > 1
    right = F.one_hot(truth).T.float() @ (logits.argmax(1) == truth).float()
    assert list(found["per_class"].values()) == pytest.approx((right / 25).tolist())


def test_retrieval_agrees_with_clip_benchmark(random_clip, shards, tmp_path):
    name, model, preprocess, tokenizer = random_clip
    paths = sorted((shards.parent / "images").iterdir())[:25]
    captions = [[f"picture {number}", f"{number} things in a row"] for number in range(25)]
    rows = (f"{path},{text}\n" for path, own in zip(paths, captions, strict=True) for text in own)
    data = write(tmp_path / "pairs.csv", "image,caption\n" + "".join(rows))
    batches = [(torch.stack([preprocess(Image.open(path)) for path in paths]), captions)]
    peer = zeroshot_retrieval.evaluate(model, batches, tokenizer, "cpu", False, [1, 5, 10])
    found = vlp("eval", "retrieval", name, data)["metrics"]
    for k in (1, 5, 10):
        assert found[f"text_to_image_r{k}"] == pytest.approx(peer[f"image_retrieval_recall@{k}"])
        assert found[f"image_to_text_r{k}"] == pytest.approx(peer[f"text_retrieval_recall@{k}"])
