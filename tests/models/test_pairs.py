"""A published pair of towers gives its library's own outputs, and any contrastive head goes on."""

import math
import shutil
from functools import cache
from typing import NamedTuple

import open_clip
import pytest
import torch
import transformers as hf

import vlp
from tests.support import caption_formulas as formulas
from tests.support import pretrained
from tests.support.data import shard_of, squares
from tests.support.many_runs import train_until
from tests.support.running import (
    assert_identical,
    logged,
    quick,
    quick_words,
    refused,
    standing_still,
    weights,
)
from vlp.export import export

KINDS = ["clip", "siglip", "open_clip_clip", "open_clip_siglip"]
TEXTS = ["A red dog!", "blue", "a picture_of  green, of red", "so long " * 30, "b", "dog of dog"]
PICTURES = squares(len(TEXTS))


class Pair(NamedTuple):
    name: str
    images: torch.Tensor
    texts: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor | None


@torch.no_grad()
def librarys_own(name):
    library, _, folder = name.partition(":")
    if library == "hf":
        net = hf.AutoModel.from_pretrained(folder)
        padded = {"padding": "max_length", "truncation": True, "max_length": 24}
        ids = hf.AutoTokenizer.from_pretrained(folder)(TEXTS, return_tensors="pt", **padded)
        pixels = hf.AutoImageProcessor.from_pretrained(folder)(PICTURES, return_tensors="pt")
        output = net(**ids, **pixels)
        vectors = output.image_embeds, output.text_embeds
    else:
        net, _, preprocess = open_clip.create_model_and_transforms(folder)
        pixels = torch.stack([preprocess(picture) for picture in PICTURES])
        vectors = net.eval()(pixels, open_clip.get_tokenizer(folder)(TEXTS))[:2]
    return Pair(name, *vectors, net.logit_scale.exp(), getattr(net, "logit_bias", None))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return cache(
        lambda kind: librarys_own(getattr(pretrained, kind)(tmp_path_factory.mktemp(kind)))
    )


@pytest.fixture
def shard(tmp_path):
    return shard_of(tmp_path / "a.tar", TEXTS)


def starting_from(name):
    return [f"init_from={name}", "model.image.pooling=null"]


def assert_same_vectors(model, pair):
    model = vlp.load(model, "cpu")
    found = model.encode_images(PICTURES), model.encode_texts(TEXTS)
    torch.testing.assert_close(found, (pair.images, pair.texts), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_loads_with_its_librarys_outputs(pair, kind):
    assert_same_vectors(pair(kind).name, pair(kind))


def test_a_sentencepiece_tokenizer_goes_into_an_export(pair, tmp_path):
    export(pair("siglip").name, "transformers", tmp_path)
    assert_same_vectors(pair("siglip").name, librarys_own(f"hf:{tmp_path}"))


@pytest.mark.slow
@pytest.mark.parametrize("head", ["clip", "siglip", "superclip"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_head_starts_at_the_pairs_own_loss(pair, kind, head, shard, tmp_path):
    name, images, texts, scale, bias = start = pair(kind)
    line = standing_still(f"tiny/{head}", shard, tmp_path / "run", 6, *starting_from(name))
    if head != "siglip":
        expected = formulas.clip(images.double(), texts.double(), scale)
    else:  # CLIP has no bias, so both numbers start anew
        numbers = (10, -10) if bias is None else (scale, bias.detach())
        expected = formulas.siglip(images.double(), texts.double(), *numbers)
    assert line.get("loss/contrastive", line["loss"]) == pytest.approx(expected.item(), rel=1e-3)
    assert line["captions_cut"] >= 1
    assert_same_vectors(tmp_path / "run", start)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_last_blocks_move_and_a_resume_needs_the_pair_no_more(kind, shard, tmp_path):
    start = starting_from(getattr(pretrained, kind)(tmp_path / "pair"))
    standing_still("tiny/siglip", shard, tmp_path / "before", 6, *start)
    locks = ["objective.unlocked_groups=2", "objective.unlocked_text_groups=2"]
    settings = [*start, *locks, "train.steps=3", "train.activation_checkpointing=true"]
    quick("tiny/siglip", shard, tmp_path / "whole", *settings)
    train_until([*quick_words("tiny/siglip", shard, tmp_path / "run", *settings), "stop_at=2"])
    shutil.rmtree(tmp_path / "pair")
    quick("tiny/siglip", shard, tmp_path / "run", *settings)
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert vlp.load(tmp_path / "run").score(PICTURES, TEXTS).shape == (6, 6)

    before, after = weights(tmp_path / "before"), weights(tmp_path / "run")
    moved = {name for name in after if not torch.allclose(before[name], after[name], atol=1e-12)}
    assert not [name for name in moved if "embed" in name]
    for tower in ("image.", "joint.text."):
        blocks = {
            name: int(number)
            for name in after
            for number in filter(str.isdecimal, name.split("."))
            if name.startswith(tower)
        }
        assert {blocks[name] for name in moved if name in blocks} == {max(blocks.values())}


def test_clips_ceiling_does_not_pull_down_a_published_scale(pair, shard, tmp_path):
    quick("tiny/clip", shard, tmp_path / "run", *starting_from(pair("siglip").name))
    assert math.log(100) < weights(tmp_path / "run")["joint.temperature.log_scale"] <= 4.75


def test_the_adapt_recipe_keeps_a_model_no_worse_than_its_start(pair, shards, tmp_path):
    overrides = [f"init_from={pair('siglip').name}", f"eval.data={shards}", "eval.every=1"]
    found = quick("adapt/siglip", shards, tmp_path, *overrides)
    scores = [line["eval/mean_recall"] for line in logged(tmp_path)]
    assert len(scores) == 3
    assert found["best"]["score"] == max(scores)


def test_a_pair_without_its_tokenizer_is_an_image_tower(shard, tmp_path, capsys):
    name = pretrained.siglip(tmp_path / "pair")
    for pattern in ("spiece.model", "tokenizer*"):
        for path in (tmp_path / "pair").glob(pattern):
            path.unlink()
    assert vlp.load(name).network.joint is None
    assert "without its text tower" in capsys.readouterr().err
    words = quick_words("adapt/siglip", shard, tmp_path / "run", f"init_from={name}", "eval=null")
    assert "would lock random weights" in refused("train", *words)


def test_two_wholly_locked_towers_are_refused(pair, shard, tmp_path):
    locks = ["objective.unlocked_groups=1", "objective.unlocked_text_groups=0"]
    words = quick_words("tiny/siglip", shard, tmp_path / "run", *starting_from(pair("siglip").name))
    assert "wholly locked" in refused("train", *words, *locks)
