"""A run can lose a shard, gain shards and branch a cool-down, with one result on any layout."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.data import jpeg, write, write_tar
from tests.support.many_runs import train_until
from tests.support.running import (
    VLP,
    assert_close_losses,
    assert_identical,
    deepspeed,
    kill_tree,
    logged,
    losses,
    refused,
    run,
    started,
    train_words,
    vlp,
    wait_for,
    weights,
)
from vlp.data.changed_order import LEFT_OUT, ChangedOrder, Places
from vlp.data.order import Mixture
from vlp.studies import sweep
from vlp.text.tokens import TextForm
from vlp.train.optim.optimizers import OptimizerSettings

HELD = [
    "train.steps=20",
    "train.batch_size=9",
    "train.checkpoint_every=2",
    "train.keep_checkpoints=99",
    "objective.vocabulary=seen",
    "optimizer={decay: hold, cooldown: 0.25}",
    "engine.name=torch",
]
BAD = "shard-000001.tar"


def words(shards, folder, *more):
    return train_words("tiny/superclass", shards, folder, *HELD, *more)


def zebras(folder):
    members = [(f"{n}.jpg", jpeg(n)) for n in range(30)], [(f"{n}.txt", "zebra") for n in range(30)]
    return write_tar(folder / "more.tar", [m for pair in zip(*members, strict=True) for m in pair])


def state(folder, step):
    return json.loads((folder / f"checkpoints/step-{step:08d}/state.json").read_text())


@pytest.fixture(scope="module")
def begun(shards, tmp_path_factory):
    """A run that was stopped after step 6."""
    folder = tmp_path_factory.mktemp("begun") / "run"
    train_until([*words(shards, folder), "stop_at=6"])
    return folder


@pytest.fixture(scope="module")
def whole(shards, tmp_path_factory):
    vlp("train", *words(shards, folder := tmp_path_factory.mktemp("whole") / "run"))
    return folder


@pytest.fixture
def changed(shards, begun, tmp_path):
    """From a kind of change and a folder's name to the words of the changed run."""
    broken = shutil.copytree(shards, tmp_path / "broken")
    write(broken / BAD, "no tar")
    keys = {
        "leave out": [f"data.train={broken}", f"data.leave_out={BAD}"],
        "add": [f"data.train=[{shards},{zebras(tmp_path)}]", "data.add_shards=true"],
        "branch": [f"train.branch_from={begun}/checkpoints/step-00000004", "train.steps=18"],
    }

    def of(kind, name, *more):
        if kind != "branch" and not (tmp_path / name).exists():
            shutil.copytree(begun, tmp_path / name)
        return words(shards, tmp_path / name, *keys[kind], *more)

    return of


@pytest.mark.slow
def test_each_change_has_one_result_on_any_layout_and_through_a_kill(changed, whole, tmp_path):
    kinds = ["leave out", "add", "branch"]
    spread = ["engine.name=deepspeed", "train.micro_batch_size=2", "data.workers=1"]
    on_two = [changed(kind, f"{kind} on two", *spread, "engine.zero_stage=2") for kind in kinds]
    run([*deepspeed(2, "tests.support.many_runs"), json.dumps(on_two)])
    for kind in kinds:
        vlp("train", *changed(kind, kind))
        assert losses(tmp_path / kind)[:4] == losses(whole)[:4]
        assert losses(tmp_path / kind)[8:18] != losses(whole)[8:18]
        assert_close_losses(tmp_path / f"{kind} on two", tmp_path / kind)

        killed = tmp_path / f"{kind} killed"
        with started([*VLP, "train", *changed(kind, killed.name)]) as process:
            wait_for((killed / "checkpoints/step-00000008").exists, process)
            kill_tree(process)
        assert len(logged(killed)) < 18
        vlp("train", *changed(kind, killed.name))
        assert_identical(killed, tmp_path / kind)


def test_a_change_of_shards_needs_its_key(changed, shards, tmp_path):
    assert "data.leave_out" in refused("train", *changed("leave out", "a", "data.leave_out=null"))
    assert "data.add_shards=true" in refused("train", *changed("add", "a", "data.add_shards=false"))
    fewer = f"data.train={shards}/shard-00000[023].tar"
    assert f"data.leave_out={BAD}" in refused("train", *changed("add", "a", fewer))
    twice = f"data.train=[{shards},{tmp_path}/broken]"
    assert "Add its folder" in refused("train", *changed("leave out", "a", twice))


@pytest.mark.slow
def test_a_shard_that_is_gone_is_left_out_as_a_broken_one_is(changed, tmp_path):
    vlp("train", *changed("leave out", "with it"))
    (tmp_path / "broken" / BAD).unlink()
    vlp("train", *changed("leave out", "without it"))
    assert_identical(tmp_path / "with it", tmp_path / "without it")
    assert state(tmp_path / "with it", 20)["run"]["changes"] == [
        {"after_step": 6, "left_out": [BAD]}
    ]


@pytest.mark.slow
def test_a_left_out_command_is_not_run(changed, tmp_path):
    vlp("train", *changed("leave out", "folder"))
    (tmp_path / "broken" / BAD).unlink()
    piped = f"data.train=pipe:cat {tmp_path}/broken/shard-{{000000..000003}}.tar"
    vlp("train", *changed("leave out", "piped", piped))
    assert_identical(tmp_path / "folder", tmp_path / "piped")


def test_a_left_out_shard_comes_back_only_when_asked(shards, begun, tmp_path):
    again = words(shards, folder := shutil.copytree(begun, tmp_path / "run"))
    train_until([*again, f"data.leave_out={BAD}", "stop_at=8"])
    assert f"trained without {BAD}" in refused("train", *again)
    vlp("train", *again, "data.add_shards=true")
    assert state(folder, 20)["run"]["changes"][-1] == {"after_step": 8, "left_out": []}


def test_a_run_by_epochs_keeps_its_length_without_a_shard(shards, tmp_path):
    train_until([*words(shards, tmp_path, "train.steps=null", "train.epochs=1"), "stop_at=4"])
    again = words(shards, tmp_path, "train.steps=null", "train.epochs=1", f"data.leave_out={BAD}")
    assert vlp("train", *again)["steps"] == 10


@given(st.lists(st.integers(1, 12), min_size=2, max_size=20), st.integers(0, 99), st.integers(0, 5))
def test_the_other_samples_keep_their_positions_and_an_epoch_has_each(sizes, gone, first_step):
    gone %= len(sizes)
    numbers = [LEFT_OUT if n == gone else n - (n > gone) for n in range(len(sizes))]
    total = sum(sizes)
    plain = Mixture([sizes], 1, [1.0], 2, 4)
    order = ChangedOrder(Places([sizes], numbers, first_step * total), [sizes], 1, [1.0], 2, 4)
    before = zip(*plain.locate(plain.batch(0, total)), strict=True)
    after = list(zip(*order.locate(order.batch(first_step, total)), strict=True))
    kept = sizes[:gone] + sizes[gone + 1 :]
    for (shard, row), now in zip(before, after, strict=True):
        assert shard == gone or now == (numbers[shard], row)
    assert set(after) == {(shard, row) for shard, size in enumerate(kept) for row in range(size)}


def test_added_shards_keep_the_optimiser_and_the_idf_and_grow_the_head(changed, begun, tmp_path):
    train_until([*changed("add", "run", "train.checkpoint_every=1"), "stop_at=8"])
    old, new = (
        load_file(folder / "weights.safetensors") | load_file(folder / "optimizer.safetensors")
        for folder in (
            begun / "checkpoints/step-00000006",
            tmp_path / "run/checkpoints/step-00000007",
        )
    )
    (zebra,) = TextForm("bag")(["zebra"]).ids.tolist()
    ids = new["network.head.vocabulary.ids"]
    assert ids.tolist() == sorted([*old["network.head.vocabulary.ids"].tolist(), zebra])
    assert new["network.head.idf.captions"] == old["network.head.idf.captions"] + 9
    # In one step, a second moment keeps 98% of itself and a weight moves by about the rate.
    squares = "network.head.weight/exp_avg_sq"
    assert (new[squares][ids != zebra] >= 0.979 * old[squares]).all()
    moved = new["network.head.weight"][ids != zebra] - old["network.head.weight"]
    assert moved.abs().max() < 0.01

    vlp("train", *changed("add", "run"))
    # The 14 steps since the change hold one whole epoch of the 120 samples, and 6 more.
    assert 30 <= weights(tmp_path / "run")["head.idf.frequency"][zebra] <= 36


def test_a_new_run_from_a_model_grows_its_head_too(whole, tmp_path):
    still = [f"init_from={whole}", "train.steps=1", "optimizer.lr=1e-30"]
    vlp("train", *words(zebras(tmp_path), tmp_path / "run", *still))
    old, new = weights(whole), weights(tmp_path / "run")
    is_old = torch.isin(new["head.vocabulary.ids"], old["head.vocabulary.ids"])
    assert Counter(is_old.tolist()) == {True: len(old["head.bias"]), False: 1}
    assert torch.equal(new["head.weight"][is_old], old["head.weight"])
    assert new["head.idf.captions"] == old["head.idf.captions"] + 9


def test_the_held_schedule_by_a_worked_example():
    settings = OptimizerSettings(lr=1, warmup=0.2, decay="hold", cooldown=0.4, final_lr=0.2)
    rates = [settings.learning_rate(step, 10) for step in range(10)]
    np.testing.assert_allclose(rates, [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


def test_a_branch_is_the_run_that_would_have_cooled_down_there(shards, whole, tmp_path):
    same_warmup = ["train.steps=10", "optimizer.warmup=0.2", "optimizer.cooldown=0.4"]
    vlp("train", *words(shards, tmp_path / "short", *same_warmup))
    parent = shutil.copytree(whole, tmp_path / "parent")
    branch = ["train.steps=10", f"train.branch_from={parent}/checkpoints/step-00000006"]
    train_until([*words(shards, tmp_path / "branch", *branch), "stop_at=8"])
    shutil.rmtree(parent)
    vlp("train", *words(shards, tmp_path / "branch", *branch))
    assert_identical(tmp_path / "branch", tmp_path / "short")
    assert state(tmp_path / "branch", 10)["run"]["id"] != state(whole, 20)["run"]["id"]


def test_a_branch_that_cannot_be_is_refused(shards, whole, tmp_path):
    def refusal(start, *more):
        return refused("train", *words(shards, tmp_path / "a", f"train.branch_from={start}", *more))

    assert "has cooled down already" in refusal(whole, "train.steps=30")
    assert "counts on from there" in refusal(whole / "checkpoints/step-00000006", "train.steps=6")
    assert "step-00000020" in refusal(whole / "checkpoints/step-00000007")
    assert "optimizer.lr was 0.002" in refusal(whole, "optimizer.lr=1")
    assert not (tmp_path / "a").exists()


def test_a_longer_run_holds_its_rate_or_says_that_it_rises(shards, begun, whole, tmp_path, capsys):
    longer = ["train.steps=100", "train.lengthen=true"]
    train_until([*words(shards, shutil.copytree(begun, tmp_path / "a"), *longer), "stop_at=9"])
    assert [line["lr"] for line in logged(tmp_path / "a")][1:] == [0.002] * 8
    assert "lifts" not in capsys.readouterr().err
    train_until([*words(shards, shutil.copytree(whole, tmp_path / "b"), *longer), "stop_at=22"])
    assert "lifts the learning rate from 0.0004 to 0.002" in capsys.readouterr().err


def test_a_run_keeps_its_id_and_a_new_one_in_its_folder_gets_another(shards, begun, tmp_path):
    folder = shutil.copytree(begun, tmp_path / "run")
    train_until([*words(shards, folder), "stop_at=8"])
    assert state(folder, 8)["run"]["id"] == state(begun, 6)["run"]["id"]
    shutil.rmtree(folder)
    train_until([*words(shards, folder), "stop_at=2"])
    assert state(folder, 2)["run"]["id"] != state(begun, 6)["run"]["id"]


@pytest.mark.slow
def test_a_sweep_follows_its_data(shards, tmp_path):
    for name in ("train", "val"):
        vlp("shards", "build", shards, "--subset", 20, "--out", tmp_path / name)
    keys = [f"data.train={tmp_path}/train", f"eval.data={tmp_path}/val", *HELD, "train.steps=2"]

    def swept(rebuilt=None):
        if rebuilt:
            vlp(
                "shards",
                "build",
                shards,
                "--subset",
                50,
                "--out",
                tmp_path / rebuilt,
                "--overwrite",
            )
        (found,) = sweep(
            None, keys, out=tmp_path / "out", recipes="tiny/superclass", seeds=[0]
        ).runs
        fresh = vlp("eval", "retrieval", found["run_dir"], tmp_path / "val")
        assert found["mean_recall"] == fresh["metrics"]["mean_recall"]
        return found["run_dir"]

    first = swept()
    # An earlier release named the same run by another digest.
    renamed = str(shutil.move(first, first[:-8] + "0" * 8))
    assert swept() == swept("val") == renamed != swept("train")
