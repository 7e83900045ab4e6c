"""A run in one process: what it refuses, and its options."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.data import pairs, write, write_tar
from tests.support.many_runs import train_until
from tests.support.one_step import allocator_peak, job_of
from tests.support.running import (
    SHORT,
    assert_close_losses,
    assert_identical,
    logged,
    losses,
    refused,
    train,
    train_words,
    vlp,
    weights,
)
from vlp.errors import VlpError
from vlp.objectives.base import Step
from vlp.text import tokenizer
from vlp.train import setup
from vlp.train.optim.optimizers import LossScale

EVERY_HOOK = "objective.name=tests.support.objectives:EveryHook"
BATCH_NORM = [
    "model.image=timm:resnet10t",
    "model.image.args={channels: [8, 8, 8, 8], stem_width: 8}",
]


def test_a_cut_head_starts_at_the_prior_of_the_tokens_that_occur(tmp_path):
    captions = ["dog", "dog cat", "dog cat cow", "pig"]
    members = [m for n, text in enumerate(captions) for m in (pairs([n])[0], (f"{n}.txt", text))]
    switches = ["objective.vocabulary=seen", "objective.prior_bias=true", "optimizer.lr=1e-9"]
    train(
        "tiny/superclass",
        write_tar(tmp_path / "a.tar", members),
        tmp_path / "run",
        "train.steps=1",
        *switches,
    )
    stored = weights(tmp_path / "run")
    names = [tokenizer.decode([token]) for token in stored["head.vocabulary.ids"].tolist()]
    frequency = torch.tensor([{"dog": 3, "cat": 2, "cow": 1, "pig": 1}[name] for name in names])
    mass = frequency * (5 / (frequency + 1)).log()
    torch.testing.assert_close(stored["head.bias"].softmax(0), mass / mass.sum())


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["data.train=nowhere"], "nowhere does not exist"),
        (["data.train=null"], "data.train=SHARDS"),
        (["run_dir=null"], "run_dir=FOLDER"),
        (["objective.name=lit"], "init_from"),
        (["engine.precision=fp16"], "CUDA"),
        (["engine.name=torch", "engine.zero_stage=1"], "without ZeRO"),
        (["eval.data=nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(short, tmp_path, overrides, cause):
    assert cause in refused("train", *short("run", *overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_non_finite_step_is_skipped_and_changes_nothing(shards, tmp_path, poison):
    every = ["train.steps=4", "train.checkpoint_every=1", "train.keep_checkpoints=4"]
    poisoned = [EVERY_HOOK, "objective.poisoned_steps=[3]", f"objective.poison={poison}"]
    assert (
        train("tiny/superclass", shards, tmp_path, *every, *poisoned, *BATCH_NORM)["skipped"] == 1
    )
    assert [line.get("skipped") for line in logged(tmp_path)] == [None, None, True, None]
    for file in ("weights", "optimizer"):
        two, three, four = (
            load_file(tmp_path / f"checkpoints/step-0000000{n}/{file}.safetensors")
            for n in (2, 3, 4)
        )
        torch.testing.assert_close(three, two, rtol=0, atol=0)
        assert all(tensor.isfinite().all() for tensor in four.values())
        assert not all(torch.equal(four[name], two[name]) for name in two)


def test_several_non_finite_steps_in_a_row_stop_the_run(shards, tmp_path):
    with pytest.raises(VlpError, match="not finite for 5 steps in a row, up to step 8"):
        train(
            "tiny/superclass",
            shards,
            tmp_path,
            EVERY_HOOK,
            "objective.poisoned_steps=[2,4,5,6,7,8]",
        )


def test_batch_norm_statistics_move_once_for_each_micro_batch(shards, tmp_path, capsys):
    train(
        "tiny/superclass",
        shards,
        tmp_path,
        EVERY_HOOK,
        *BATCH_NORM,
        "train.steps=3",
        "train.micro_batch_size=16",
        "train.activation_checkpointing=true",
    )
    assert "BatchNorm takes its statistics from each" in capsys.readouterr().err
    assert {v.item() for k, v in weights(tmp_path).items() if "num_batches_tracked" in k} == {6}


@pytest.mark.slow
def test_dropout_repeats_on_replay_and_after_a_resume(shards, tower, tmp_path, monkeypatch):
    from vlp.objectives.lit import Lit

    seen, forward = {}, Lit.forward

    def watching(objective, batch):
        output = forward(objective, batch)
        seen.setdefault(batch.positions[0], []).append(output.features["texts"].detach())
        return output

    monkeypatch.setattr(Lit, "forward", watching)
    overrides = [
        f"init_from={tower}",
        "model.text.dropout=0.3",
        "train.steps=6",
        "train.micro_batch_size=16",
    ]
    train("tiny/lit", shards, tmp_path / "a", *overrides)
    torch.testing.assert_close(*seen[16])
    train_until([*train_words("tiny/lit", shards, tmp_path / "b", *overrides), "stop_at=3"])
    train("tiny/lit", shards, tmp_path / "b", *overrides)
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_clipping_scales_the_whole_gradient_to_its_limit(short, tmp_path):
    vlp(
        "train",
        *short(
            "run",
            "train.steps=1",
            "optimizer.name=sgd",
            "optimizer.weight_decay=0",
            "optimizer.clip_norm=0.25",
        ),
    )
    momentum = load_file(tmp_path / "run/checkpoints/step-00000001/optimizer.safetensors")
    assert logged(tmp_path / "run")[0]["grad_norm"] > 1
    assert torch.cat([t.flatten() for t in momentum.values()]).norm() == pytest.approx(
        0.25, rel=1e-4
    )


@pytest.mark.slow
def test_a_loss_scale_is_undone_survives_a_resume_and_falls_on_overflow(
    short, reference, tmp_path, monkeypatch
):
    """fp16's scaling, driven in fp32, where a power of two changes no bit."""
    monkeypatch.setattr(setup, "LossScale", lambda *_, **__: LossScale(2.0**16, dynamic=True))
    train_until([*short("a", "train.micro_batch_size=8"), "stop_at=3"])
    monkeypatch.setattr(setup, "LossScale", lambda *_, **__: LossScale(2.0**70, dynamic=True))
    vlp("train", *short("a"))
    assert_identical(tmp_path / "a", reference)
    assert logged(tmp_path / "a")[-1]["loss_scale"] == 2**16
    assert vlp("train", *short("b", "train.steps=30"))["skipped"] in range(7, 30)


@pytest.mark.slow
def test_bf16_ends_within_two_percent_of_fp32(shards, tmp_path):
    ends = []
    for precision in ("fp32", "bf16"):
        sizes = ["train.steps=200", "train.batch_size=8", "objective.vocabulary=seen"]
        train(
            "tiny/superclass", shards, tmp_path / precision, *sizes, f"engine.precision={precision}"
        )
        ends.append(losses(tmp_path / precision)[-1][1])
    assert ends[0] != ends[1] == pytest.approx(ends[0], rel=0.02)
    assert weights(tmp_path / "bf16")["head.weight"].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_users_deepspeed_json_is_merged(short, tmp_path, stage):
    zero = {"reduce_bucket_size": 5000, "offload_optimizer": {"device": "cpu"}}
    path = write(tmp_path / "ds.json", json.dumps({"zero_optimization": zero}))
    clipped = "optimizer.clip_norm=0.5"
    merged = short(
        "run",
        clipped,
        f"engine.deepspeed={path}",
        f"engine.zero_stage={stage}",
        "train.micro_batch_size=3",
    )
    train_until([*merged, "stop_at=4"])
    vlp("train", *merged)
    vlp("train", *short("plain", clipped))
    assert_close_losses(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"bf16": {"enabled": True}}, "use engine.precision"),
        ({"train_batch_size": 4}, "use train.batch_size"),
        ({"zero_optimization": {"stage": 3}}, "engine.zero_stage=3"),
        ({"zero_optimization": {"no_such_key": 1}}, "no_such_key"),
    ],
)
def test_a_clash_with_the_recipe_is_an_error(short, tmp_path, config, cause):
    path = write(tmp_path / "ds.json", json.dumps(config))
    assert cause in refused(
        "train", *short("run", f"engine.deepspeed={path}", "engine.zero_stage=1")
    )


def test_evaluation_during_training_changes_nothing(short, shards, reference, tmp_path):
    found = vlp("train", *short("run", f"eval.data={shards}", "eval.every=3"))
    assert_identical(tmp_path / "run", reference)
    assert [
        line["step"] for line in logged(tmp_path / "run") if "eval/text_to_image_r1" in line
    ] == [3, 6, 8]
    assert (
        found["metrics"]
        == vlp("eval", "retrieval", tmp_path / "run", shards, "--device", "cpu")["metrics"]
    )


def test_dashboards_get_the_logged_losses(short, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    vlp("train", *short("run", "log.tensorboard=true", "log.wandb=test"))
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == losses(tmp_path / "run")
    (record,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    assert repr(losses(tmp_path / "run")[-1][1]).encode() in record.read_bytes()


def test_a_dry_run_takes_the_first_step_and_writes_nothing(short, reference, tmp_path):
    estimate = vlp("train", *short("run"), "--dry-run")
    assert estimate["loss"] == losses(reference)[0][1]
    assert (estimate["samples"], estimate["shards"], estimate["steps_left"]) == (90, 4, 8)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_times_one_step_and_multiplies_by_those_that_are_left(short, monkeypatch):
    # The three steps end at these times. The first warms up, and the third counts FLOPs.
    clock = SimpleNamespace(perf_counter=iter([100.0, 103.0, 110.0]).__next__)
    monkeypatch.setattr("vlp.train.run.time", clock)
    estimate = vlp("train", *short("run"), "--dry-run")
    assert (estimate["seconds_per_step"], estimate["estimated_seconds"]) == (3, 24)


def test_a_dry_runs_memory_is_that_of_a_real_step(short, shards):
    sizes = ["train.batch_size=64", "train.micro_batch_size=64"]
    estimate = vlp("train", *short("run", *sizes), "--dry-run")["estimated_memory_bytes"]

    def build_and_step():
        job = job_of("tiny/superclass", shards, *SHORT, *sizes)
        for number in (1, 2):  # The second step holds the optimiser's state.
            batch = job.stream.batch(job.stream.order.batch(number - 1, 64))
            job.updater.step([batch], Step(number, 8, 64), job.state.loss_scale, {"none": 0})

    assert estimate == pytest.approx(allocator_peak(build_and_step), rel=0.25)


@pytest.mark.slow
def test_a_dry_run_counts_a_locked_towers_memory(shards, tower, tmp_path):
    def needed(size):
        overrides = [f"init_from={tower}", "model.image.size=64", f"train.batch_size={size}"]
        words = train_words("tiny/lit", shards, tmp_path / "run", *overrides)
        return vlp("train", *words, "--dry-run")["estimated_memory_bytes"]

    hidden_layer = 65 * 256 * 4  # tokens x the MLP's width x 4 bytes
    # In a smaller batch, the gradient of the token embeddings is the peak.
    assert (needed(128) - needed(64)) / 64 > 2 * hidden_layer


def test_a_failed_evaluation_loses_no_training(short, reference, tmp_path):
    write(tmp_path / "broken.jpg", "no")
    table = write(tmp_path / "t.csv", "image,caption\nbroken.jpg,x\n")
    vlp("train", *short("run", f"eval.data={table}"))
    assert_identical(tmp_path / "run", reference)
    assert "broken.jpg" in logged(tmp_path / "run")[-1]["eval_error"]


def test_a_run_that_ends_diverged_fails_and_saves_no_model(short, tmp_path):
    with pytest.raises(VlpError, match="not finite"):
        vlp(
            "train", *short("run", "optimizer.lr=1e30", "train.steps=3", "train.checkpoint_every=9")
        )
    assert not (tmp_path / "run/model").exists()


def test_batch_norm_on_one_value_is_explained(short):
    assert "micro_batch_size" in refused(
        "train", *short("run", *BATCH_NORM, "train.micro_batch_size=1")
    )
