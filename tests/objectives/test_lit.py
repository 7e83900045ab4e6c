import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file

import vlp
from tests.support import caption_formulas as formulas
from tests.support import pretrained
from tests.support.data import shard_of, squares
from tests.support.running import losses, quick, quick_words, refused, standing_still, weights
from vlp.data.features.image_cache import FeatureCache

CAPTIONS = ["a red dog", "blue", "a picture of green, of red", "dog of dog"]
RESNET = ["model.image=timm:resnet10t", "model.image.args={channels: [8, 8, 8, 8], stem_width: 8}"]


@pytest.fixture(scope="module")
def starts(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    for name, overrides in {"vit": [], "resnet": RESNET}.items():
        quick("tiny/superclass", shards, folder / name, "objective.vocabulary=seen", *overrides)
    return folder


@pytest.fixture
def shard(tmp_path):
    return shard_of(tmp_path / "a.tar", CAPTIONS)


def on(tower):
    return [f"init_from={tower}", "objective.vocabulary=seen"]


@pytest.mark.parametrize(
    ("loss", "formula", "numbers"),
    [("clip", formulas.clip, [1 / 0.07]), ("siglip", formulas.siglip, [10, -10])],
)
def test_either_loss_is_its_formula_on_the_locked_features(
    starts, shard, tmp_path, loss, formula, numbers
):
    switches = [*on(starts / "resnet"), f"objective.loss={loss}"]
    line = standing_still("tiny/lit", shard, tmp_path, 4, *switches)
    features = vlp.load(starts / "resnet", "cpu").image_features(squares(4))
    images = F.normalize(features @ weights(tmp_path)["joint.projection.weight"].T)
    expected = formula(images, vlp.load(tmp_path, "cpu").encode_texts(CAPTIONS), *numbers)
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tower", "switches", "unlocked"),
    [
        ("resnet", [], []),
        ("resnet", ["objective.fresh_crops=true", "train.micro_batch_size=4"], []),
        ("resnet", ["objective.unlocked_groups=2"], ["layer4."]),
        ("resnet", ["objective.unlocked_groups=3"], ["layer3.", "layer4."]),
        ("vit", ["objective.unlocked_groups=2"], ["transformer.resblocks.1.", "ln_post."]),
        ("vit", ["objective.unlocked_groups=3"], ["transformer.", "ln_post."]),
        ("vit", ["objective.unlocked_groups=4"], [""]),
    ],
)
def test_locked_weights_and_statistics_never_move(
    starts, shard, tmp_path, tower, switches, unlocked
):
    quick("tiny/lit", shard, tmp_path, *on(starts / tower), *switches)
    before, after = weights(starts / tower), weights(tmp_path)
    names = [name for name in before if name.startswith("image.")]
    assert any("running_var" in name for name in names) == (tower == "resnet")
    moved = {name for name in names if not torch.equal(before[name], after[name])}
    prefixes = tuple(f"image.tower.net.{each}" for each in unlocked)
    assert moved == {name for name in names if name.startswith(prefixes)}


def test_with_no_group_unlocked_the_text_maps_to_the_towers_own_features(starts, shard, tmp_path):
    quick("tiny/lit", shard, tmp_path, *on(starts / "vit"), "objective.unlocked_groups=0")
    features = vlp.load(starts / "vit").image_features(squares(2))
    torch.testing.assert_close(vlp.load(tmp_path).encode_images(squares(2)), F.normalize(features))
    assert vlp.load(tmp_path).encode_texts(["dog"]).shape == (1, 64)


def test_cached_views_are_those_that_a_run_without_the_cache_sees(
    starts, shard, tmp_path, fresh_cache, monkeypatch
):
    switches = [*on(starts / "vit"), "data.crop_area=[0.2,0.5]", "train.steps=4"]
    quick("tiny/lit", shard, tmp_path / "one", *switches)
    quick("tiny/lit", shard, tmp_path / "three", *switches, "objective.cached_views=3")
    stored = [load_file(path)["values"] for path in fresh_cache.glob("features/*/*.safetensors")]
    assert len(np.unique(np.concatenate(stored), axis=0)) == 4 * len(stored) == 12
    monkeypatch.setattr(FeatureCache, "bytes_free", lambda _: -1)
    quick("tiny/lit", shard, tmp_path / "plain", *switches, "objective.cached_views=3")
    np.testing.assert_allclose(losses(tmp_path / "three"), losses(tmp_path / "plain"), rtol=1e-4)
    assert losses(tmp_path / "three")[0] != pytest.approx(losses(tmp_path / "one")[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "distilbert", "t5"])
def test_a_transformers_text_tower_gives_the_mean_of_its_tokens(starts, shard, tmp_path, family):
    name = pretrained.text_encoder(tmp_path / "text", family)
    switches = [*on(starts / "vit"), f"model.text={name}"]
    standing_still("tiny/lit", shard, tmp_path / "still", 4, *switches)
    peer = hf.AutoModel.from_pretrained(name[3:])
    peer, encode = (
        peer.encoder if family == "t5" else peer,
        hf.AutoTokenizer.from_pretrained(name[3:]),
    )
    means = [peer(encode(text, return_tensors="pt").input_ids)[0].mean(1) for text in CAPTIONS]
    before = weights(tmp_path / "still")
    expected = F.normalize(torch.cat(means) @ before["joint.text.text_projection.weight"].T)
    found = vlp.load(tmp_path / "still", "cpu").encode_texts(CAPTIONS)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)

    quick("tiny/lit", shard, tmp_path / "run", *switches, "objective.unlocked_text_groups=0")
    after = weights(tmp_path / "run")
    moved = {
        k for k in after if "joint.text." in k and not after[k].allclose(before[k], atol=1e-12)
    }
    assert moved == {"joint.text.text_projection.weight"}


def test_a_context_beyond_the_text_towers_positions_is_refused(starts, shard, tmp_path):
    name = pretrained.text_encoder(tmp_path / "text", "roberta")
    words = quick_words(
        "tiny/lit", shard, tmp_path / "run", *on(starts / "vit"), f"model.text={name}"
    )
    assert "has 78 positions" in refused("train", *words, "model.text.context_length=79")


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        (["objective.cached_views=2", "objective.fresh_crops=true"], "needs fresh_crops=false"),
        (["data.grey_share=0.5"], "objective.fresh_crops=true"),
        (["objective.unlocked_text_groups=1"], "would lock random weights"),
        (
            ["objective.name=clip", "init_from=null", *RESNET, "objective.unlocked_groups=2"],
            "random",
        ),
        (["model.text=bert"], "write hf:bert"),
        (["model.text=hf:/nowhere"], "Cannot load the tokenizer"),
    ],
)
def test_bad_switches_are_refused(starts, shard, tmp_path, switches, cause):
    words = quick_words("tiny/lit", shard, tmp_path / "run", *on(starts / "vit"))
    assert cause in refused("train", *words, *switches)
    assert not (tmp_path / "run").exists()
