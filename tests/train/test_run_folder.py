"""The run folder: resuming, checkpoints, the mirror, and what is never overwritten."""

import shutil

import pytest

import vlp as library
from tests.support.data import tree, write
from tests.support.many_runs import train_until
from tests.support.running import (
    SHORT,
    assert_identical,
    losses,
    refused,
    train_words,
    vlp,
)
from vlp.errors import InputError
from vlp.evaluate.settings import EvalSettings
from vlp.models.heads.classifier import ClassifierSpec
from vlp.train.storage.mirror import Mirror


def test_the_run_folder(reference, tower):
    assert {path.name for path in reference.iterdir()} == {
        "config.yaml",
        "metrics.jsonl",
        "checkpoints",
        "model",
    }
    assert sorted(path.name for path in (reference / "checkpoints").iterdir()) == [
        "step-00000006",
        "step-00000008",
    ]
    assert [step for step, _ in losses(reference)] == list(range(1, 9))
    assert losses(tower)[-1][1] < losses(tower)[0][1] / 3


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optimizer.lr=0.1", "optimizer.lr was 0.002, now 0.1"),
        ("train.seed=1", "train.seed was 0, now 1"),
        ("objective.name=lit", 'objective.name was "superclass", now "lit"'),
        ("engine.precision=bf16", "engine.precision"),
        ("train.steps=9", "train.lengthen=true"),
        ("train.steps=7", "a run of 8 steps"),
    ],
)
def test_another_recipe_is_refused_and_nothing_is_overwritten(reference, shards, override, cause):
    before = tree(reference)
    words = train_words("tiny/superclass", shards, reference, *SHORT, override)
    assert cause in refused("train", *words)
    assert tree(reference) == before


def test_shards_may_move_but_not_change(short, shards, reference, tmp_path):
    train_until([*short("run"), "stop_at=4"])
    moved = shutil.copytree(shards, tmp_path / "moved")
    other = shutil.copytree(shards, tmp_path / "other", ignore=shutil.ignore_patterns("vlp-*"))
    shutil.copy(other / "shard-000000.tar", other / "shard-000001.tar")
    assert "changed: shard-000001.tar" in refused("train", *short("run", f"data.train={other}"))
    vlp("train", *short("run", f"data.train={moved}", "train.keep_checkpoints=5"))
    assert_identical(tmp_path / "run", reference)


def test_a_finished_run_stays_and_can_be_lengthened(short, reference, tmp_path):
    run_dir = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(run_dir / "model")
    assert vlp("train", *short("run"))["steps"] == 8
    assert_identical(run_dir, reference)
    vlp("train", *short("run", "train.steps=12", "train.lengthen=true"))
    assert losses(run_dir)[:8] == losses(reference)
    assert len(losses(run_dir)) == 12


@pytest.mark.parametrize("file", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    short, reference, tmp_path, file, capsys
):
    run_dir = shutil.copytree(reference, tmp_path / "run")
    path = run_dir / "checkpoints/step-00000008" / file
    data = path.read_bytes()
    path.write_bytes(
        data.replace(b'"updates": 8', b'"updates": 7') if file == "state.json" else data[:-1] + b"!"
    )
    with (run_dir / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    vlp("train", *short("run"))
    assert "step-00000008 is damaged" in capsys.readouterr().err
    assert_identical(run_dir, reference)


def test_with_no_whole_checkpoint_the_run_does_not_start_over_unasked(short, reference, tmp_path):
    for state in shutil.copytree(reference, tmp_path / "run").glob("checkpoints/*/state.json"):
        state.unlink()
    assert "Every checkpoint" in refused("train", *short("run"))


def test_a_folder_that_is_no_run_is_left_alone(short, tmp_path):
    write(tmp_path / "a/config.yaml", "mine: true\n")
    write(tmp_path / "b/model/mine.bin", "x")
    before = tree(tmp_path)
    assert all("another run_dir" in refused("train", *short(name)) for name in "ab")
    assert tree(tmp_path) == before


def test_checkpoints_by_the_clock(short, tmp_path):
    timed = [
        "train.checkpoint_every=null",
        "train.checkpoint_minutes=1e-9",
        "train.keep_checkpoints=99",
    ]
    vlp("train", *short("run", *timed))
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 8


@pytest.mark.slow
def test_a_resume_needs_init_from_no_more(shards, tower, lit, tmp_path):
    copy = shutil.copytree(tower, tmp_path / "tower")
    words = train_words("tiny/lit", shards, tmp_path / "run", f"init_from={copy}")
    train_until([*words, "stop_at=4"])
    shutil.rmtree(copy)
    vlp("train", *words)
    assert_identical(tmp_path / "run", lit)


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(short, reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert "holds a trained model" in refused("train", *short("run", "train.steps=1"))
    assert_identical(tmp_path / "run", reference)


def test_a_mirror_is_caught_up_and_serves_one_run(short, reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run")
    mirror = f"train.mirror={tmp_path / 'mirror'}"
    vlp("train", *short("run", mirror))
    before = tree(tmp_path / "mirror")
    assert "step-00000008/state.json" in before
    vlp("train", *short("other", "train.seed=1"))
    assert "train.seed was 0" in refused("train", *short("other", "train.seed=1", mirror))
    assert tree(tmp_path / "mirror") == before


def test_a_damaged_checkpoint_does_not_count_as_a_kept_one(short, reference, tmp_path):
    root = shutil.copytree(reference, tmp_path / "run") / "checkpoints"
    (root / "step-00000008/weights.safetensors").write_bytes(b"")
    longer = ["train.steps=9", "train.lengthen=true", "train.checkpoint_every=100"]
    vlp("train", *short("run", *longer))
    assert sorted(path.name[-1] for path in root.glob("step-*")) == ["6", "9"]


def test_the_digests_of_a_model_and_an_evaluation_leave_out_keys_that_they_do_not_use(tower):
    """Stored results and best models are matched by those digests."""
    dumped = library.load(tower).network.spec.model_dump()
    assert " ".join(dumped) == "image head joint captioner slots concepts projector classifier"
    assert ClassifierSpec(classes=["a"]).model_dump() == {"classes": ["a"]}
    assert "max_tokens" not in EvalSettings(data="a").model_dump()
    assert EvalSettings(task="vqa", data="a", max_tokens=3).given()["max_tokens"] == 3


def test_lora_beside_a_new_text_tower_still_trains_the_projection_after_a_resume(
    shards, tower, tmp_path
):
    keys = f"init_from={tower}", "objective.lora_rank=2", "train={steps: 4, batch_size: 8}"
    whole, resumed = (train_words("tiny/clip", shards, tmp_path / name, *keys) for name in "ab")
    vlp("train", *whole)
    train_until([*resumed, "stop_at=2"])
    vlp("train", *resumed)
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_branch_finds_its_parents_log_from_a_bare_name(short, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(reference / "checkpoints")
    vlp("train", *short("branch", "train.branch_from=step-00000006", "train.steps=7"))
    assert losses(tmp_path / "branch")[:6] == losses(reference)[:6]


def test_a_mirror_may_lie_in_the_home_folder_and_is_no_command(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Mirror("~/copies").url == f"file://{tmp_path}/copies"
    with pytest.raises(InputError, match="or through a command"):
        Mirror("pipe:cat copies")
