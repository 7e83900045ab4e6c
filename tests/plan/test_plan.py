"""`vlp plan`, against the published recipes, other ways of counting, and worked examples."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import pretrained
from tests.support.data import write
from tests.support.fake_cuda import on_fake_cuda
from tests.support.running import refused, train_words, vlp
from vlp import load
from vlp.config import recipe_files
from vlp.models.heads.detector import Detector
from vlp.objectives import objective_class
from vlp.plan import Planner
from vlp.plan.tracing import cuda_autocast_rules
from vlp.train import run
from vlp.train.monitor.peak_tracker import PeakTracker
from vlp.train.resolve import resolve

WITH_CAPTIONS = [
    name
    for name in recipe_files.built_in()
    if name.startswith("paper/")
    and objective_class((objective := resolve(name).objective).name).reads_captions(objective)
]
B16 = "paper/superclass-b16-512m"


@cache
def planner(name):
    return Planner(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_CAPTIONS)
def test_a_published_recipe_fits_on_1_8_and_512_h100s(name):
    assert not resolve(name).train.activation_checkpointing
    for gpus in (1, 8, 512):
        found, share = planner(name).plan(gpus), resolve(name).train.batch_size // gpus
        assert found.memory_gb < 0.9 * 80
        assert found.micro_batch_size >= min(share, 100)
        assert found.pinned_memory_gb < 10


@pytest.mark.slow
def test_the_figures_of_vit_b16_by_hand():
    found = planner(B16).plan(8)
    tokens, width, blocks, vocabulary = 197, 768, 12, 49_408
    flops = 6 * (blocks * (tokens * 12 * width**2 + 2 * tokens**2 * width) + width * vocabulary)
    assert found.flops_per_sample == pytest.approx(flops, rel=0.01)
    assert found.days == pytest.approx(512e6 * flops / (8 * 989e12 * 0.3) / 86_400, rel=0.01)
    assert (found.micro_batch_size, found.micro_batches, found.zero_stage) == (256, 8, 1)
    # For each token and unit of width, a block keeps two norms' inputs in 4 bytes. In 2 bytes it
    # keeps their outputs, attention's query, key, value and output, and the MLP's 4 + 4 hidden.
    activations = 256 * blocks * tokens * width * (2 * 4 + 2 * (2 + 4 + 8))
    state = 4 * found.parameters * (2 + 5 / 8)
    decoded = 2 * 2048 * 224 * 224 * 3
    assert found.memory_gb == pytest.approx((activations + state + decoded + 3e9) / 1e9, rel=0.1)
    assert found.traffic_gb_per_s == pytest.approx(
        3 * 7 / 8 * 4 * found.parameters * found.samples_per_s / 16_384 / 1e9
    )
    assert found.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper/lit-s", "paper/superclass-convnext-t"])
def test_the_traced_forward_pass_keeps_what_a_fake_gpus_does(name, monkeypatch):
    # A fake GPU has no fused attention, so both sides get a stand-in that is as frugal.
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, v, *_, **__: q.addcmul(k, v)
    )
    more = ["init_from=paper/superclass-s16-512m"] if name == "paper/lit-s" else []
    own = Planner("paper/lit-b16-512m" if more else name, more)
    tracer = own.tracer
    objective, batch = tracer.objective, tracer.stream.batch(np.arange(16))
    with tracer._mode, cuda_autocast_rules(), objective.context.autocast(), PeakTracker() as traced:
        objective(batch)
    with on_fake_cuda(objective, np.arange(16)) as batch, PeakTracker() as on_gpu:
        objective(batch)
    assert traced.peak == pytest.approx(on_gpu.peak, rel=0.05)
    with torch.autocast("cpu"):
        assert torch.ones(2).bfloat16().softmax(0).dtype == torch.bfloat16


@pytest.mark.slow
def test_a_contrastive_head_pays_for_its_second_pass():
    clip = planner("paper/clip-b16-1b")
    accumulating, whole = clip.plan(1), clip.plan(512)
    assert (accumulating.micro_batches, whole.micro_batches) == (64, 1)
    assert accumulating.flops_per_sample / whole.flops_per_sample == pytest.approx(4 / 3, rel=0.01)


@pytest.mark.slow
def test_it_agrees_with_a_dry_run_on_the_users_data(shards):
    words = train_words("tiny/clip", shards, "unused")
    planned, tried = vlp("plan", *words, "--gpu", "cpu"), vlp("train", *words, "--dry-run")
    assert planned["parameters"] == tried["parameters"]
    assert planned["flops_per_sample"] == pytest.approx(tried["flops_per_sample"], rel=0.05)
    stored = sum(path.stat().st_size for path in shards.glob("*.tar")) / 90
    assert planned["read_mb_per_s"] == pytest.approx(planned["samples_per_s"] * stored / 1e6)


@pytest.mark.slow
def test_it_plans_from_a_run_and_from_a_published_pair(tower, lit, tmp_path):
    trained = sum(each.numel() for each in load(lit).network.parameters())
    assert vlp("plan", "tiny/lit", f"init_from={tower}")["parameters"] == trained
    published = pretrained.clip(tmp_path)
    planned = vlp("plan", "tiny/clip", f"init_from={published}", "model.image.pooling=own")
    assert planned["parameters"] == sum(p.numel() for p in load(published).network.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("command", [["plan"], ["train", "--dry-run"]])
def test_both_commands_warn(command, shards, tmp_path):
    mistakes = [
        "train.samples=512000000",
        f"eval.data={shards}/../shards/shard-000001.tar",
        f"train.mirror={write(tmp_path / 'file', '')}/mirror",
    ]
    words = train_words("tiny/clip", shards, tmp_path / "run")
    epochs, overlap, mirror = vlp(*command, *words, *mistakes)["warnings"]
    assert "5,688,889 epochs" in epochs
    assert "holds training data" in overlap
    assert "Cannot write to train.mirror" in mirror
    assert vlp(*command, *words, f"train.mirror={tmp_path}/new/mirror")["warnings"] == []
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_it_warns_of_lanes_of_memory_and_of_an_unknown_length():
    assert "64 machines share 8 lanes" in planner(B16).plan(512).warnings[0]
    huge = [
        "train.batch_size=1024",
        "model.image.size=512",
        "train.epochs=1",
        "model.image.args.layers=8",
    ]
    found = vlp("plan", "tiny/superclass", *huge, "model.image.args.patch_size=4")
    assert ["leaves no margin" in found["warnings"][0], found["days"]] == [True, None]
    assert "--samples" in found["warnings"][1]
    assert vlp("plan", "tiny/clip", "train.epochs=2", "--samples", 3200)["steps"] == 200


def test_a_dry_run_prints_its_estimate_before_any_step(shards, monkeypatch, capsys):
    monkeypatch.setattr(run, "load_steps", None)
    with pytest.raises(TypeError):
        vlp("train", *train_words("tiny/clip", shards, "unused"), "--dry-run")
    assert "at micro-batch 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["tiny/lit"], "needs a tower"),
        (["tiny/upernet"], "Add data.train"),
        (["tiny/clip", "--gpus", 64], "smaller than the 64 ranks"),
        (["tiny/clip", "--utilisation", 0], "such as 0.3"),
        (["tiny/clip", "--gpu", "v100"], "h200"),
    ],
)
def test_what_cannot_be_planned_is_refused(words, cause):
    assert cause in refused("plan", *words)


def test_an_objective_that_cannot_be_traced_says_so(box_shards, monkeypatch):
    monkeypatch.setattr(Detector, "busiest_pass", Detector.forward)
    assert "--dry-run" in refused("plan", "tiny/maskrcnn", f"data.train={box_shards}")


@pytest.mark.slow
def test_mask_r_cnns_plan_is_a_little_above_a_real_step(box_shards):
    words = train_words("tiny/maskrcnn", box_shards, "unused")
    planned, tried = vlp("plan", *words, "--gpu", "cpu"), vlp("train", *words, "--dry-run")
    assert 1 <= planned["flops_per_sample"] / tried["flops_per_sample"] < 2


@pytest.mark.slow
@pytest.mark.parametrize("command", [["plan"], ["train", "--dry-run"], ["train"]])
def test_markers_without_the_idf_are_warned_of_once(command, shards, tmp_path, capsys):
    keys = "objective.idf=off", "train.steps=1", "engine.name=torch"
    for count in (0, 1):
        words = train_words("tiny/superclass", shards, tmp_path / str(count), *keys)
        result = vlp(*command, *words, f"objective.markers={bool(count)}")
        said = str(result["warnings"]) if command == ["plan"] else capsys.readouterr().err
        assert said.count("a full share") == count


def test_a_plan_in_fp32_says_that_its_time_is_too_short(capsys):
    Planner("tiny/dcl", ["engine.precision=fp32", "engine.peak_tflops=60"])
    assert "16-bit peak" not in capsys.readouterr().err
    Planner("tiny/dcl", ["engine.precision=fp32"])
    assert "16-bit peak" in capsys.readouterr().err
