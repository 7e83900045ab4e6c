"""Paired intervals, and retrieval's intervals where captions repeat."""

import numpy as np
import pytest
from scipy import stats

from tests.support.data import class_folders
from tests.support.running import refused, vlp
from vlp import cli
from vlp.data import synthetic
from vlp.evaluate.metrics.paired import Outcomes, difference
from vlp.evaluate.tasks.retrieval import recalls


def test_81_queries_on_243_photos_have_the_interval_of_81():
    texts, owners = np.repeat(np.arange(81), 3), np.arange(243)
    ranks = np.where(texts < 47, 0, 20)
    scores = recalls({"text_to_image": ranks, "image_to_text": ranks}, owners, texts)
    assert scores["metrics"]["text_to_image_r1"] == pytest.approx(0.580, abs=1e-3)
    for name, count in {"text_to_image_r1": 81, "image_to_text_r1": 243}.items():
        expected = stats.binomtest(47 * count // 81, count).proportion_ci(method="wilson")
        assert scores["intervals"][name] == pytest.approx(expected, abs=1e-4)
    assert scores["intervals"]["mean_recall"] == pytest.approx((0.47, 0.68), abs=0.02)


def test_independent_queries_get_the_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 200)) < [[0.7], [0.6]]
    gap, interval = difference(Outcomes.of_mean(first), Outcomes.of_mean(second))
    assert gap == pytest.approx(first.mean() - second.mean())
    assert interval == pytest.approx(
        stats.ttest_rel(1.0 * first, 1.0 * second).confidence_interval()
    )


def simulated(generator, owners, texts, lead):
    """Two models that find the same images and texts hard, and each some of its own too."""
    images, distinct = owners.max() + 1, texts.max() + 1
    shared = generator.normal(size=images), generator.normal(size=distinct)
    outcomes = []
    for skill in (lead, 0):
        by_image, by_text = (each + generator.normal(size=len(each)) - skill for each in shared)
        of_caption = by_text[texts] + (by_image[owners] if distinct == len(texts) else 0)
        ranks = {"text_to_image": np.exp(2 * of_caption), "image_to_text": np.exp(2 * by_image)}
        outcomes.append(recalls(ranks, owners, texts)["outcomes"])
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owners", "texts"),
    [(np.repeat(np.arange(100), 5), np.arange(500)), (np.arange(243), np.repeat(np.arange(81), 3))],
    ids=["five captions", "a catalogue"],
)
def test_equal_models_are_told_apart_in_about_5_percent_of_trials(owners, texts, monkeypatch):
    # A model's own interval plays no part here, and takes most of the time.
    monkeypatch.setattr("vlp.evaluate.metrics.intervals.bootstrap", lambda *_: (0, 1))
    generator = np.random.default_rng(0)

    def claims(lead, trials):
        pairs = [simulated(generator, owners, texts, lead) for _ in range(trials)]
        names = "text_to_image_r1", "image_to_text_r1", "mean_recall"
        bounds = np.array([[difference(a[n], b[n])[1] for n in names] for a, b in pairs])
        return ((bounds[..., 0] > 0) | (bounds[..., 1] < 0)).mean(0)

    assert (rates := claims(0, 1000)) == pytest.approx([0.05] * 3, abs=0.02), rates
    assert claims(1, 50).min() > 0.8


def test_two_models_get_their_own_scores_a_gap_and_a_verdict(tower, siglip, shards, capsys):
    result = vlp("compare", siglip, tower, "--metric", "text_to_image_r10", shards)
    first, second = (vlp("eval", "retrieval", m, shards)["metrics"] for m in (siglip, tower))
    assert result["differences"].keys() == first.keys()
    for name, each in result["differences"].items():
        assert (each["first"], each["second"]) == (first[name], second[name])
        assert each["gap"] == pytest.approx(first[name] - second[name])
    assert result["better"] == "second"
    assert result["verdict"].startswith(f"{tower} is better, by ")
    assert cli.main(["compare", str(tower), str(tower), str(shards)]) == 0
    assert "does not tell the two apart" in capsys.readouterr().out


def test_a_task_with_classes_is_also_compared_class_by_class(tower, lit, tmp_path):
    data = class_folders(tmp_path, synthetic.SEEN[:3], 4)
    (data / "red_extra").mkdir()
    next(data.glob("*/0.png")).rename(data / "red_extra/0.png")
    result = vlp("compare", tower, lit, data, "--task", "zeroshot")
    assert result["wins"] + result["losses"] + result["ties"] == 4
    for each in result["differences"].values():
        assert each["gap"] == pytest.approx(each["first"] - each["second"])
    assert "the task zeroshot" in refused("compare", tower, lit, data)
    assert "no paired interval" in refused("compare", tower, lit, data, "--task", "tags")
    assert "Did you mean 'mean_recall'" in refused(
        "compare", tower, lit, data, "--metric", "recall"
    )
    assert "two models and their data" in refused("compare", tower, lit)


@pytest.mark.parametrize(
    ("flag", "value"), [("--metric", "top5"), ("--limit", 10), ("--task", "zeroshot")]
)
def test_two_results_refuse_a_flag_that_would_have_no_effect(flag, value):
    assert f"{flag} is for two models" in refused("compare", "a.json", "b.json", flag, value)
