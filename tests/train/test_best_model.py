"""`eval.at_start` and `eval.keep_best`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.data import shard_of
from tests.support.many_runs import train_until
from tests.support.running import logged, quick_words, refused, vlp, weights

WORDS = ["dog", "cat", "cow", "pig", "hen", "owl", "fox", "bee"]
STEPS = 12


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`wrong.tar` gives each picture the next one's caption, so training on it lowers the score."""
    folder = tmp_path_factory.mktemp("pairs")
    shard_of(folder / "right.tar", WORDS)
    shard_of(folder / "wrong.tar", WORDS[1:] + WORDS[:1])
    vlp(
        "train", *quick_words("tiny/clip", folder / "right.tar", folder / "start", "train.steps=30")
    )
    return folder


def words(data, run_dir, *overrides, pairs="wrong.tar"):
    scored = [f"eval.data={data / 'right.tar'}", "eval.every=2", "eval.keep_best=mean_recall"]
    saved = [f"train.steps={STEPS}", "train.checkpoint_every=2", "train.keep_checkpoints=9"]
    start = [f"init_from={data / 'start'}", "eval.at_start=true"]
    return quick_words("tiny/clip", data / pairs, run_dir, *scored, *saved, *start, *overrides)


def scores(run_dir):
    return {x["step"]: x["eval/mean_recall"] for x in logged(run_dir) if "eval/mean_recall" in x}


def assert_same_model(run_dir, other):
    torch.testing.assert_close(weights(run_dir), weights(other), rtol=0, atol=0)


@pytest.fixture(scope="module")
def whole(data):
    vlp("train", *words(data, data / "whole"))
    return data / "whole"


@pytest.mark.slow
def test_the_start_is_scored_and_kept_when_training_only_harms(data, whole, capsys):
    start = vlp("eval", "retrieval", data / "start", data / "right.tar", "--device", "cpu")
    found = scores(whole)
    assert list(found) == list(range(0, STEPS + 1, 2))
    assert found[0] == start["metrics"]["mean_recall"] == max(found.values()) > found[STEPS]
    assert "loss" not in logged(whole)[0]
    assert_same_model(whole, data / "start")
    vlp("eval", "retrieval", whole, data / "right.tar")
    assert "unfinished" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_later_best_is_the_weights_of_its_step(data, tmp_path):
    best = vlp("train", *words(data, tmp_path, "init_from=null", pairs="right.tar"))["best"]
    found = scores(tmp_path)
    assert best["step"] == max(found, key=found.get) > 0
    assert best["score"] == found[best["step"]]
    saved = load_file(tmp_path / f"checkpoints/step-{best['step']:08d}/weights.safetensors")
    assert all(torch.equal(w, saved[f"network.{name}"]) for name, w in weights(tmp_path).items())


@pytest.mark.slow
def test_a_resume_keeps_the_best_and_scores_the_start_once(data, whole, tmp_path):
    train_until(words(data, tmp_path, "stop_at=5"))
    assert vlp("train", *words(data, tmp_path))["best"]["step"] == 0
    assert [line["step"] for line in logged(tmp_path)] == list(range(STEPS + 1))
    assert scores(tmp_path) == scores(whole)
    assert_same_model(tmp_path, whole)


@pytest.mark.slow
@pytest.mark.parametrize("mirrored_from_the_start", [True, False])
def test_a_fresh_machine_gets_the_best_from_the_mirror(
    data, whole, tmp_path, mirrored_from_the_start
):
    mirror = f"train.mirror={tmp_path / 'mirror'}"
    train_until(words(data, tmp_path / "a", *[mirror] * mirrored_from_the_start, "stop_at=3"))
    train_until(words(data, tmp_path / "a", mirror, "stop_at=6"))
    for machine in ("b", "c"):  # the second finds the run finished
        assert vlp("train", *words(data, tmp_path / machine, mirror))["best"]["step"] == 0
        assert scores(tmp_path / machine) == scores(whole)
        assert_same_model(tmp_path / machine, whole)


def test_a_finished_runs_best_outlives_another_evaluation(data, whole, tmp_path):
    run_dir = shutil.copytree(whole, tmp_path / "run")
    moved = shutil.copy(data / "right.tar", tmp_path)
    for change in (f"eval.data={moved}", "eval=null"):
        vlp("train", *words(data, run_dir, change))
        assert_same_model(run_dir, whole)


@pytest.mark.slow
def test_an_unfinished_run_says_that_another_evaluation_chooses_anew(data, tmp_path, capsys):
    train_until(words(data, tmp_path, "stop_at=5"))
    found = vlp("train", *words(data, tmp_path, f"eval.data={data / 'wrong.tar'}"))
    assert "will be replaced" in " ".join(capsys.readouterr().err.split())
    assert found["best"]["step"] > 5


def test_a_damaged_best_is_rewritten_from_the_checkpoint(data, whole, tmp_path):
    run_dir = shutil.copytree(whole, tmp_path / "run")
    stored = run_dir / "model/model.safetensors"
    stored.write_bytes(stored.read_bytes()[:-100])
    assert "best" not in vlp("train", *words(data, run_dir))
    found = vlp("eval", "retrieval", run_dir, data / "right.tar", "--device", "cpu")
    assert found["metrics"]["mean_recall"] == scores(whole)[STEPS]


@pytest.mark.slow
def test_a_run_killed_before_its_first_checkpoint_starts_over_with_no_best(data, tmp_path):
    fresh = ["init_from=null", "train.checkpoint_every=99"]
    train_until(words(data, tmp_path, *fresh, "stop_at=11", pairs="right.tar"))
    before = max(scores(tmp_path).values())
    shutil.rmtree(tmp_path / "checkpoints")
    best = vlp("train", *words(data, tmp_path, *fresh))["best"]
    assert best["score"] == max(scores(tmp_path).values()) < before


@pytest.mark.slow
def test_a_dry_run_of_a_started_run_uses_its_weights(data, tmp_path):
    train_until(words(data, tmp_path, "init_from=null", "stop_at=11", pairs="right.tar"))
    found = vlp("train", *words(data, tmp_path, "init_from=null", pairs="right.tar"), "--dry-run")
    assert found["steps_left"] == 1
    assert found["loss"] < 0.8 * logged(tmp_path)[1]["loss"]


def test_a_metric_of_another_task_is_refused(data, tmp_path):
    assert "mean_recall" in refused("train", *words(data, tmp_path, "eval.keep_best=top1"))
