"""Several evaluation sets, the margin that guards one, and what the model says of both."""

import pytest
import torch

import vlp as library
from tests.support.data import class_folders
from tests.support.many_runs import train_until
from tests.support.running import logged, quick, quick_words, refused, vlp, weights
from vlp.data import synthetic
from vlp.evaluate import evaluate
from vlp.train.monitor.scoring import Scorer, Verdict


@pytest.fixture(scope="module")
def general(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("general"), synthetic.SEEN[20:24], 6)


@pytest.fixture(scope="module")
def lit(tower, shards, tmp_path_factory):
    """A pair that has hardly trained, and so gains from a few steps."""
    quick(
        "tiny/lit", shards, folder := tmp_path_factory.mktemp("start") / "run", f"init_from={tower}"
    )
    return folder


@pytest.fixture(scope="module")
def keys(lit, catalogue, general):
    return [
        f"init_from={lit}",
        f"eval={{data: {catalogue}, every: 2, at_start: true, keep_best: mean_recall}}",
        f"eval.sets.general={{task: zeroshot, data: {general}, templates: ['a {{}}']}}",
        "train={steps: 6, batch_size: 32, checkpoint_every: 2}",
    ]


@pytest.fixture(scope="module")
def adapted(keys, catalogue, tmp_path_factory):
    quick("tiny/clip", catalogue, folder := tmp_path_factory.mktemp("adapted") / "run", *keys)
    return folder


def test_each_set_gets_the_scores_that_vlp_eval_gives(adapted, lit, general):
    lines = [line for line in logged(adapted) if "eval/general/top1" in line]
    assert [line["step"] for line in lines] == [0, 2, 4, 6]
    for line, model in ((lines[0], lit), (lines[-1], adapted / "checkpoints/step-00000006")):
        scores = evaluate("zeroshot", library.load(model, "cpu"), general, templates="a {}").metrics
        assert {name: line[f"eval/general/{name}"] for name in scores} == scores


@pytest.mark.slow
def test_the_card_and_the_report_show_before_and_after(adapted, tmp_path):
    lines = [line for line in logged(adapted) if "eval/mean_recall" in line]
    kept = max(lines, key=lambda line: line["eval/mean_recall"])
    assert kept["step"] > 0
    before, after = (f"{line['eval/general/top1']:.1%}" for line in (lines[0], kept))
    vlp("export", adapted, "--format", "open_clip", "--out", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert f"| general/top1 | {before} | {after} |" in card
    assert "may be of no\nuse outside them" in card
    vlp("report", adapted, "--no-pictures", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f'general: top-1<td class="number">{before}<td class="number"><b>{after}' in page
    assert "Zero-shot classification: top-1 on" in page


@pytest.fixture
def scripted(monkeypatch):
    """The main score rises at every evaluation, and the general one falls."""
    general = {0: 0.9, 2: 0.88, 4: 0.87, 6: 0.3}

    def score(self, spec, weights, step):
        return Verdict({"mean_recall": step / 10, "general/top1": general[step]})

    monkeypatch.setattr(Scorer, "score", score)


def test_the_best_weights_stay_within_the_margin_across_a_resume(
    scripted, keys, catalogue, tmp_path, capsys
):
    guard = "eval.keep_within.general=0.02", "eval.at_start=false"
    words = quick_words("tiny/clip", catalogue, tmp_path, *keys, *guard)
    train_until([*words, "stop_at=2"])
    at_step_2 = weights(tmp_path)
    assert "needs general/top1 from before" in refused("train", *words, "eval.sets.general.limit=5")
    assert vlp("train", *words)["best"] == {"metric": "mean_recall", "score": 0.2, "step": 2}
    torch.testing.assert_close(weights(tmp_path), at_step_2, rtol=0, atol=0)
    assert "not kept: general/top1 fell from 90.0% to 87.0%" in capsys.readouterr().err


def test_without_a_margin_a_fall_is_still_said(scripted, keys, catalogue, tmp_path, capsys):
    assert quick("tiny/clip", catalogue, tmp_path, *keys)["best"]["step"] == 6
    said = capsys.readouterr().err
    assert said.count("has fallen") == 1
    assert "warning: general/top1 has fallen from 90.0% to 30.0%" in said


def test_adapting_with_no_second_set_is_remarked_on(lit, catalogue, tmp_path, capsys):
    quick("tiny/clip", catalogue, tmp_path, f"init_from={lit}")
    assert "No score will show what this pair forgets" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("eval.keep_within.genral=0.02", "Did you mean 'general'"),
        ("eval.sets.general.limt=3", "Did you mean 'eval.sets.general.limit'"),
        ("eval.sets.other.task=zeroshot", "Add eval.sets.other.data=VALUE"),
        ("eval.keep_within.general=2", "0.02 means two points"),
        ("eval.sets.general.data=nowhere", "nowhere"),
        ("eval={keep_best: null, keep_within: {general: 0.1}}", "so give that too"),
    ],
)
def test_a_wrong_set_is_refused(key, message, keys, catalogue, tmp_path):
    assert message in refused("train", *quick_words("tiny/clip", catalogue, tmp_path, *keys, key))


def test_a_blend_is_the_weighted_mean_with_the_scores_of_its_own_model(
    adapted, lit, general, tmp_path
):
    result = vlp("blend", lit, adapted, "--mixes", 0.25, "--out", tmp_path / "mix/model")
    start, tuned = weights(lit), weights(adapted)
    expected = {
        name: (0.75 * start[name].double() + 0.25 * each).float()
        if each.is_floating_point()
        else each
        for name, each in tuned.items()
    }
    torch.testing.assert_close(weights(tmp_path / "mix"), expected)
    assert [row["mix"] for row in result["mixes"]] == [0, 0.25, 1]
    for row, model in zip(result["mixes"], (lit, result["out"], adapted), strict=True):
        scores = evaluate("zeroshot", library.load(model, "cpu"), general, templates="a {}").metrics
        assert row["metrics"]["general/top1"] == scores["top1"]
    vlp("export", result["out"], "--format", "open_clip", "--out", tmp_path / "out")
    assert "whose share is 0.25" in (tmp_path / "out/README.md").read_text()


def test_a_blend_chooses_the_best_mix_within_the_margin(adapted, lit, catalogue):
    free = vlp("blend", lit, adapted)
    scores = {row["mix"]: row["metrics"] for row in free["mixes"]}
    assert free["mix"] == max(scores, key=lambda mix: scores[mix]["mean_recall"]) > 0
    # Towards the unadapted model, the catalogue's score is the one that falls.
    guard = "eval.keep_best=text_to_image_r10", "eval.keep_within.mean_recall=0"
    turned = vlp("blend", adapted, lit, f"eval.data={catalogue}", *guard)
    assert turned["mixes"][-1]["fallen"] == ["mean_recall"]
    assert not next(row for row in turned["mixes"] if row["mix"] == turned["mix"])["fallen"]


def test_a_blend_refuses_other_models_and_other_folders(
    adapted, lit, tower, siglip, tmp_path, capsys
):
    assert "is no fine-tuned" in refused("blend", siglip, adapted)
    assert "is no earlier blend" in refused("blend", lit, adapted, "--out", adapted / "model")
    vlp("blend", adapted, lit, "--out", tmp_path / "mix")
    assert "Name the start first" in capsys.readouterr().err
    assert "Add eval.data=DATA" in refused("blend", tower, tower)
    assert vlp("blend", tower, tower, "--out", tmp_path / "mix")["mix"] == 0.5
