"""Two ranks under the real launcher share an evaluation, and end alike when a write fails."""

import json

import pytest

from tests.support.running import (
    SHORT,
    assert_identical,
    deepspeed,
    logged,
    run,
    train_words,
    vlp,
)
from vlp.evaluate import results

pytestmark = pytest.mark.slow

POISONED = ["objective={name: 'tests.support.objectives:EveryHook', poisoned_steps: [3]}"]


@pytest.fixture(scope="module")
def root(shards, tmp_path_factory):
    root = tmp_path_factory.mktemp("two-ranks")
    scored = [f"eval.data={shards}", "eval.limit=45"]
    best = ["eval.keep_best=mean_recall", "eval.at_start=true"]
    seldom = ["train.steps=99"]
    runs = {
        "unscored": [],
        "failing_evaluations": [*scored, "eval.every=1", "eval.precision=bf16"],
        "zero3": [*scored, *best, "engine.zero_stage=3", "train.steps=2"],
        "full_disk": seldom,
        "full_disk_under_the_log": seldom,
        "lost_lease": seldom,
    }
    words = {
        name: train_words("tiny/superclass", shards, root / name, *SHORT, *more)
        for name, more in runs.items()
    }
    words["divergence"] = train_words(
        "tiny/superclass", shards, root / "divergence", *SHORT[:3], *POISONED, "train.max_skipped=1"
    )
    run([*deepspeed(2, "tests.support.faulty_ranks"), json.dumps(words)])
    return root


def ending(root, name):
    """How the run ended, which must be the same on both ranks."""
    first, second = (json.loads((root / f"{name}-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


@pytest.mark.parametrize(
    ("name", "step", "precision"),
    [("zero3", 2, "fp32"), ("failing_evaluations", 8, "bf16")],
)
def test_two_ranks_give_the_scores_of_one(root, shards, name, step, precision):
    checkpoint = root / name / f"checkpoints/step-{step:08d}"
    flags = ["--limit", 45, "--device", "cpu", "--precision", precision]
    alone = vlp("eval", "retrieval", checkpoint, shards, *flags)
    # In bf16, batches of another size may round one image's close call the other way.
    tolerance = 1.01 / 45 if precision == "bf16" else 1e-9
    assert ending(root, name)["metrics"] == pytest.approx(alone["metrics"], abs=tolerance)
    (result,) = results.of_run(root / name)
    assert (result["provenance"]["ranks"], result["provenance"]["precision"]) == (2, precision)


def test_a_failed_evaluation_on_either_rank_is_a_warning_and_changes_no_loss(root):
    causes = [line.get("eval_error", "") for line in logged(root / "failing_evaluations")]
    assert causes[:4] == [
        "OutOfMemoryError on rank 1: No room for the weights",
        "OutOfMemoryError on rank 1: No room for the images",
        "MemoryError on rank 0: MemoryError",
        "OutOfMemoryError on rank 0: No room for the texts",
    ]
    places = [cause.partition(":")[0] for cause in causes[4:]]
    assert places == ["RuntimeError on rank 0", "RuntimeError on rank 1", "", ""]
    assert_identical(root / "failing_evaluations", root / "unscored")


@pytest.mark.parametrize(
    ("name", "cause", "saved"),
    [
        ("full_disk", "The disk is full", []),
        ("full_disk_under_the_log", "The disk is full", ["step-00000002"]),
        ("lost_lease", "Another job has taken over", ["step-00000002"]),
    ],
)
def test_a_failed_write_ends_both_ranks_alike_at_the_next_step(root, name, cause, saved):
    ended = ending(root, name)
    assert (cause in ended["error"], ended["exit_code"], ended["saved"]) == (True, 1, saved)
    assert len(logged(root / name)) == 2


def test_no_rank_leaves_a_diverged_run_before_the_save_in_flight_is_safe(root):
    ended = ending(root, "divergence")
    assert ("not finite" in ended["error"], ended["saved"]) == (True, ["step-00000002"])
