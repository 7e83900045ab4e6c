"""The experiments on the papers' claims: their statistics, their rules and their command."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from eval.claims import __main__ as command
from eval.claims import questions, table
from eval.claims.estimates import Estimate, Scores
from eval.claims.image_only import coupling
from eval.claims.lab import RATES, best_rate
from tests.support.data import class_folders
from vlp.config.recipe_files import read_yaml
from vlp.evaluate.metrics.paired import Outcomes


def test_each_part_of_an_interval_is_students():
    figures = [0.31, 0.35, 0.3]
    by_seeds = Scores.of_runs(figures).estimate()
    assert by_seeds[1:] == pytest.approx(stats.ttest_1samp(figures, 0).confidence_interval())
    first, second = np.random.default_rng(0).random((2, 50))
    gap = (Scores([Outcomes.of_mean(first)]) - Scores([Outcomes.of_mean(second)])).estimate()
    assert gap[1:] == pytest.approx(stats.ttest_rel(first, second).confidence_interval())


@pytest.mark.parametrize(("seed_noise", "query_noise"), [(0.03, 0), (0, 0.3), (0.01, 0.1)])
def test_equal_methods_seldom_get_a_verdict_and_a_clear_lead_does(seed_noise, query_noise):
    generator = np.random.default_rng(0)

    def side(skill):
        chances = skill + generator.normal(0, seed_noise, (3, 1))
        chances = chances + generator.uniform(-query_noise, query_noise, 400)
        return Scores([*map(Outcomes.of_mean, generator.random((3, 400)) < chances)])

    def verdicts(lead):
        return Counter((side(0.4 + lead) - side(0.4)).estimate().verdict() for _ in range(300))

    assert verdicts(0)["not resolved"] >= 0.95 * 300
    assert verdicts(0.25)["agrees"] > 0.9 * 300 < verdicts(-0.25)["disagrees"]


@pytest.mark.parametrize("peak", RATES)
def test_the_search_ends_at_the_best_rate_with_its_neighbours_tried(peak):
    tried = []

    def score(rate):
        tried.append(rate)
        return -abs(math.log(rate / peak))

    assert best_rate(score) == peak
    place = RATES.index(peak)
    assert {*RATES[max(0, place - 1) : place + 2]} <= {*tried} and len(tried) == len({*tried})


def test_the_coupling_factors_variation_on_a_worked_example():
    late = np.array([[0.2, 0.4], [0.9, 0.5]])
    lines = [
        {"step": step, "coupling": q.mean(), "coupling_squared": (q**2).mean()}
        for step, q in zip((1, 5, 6, 10), [np.ones(2), np.ones(2), *late], strict=True)
    ]
    assert coupling(lines) == pytest.approx((0.5, stats.variation(late.ravel())))


def test_questions_follow_their_rule_and_are_balanced_for_each_object():
    captions = {f"dog{n}": ["A dog runs .", "Two puppies on grass"] for n in range(3)}
    captions |= {f"snow{n}": ["snow", "Snowy hills", "a dogma"] for n in range(9)}
    captions["unsure"] = ["a dog in the snow", "an animal"]
    asked = questions.questions(captions, 5)
    assert Counter((each.question, each.answer) for each in asked) == {
        (f"Is there {thing}?", answer): 3 for thing in ("a dog", "snow") for answer in ("yes", "no")
    }
    for image, question, answer in asked:
        assert image != "unsure" and (image[:-1] in question) == (answer == "yes")
    swapped = questions.with_other_images(asked)
    assert [each[1:] for each in swapped] == [each[1:] for each in asked]
    assert Counter(e.image for e in swapped) == Counter(e.image for e in asked) and swapped != asked
    said = [
        (talk["image"], question["value"], answer["value"])
        for talk in questions.conversations(asked)
        for question, answer in zip(*[iter(talk["conversations"])] * 2, strict=True)
    ]
    assert sorted(said) == sorted(asked)


def test_the_table_says_which_claims_were_not_run(tmp_path):
    gaps = {"code": Estimate(0.02, 0.01, 0.03), "paper": Estimate(-0.02, -0.03, -0.01)}
    table.keep(
        tmp_path,
        "ocl",
        table.Findings([["a"]], gaps | dict.fromkeys(["shape", "over mae"], Estimate(0, -1, 1))),
    )
    rows = [line.split("|")[-3:-1] for line in table.write(tmp_path).splitlines() if "|" in line]
    assert [[cell.strip() for cell in row] for row in rows if " to " in row[0]] == [
        ["2.0 (1.0 to 3.0)", "agrees"],
        ["0.0 (-100.0 to 100.0)", "not resolved"],
        ["-2.0 (-3.0 to -1.0)", "disagrees"],
        ["0.0 (-100.0 to 100.0)", "not resolved"],
    ]
    claims = [claim for own in read_yaml(table.CLAIMS).values() for claim in own]
    assert sum("not run" in row[1] for row in rows) == len(claims) - 2
    assert {claim.get("experiment") for claim in claims} <= {None, *command.EXPERIMENTS}


@pytest.mark.slow
def test_the_command_runs_an_experiment_into_the_table(tmp_path, capsys):
    for seed, split in enumerate(("train", "test")):
        class_folders(tmp_path / "cifar10" / split, [("red", "star"), ("blue", "ring")], 12, seed)
    words = [str(tmp_path), "--out", str(tmp_path / "out"), "--only", "dcl", "--seeds", "2"]
    assert command.main([*words, "--set", "train.samples=64"]) == 0
    assert len([*(tmp_path / "out/runs").iterdir()]) == 3 * 2 * 2
    printed = capsys.readouterr().out
    assert (tmp_path / "out/dcl.md").read_text() in printed
    (line,) = (each for each in printed.splitlines() if "Its mean at 256" in each)
    assert "with train.samples=64" in line and float(line.split("|")[-3].split()[0]) > 0
