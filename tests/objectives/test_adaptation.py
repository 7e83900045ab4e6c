"""LoRA, layer-wise rates, cached blocks, groups and hard negatives, in whole runs."""

import shutil

import pytest
import torch
import torch.nn.functional as F

import vlp as library
from tests.objectives.contract.runs import all_weights
from tests.support.data import edited, read_samples
from tests.support.many_runs import train_until
from tests.support.one_step import OneStep, build
from tests.support.running import (
    assert_close_losses,
    logged,
    losses,
    quick,
    quick_words,
    refused,
    standing_still,
    weights,
)
from vlp.data.features import store
from vlp.evaluate import evaluate
from vlp.models import lora
from vlp.utils import files

AS_PUBLISHED = "model.image={size: null, pooling: null}"
LAST_BLOCK = "objective={unlocked_groups: 2, unlocked_text_groups: 2}"
LORA = "objective={lora_rank: 2, text_lora_rank: 3}"


@pytest.fixture(params=["transformers", "open_clip"])
def start(request, siglip, lit):
    return (
        [f"init_from={siglip}", AS_PUBLISHED]
        if request.param == "transformers"
        else [f"init_from={lit}"]
    )


@pytest.mark.slow
def test_lora_changes_only_the_attention_by_its_rank_and_is_merged(start, shards, tmp_path):
    words = quick_words("tiny/siglip", shards, tmp_path / "run", *start, LORA, "optimizer.lr=0.05")
    train_until(words)
    before = library.load(start[0].partition("=")[2], "cpu").network.state_dict()
    after = weights(tmp_path / "run")
    changes = {n: after[n] - t for n, t in before.items() if t.ndim == 2 and not t.equal(after[n])}
    assert changes and all("attn" in name for name in changes)
    assert not [
        n for n, t in before.items() if t.ndim == 1 and len(t) > 1 and not t.equal(after[n])
    ]
    for name, change in changes.items():
        rank = torch.linalg.matrix_rank(change.double(), atol=1e-6)
        assert rank == (2 if name.startswith("image") else 3), name

    objective = build(words)
    objective.load_state_dict(all_weights(tmp_path / "run"), strict=False)
    assert lora.is_in(objective)
    unmerged = library.Model(objective.network, torch.device("cpu"))
    pictures, texts = sorted((shards.parent / "images").iterdir())[:4], ["a red star", "a ring"]
    for folder in (tmp_path / "run", next((tmp_path / "run/checkpoints").iterdir())):
        merged = library.load(folder, "cpu").score(pictures, texts)
        torch.testing.assert_close(merged, unmerged.score(pictures, texts), atol=1e-5, rtol=0)


def test_each_earlier_block_of_both_towers_has_a_lower_rate(siglip, shards, tmp_path):
    start = f"init_from={siglip}", AS_PUBLISHED, "objective.layer_decay=0.5"
    step = "train.steps=1", "optimizer={lr: 0.01, warmup: 0, weight_decay: 0, eps: 1.0e-12}"
    quick("tiny/siglip", shards, tmp_path, *start, *step)
    before, after = library.load(siglip, "cpu").network.state_dict(), weights(tmp_path)
    for tower in ("image.tower.net", "joint.text.net"):
        # Adam's first step moves a weight by its rate.
        names = (f"{tower}.encoder.layers.{n}.mlp.fc1.weight" for n in (1, 0))
        moves = [(after[name] - before[name]).abs().max().item() for name in names]
        assert moves == pytest.approx([0.005, 0.0025], rel=1e-3)


@pytest.mark.slow
def test_cached_blocks_give_the_run_that_computes_them(
    start, shards, tmp_path, monkeypatch, fresh_cache
):
    keys = [*start, LAST_BLOCK, "objective.cached_views=2", "train={steps: 6, batch_size: 64}"]
    keys += [f"eval={{data: {shards}, limit: 30, every: 3}}"]
    quick("tiny/siglip", shards, tmp_path / "cached", *keys)
    # There are two views, the evaluation's images, and for transformers' text tower the captions.
    assert len([*(fresh_cache / "features").iterdir()]) == 3 + ("hf:" in start[0])
    scored = evaluate("retrieval", tmp_path / "cached", shards, limit=30)
    assert logged(tmp_path / "cached")[-1]["eval/mean_recall"] == scored.metrics["mean_recall"]
    monkeypatch.setenv("VLP_CACHE", str(tmp_path / "full disk"))
    monkeypatch.setattr(store, "bytes_free", lambda: 0)
    quick("tiny/siglip", shards, tmp_path / "live", *keys)
    assert not [*(tmp_path / "full disk").glob("features/*/*")]
    assert_close_losses(tmp_path / "cached", tmp_path / "live")


def test_a_step_on_cached_blocks_runs_none_of_them(siglip, shards, tmp_path, fresh_cache):
    keys = f"init_from={siglip}", AS_PUBLISHED, LAST_BLOCK, "objective.cached_views=1"
    first = OneStep(quick_words("tiny/siglip", shards, tmp_path, *keys, "train.steps=100"))
    ran = []
    for name, module in first.objective.named_modules():
        if name.endswith(".mlp.fc1") and ".layers." in name:
            module.register_forward_hook(lambda *_, name=name: ran.append(name))
    first.objective(first.batch)
    assert [name.split(".layers.")[1][0] for name in ran] == ["1", "1"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["objective.lora_rank=2"], "lora_rank would lock random weights"),
        (["init_from={lit}", "objective={lora_rank: 2, unlocked_groups: 1}"], "finds no attention"),
        (["init_from={lit}", "objective.cached_views=2"], "whose first blocks are locked"),
        (["data.group_field=skus"], "no 'skus' for data.group_field. Did you mean 'sku'"),
        (["data.negatives_field=worng"], "Did you mean 'wrong'"),
        (["data.negatives_field=wrong", "objective=superclass"], "is for a contrastive loss"),
    ],
)
def test_a_key_that_cannot_work_is_refused(keys, message, catalogue, lit, tmp_path):
    keys = [key.replace("{lit}", str(lit)) for key in keys]
    assert message in refused("train", *quick_words("tiny/clip", catalogue, tmp_path, *keys))


def test_the_builds_groups_and_a_column_of_wrong_captions_reach_the_loss(catalogue, tmp_path):
    keys = "data.negatives_field=wrong", "model.image.crop_fraction=1"
    loss = standing_still("tiny/siglip", catalogue, tmp_path, 60, *keys)["loss"]
    model, samples = library.load(tmp_path, "cpu"), read_samples(catalogue)
    rows = [sample["json"] for sample in samples]
    scale, bias = model.network.joint.temperature()
    texts = [row["captions"][0] for row in rows] + [
        row["wrong"] for row in rows if row.get("wrong")
    ]
    logits = (scale * model.score([sample["jpg"] for sample in samples], texts) + bias).double()
    signs = -torch.ones_like(logits)
    signs[:, :60] = torch.tensor([[1 if a["sku"] == b["sku"] else -1 for b in rows] for a in rows])
    assert loss == pytest.approx(-F.logsigmoid(signs * logits).sum().item() / 60, rel=2e-3)


def test_a_run_from_before_groups_resumes_with_the_loss_that_it_began_with(catalogue, tmp_path):
    def words(name, *keys):
        return quick_words("tiny/siglip", catalogue, tmp_path / name, "train.steps=4", *keys)

    train_until(
        words(
            "plain",
            "objective.group_positives=false",
            "train.checkpoint_every=1",
            "train.keep_checkpoints=9",
        )
    )
    old = shutil.copytree(tmp_path / "plain", tmp_path / "old")
    (old / "config.yaml").unlink()
    shutil.rmtree(old / "model")
    for step in (2, 3, 4):
        shutil.rmtree(old / f"checkpoints/step-{step:08d}")
    state = edited(path := old / "checkpoints/step-00000001/state.json")
    del state["run"]["revision"], state["run"]["recipe"]["objective"]["group_positives"]
    files.write_json(path, state["format"], state["version"], state)
    train_until([*words("old"), "stop_at=2"])
    train_until(words("old"))
    train_until(words("new"))
    assert losses(old) == losses(tmp_path / "plain") != losses(tmp_path / "new")
