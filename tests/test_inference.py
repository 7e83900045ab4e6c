import json
import random
import shutil
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import vlp
from tests.support import pretrained
from tests.support.data import edited
from tests.support.running import refused, run, train, weights
from vlp.cli import build_parser
from vlp.cli.parsing import load_model
from vlp.export import export
from vlp.models.network import Network
from vlp.text import tokenizer


@pytest.fixture
def paths(shards):
    return sorted((shards.parent / "images").iterdir())[:70]


def test_a_model_folder_alone_gives_float32_rows(lit, paths, tmp_path):
    model = vlp.load(shutil.copytree(lit / "model", tmp_path / "moved"))
    images, texts = model.encode_images(paths), model.encode_texts(["a red ring", "", "x " * 99])
    assert (images.shape, texts.shape) == ((70, 32), (3, 32))
    assert images.dtype == texts.dtype == torch.float32
    assert not images.requires_grad
    torch.testing.assert_close(torch.cat([images, texts]).norm(dim=1), torch.ones(73))
    torch.testing.assert_close(model.encode_images([Image.open(p) for p in paths]), images)
    torch.testing.assert_close(model.encode_images(str(paths[3])), images[3:4])
    torch.testing.assert_close(model.score(paths, "a red ring"), images @ texts[:1].T)
    assert model.encode_images([]).shape == model.encode_texts([]).shape == (0, 32)


def test_in_bf16_the_rows_are_close_and_still_float32(lit, paths):
    model = vlp.load(lit, "cpu")

    def rows():
        return [model.image_features(paths[:4]), model.encode_texts(["a red ring", "a star"])]

    exact = rows()
    with model.in_precision("bf16"):
        rounded = rows()
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0)
    assert not any(map(torch.equal, rounded, exact))


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", ["full", "seen"])
def test_the_heads_score_is_the_published_formula(vocabulary, shards, paths, tmp_path):
    overrides = ["train.steps=3", f"objective.vocabulary={vocabulary}", "objective.prior_bias=true"]
    train("tiny/superclass", shards, tmp_path, *overrides)
    model, stored = vlp.load(tmp_path), {k: v.double() for k, v in weights(tmp_path).items()}
    texts = ["a red star", "blue blue circle zebra", "dark picture"]

    x = F.layer_norm(
        model.encode_images(paths).double(),
        [64],
        stored["head.norm.weight"],
        stored["head.norm.bias"],
    )
    log_p = (x @ stored["head.weight"].T + stored["head.bias"]).log_softmax(1)
    column = {int(t): c for c, t in enumerate(stored.get("head.vocabulary.ids", range(49_408)))}
    frequency = stored["head.idf.frequency"]
    idf = ((stored["head.idf.captions"] + 1) / (frequency + 1)).log()
    prior = frequency * idf / (frequency * idf).sum()
    expected = torch.zeros(len(paths), 3, dtype=torch.float64)
    for index, ids in enumerate(tokenizer.encode(texts)):
        seen = [token for token in set(ids) if frequency[token] > 0 and idf[token] > 0]
        for token in seen:
            share = idf[token] / idf[seen].sum()
            expected[:, index] += share * (log_p[:, column[token]] - prior[token].log())
    torch.testing.assert_close(model.score(paths, texts).double(), expected, atol=1e-4, rtol=0)
    with pytest.raises(vlp.InputError, match="no text encoder"):
        model.encode_texts(texts)


def test_a_bad_image_is_named(tower, tmp_path):
    (tmp_path / "note.jpg").write_text("not a picture")
    with pytest.raises(vlp.InputError, match=r"note\.jpg cannot be used"):
        vlp.load(tower).encode_images([tmp_path / "note.jpg"])


def test_a_damaged_or_newer_model_is_refused(tower, tmp_path):
    folder = shutil.copytree(tower / "model", tmp_path / "model")
    config = edited(folder / "config.json")
    for changed, cause in [({"version": 99}, "Upgrade vlp"), ({"head": None}, "left over: head")]:
        (folder / "config.json").write_text(json.dumps(config | changed))
        with pytest.raises(vlp.InputError, match=cause):
            vlp.load(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(vlp.InputError, match="damaged"):
        vlp.load(folder)


@pytest.mark.slow
def test_inference_does_not_import_deepspeed(lit):
    use = f"import sys, vlp; vlp.load({str(lit)!r}).encode_texts('a')"
    code = f"{use}; print('deepspeed' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"


@pytest.mark.slow
def test_an_asl_head_that_sees_nothing_prefers_no_text(shards, paths, tmp_path):
    blind = "objective={loss: asl, vocabulary: seen, prior_bias: true, head_init: 0, idf: 'off'}"
    train("tiny/superclass", shards, tmp_path, blind, "optimizer.lr=1e-9", "engine.name=torch")
    scores = vlp.load(tmp_path).score(paths[:1], ["a", "red", "picture"])
    assert scores.abs().max() < 0.25


def test_a_device_is_a_name_with_a_number_or_a_torch_device(tower, monkeypatch):
    assert vlp.load(tower, torch.device("cpu")).device == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(Network, "to", lambda network, _: network)
    second = torch.device("cuda", 1)
    assert vlp.load(tower, "cuda:1").device == vlp.load(tower, second).device == second
    words = ["embed", str(tower), "DATA", "--out", "a.npy", "--device"]
    assert load_model(build_parser().parse([*words, "cuda:1"])).device == second
    assert "cuda:N" in refused(*words, "cuda:one")
    # The device is checked first, since a model may take long to download.
    with pytest.raises(vlp.InputError, match="2 GPUs are numbered from 0"):
        vlp.load("nowhere", "cuda:2")


@pytest.fixture
def generators_stay(monkeypatch):
    """Fails if the block moves a global generator. A GPU's is seen by the calls that seed it."""

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    @contextmanager
    def checked():
        before, seeds = states(), []
        for name in ("manual_seed", "manual_seed_all"):
            monkeypatch.setattr(torch.cuda, name, seeds.append)
        yield
        assert not seeds
        assert states() == before

    return checked


@pytest.mark.parametrize("kind", ["timm", "open_clip", "transformers", "folder"])
def test_loading_leaves_the_callers_generators(kind, tower, tmp_path, monkeypatch, generators_stay):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **a: create(name, **a))
    name = {
        "timm": lambda _: "timm:test_vit",
        "open_clip": pretrained.open_clip_clip,
        "transformers": pretrained.clip,
        "folder": lambda _: tower,
    }[kind](tmp_path)
    with generators_stay():
        first = vlp.load(name, "cpu")
    torch.rand(1)
    assert vlp.load(name, "cpu").network.digest() == first.network.digest()


def test_an_export_leaves_the_callers_generators(tower, tmp_path, generators_stay):
    with generators_stay():
        export(vlp.load(tower, "cpu"), "timm", tmp_path / "out")


@pytest.mark.gpu
def test_loading_leaves_a_gpus_generator(tmp_path):
    name = pretrained.open_clip_clip(tmp_path)
    torch.cuda.manual_seed_all(7)
    before = torch.cuda.get_rng_state_all()
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    assert vlp.load(name, last).encode_texts("a dog").isfinite().all()
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), before)
