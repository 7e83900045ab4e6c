import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.data import encoded, write_tar
from tests.support.one_step import OneStep
from tests.support.running import logged, train, train_words
from vlp.objectives.base import CollapseSign, Step, Term
from vlp.objectives.dcl import Dcl
from vlp.train.monitor import collapse

SHORT = ["train.steps=8", "train.batch_size=16", "engine.name=torch"]


def figures(features):
    return collapse.figures({n: t.sum / t.over for n, t in collapse.moments(features).items()})


def test_spread_and_rank_are_those_of_the_singular_values():
    x = np.random.default_rng(0).normal(1, np.arange(1, 13), (200, 12))
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    shares = np.linalg.svd(unit - unit.mean(0), compute_uv=False)
    shares /= shares.sum()
    expected = {
        "feature_spread": np.sqrt(unit.var(0).sum()),
        "effective_rank": np.exp(-(shares * np.log(shares)).sum()),
    }
    assert figures(torch.from_numpy(x)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("width", [8, 768])
def test_equal_features_have_no_spread(width):
    numbers = figures(torch.linspace(-1, 2, width).repeat(32, 1))
    assert numbers["feature_spread"] < 0.01 and numbers["effective_rank"] < 2


def test_use_is_the_perplexity_of_a_mean_distribution():
    shares = torch.tensor([0.5, 0.5, 0, 0])
    numbers = collapse.figures(
        {"use/concepts": shares, "a/use/prototypes": shares, "house/x": shares}
    )
    assert numbers == pytest.approx({"concepts_in_use": 2, "a/prototypes_in_use": 2})


@pytest.mark.parametrize(
    ("name", "bad", "good", "words"),
    [
        ("feature_spread", 0.001, 0.5, "nearly the same features"),
        ("effective_rank", 1.1, 20, "one direction"),
        ("dino/prototypes_in_use", 1.0, 30, "one prototype"),
        ("concepts_in_use", 1.0, 3, "one concept"),
        ("concept_cosine", 1.0, 0.4, "all alike"),
        ("teacher_entropy", 1.0, 0.5, "prefers no prototype"),
    ],
)
def test_a_sign_that_lasts_after_the_start_is_named_once(name, bad, good, words, capsys):
    watch = collapse.CollapseWatch()
    for number, value in enumerate([bad] * 6 + [good, bad, bad, good] + [bad] * 10, 1):
        watch.see({name: value}, Step(number, 20, 64))
    (warning,) = capsys.readouterr().err.splitlines()
    assert words in warning and "at step 13" in warning


@pytest.mark.slow
def test_a_run_on_blank_images_warns_and_one_on_pictures_does_not(shards, tmp_path, capsys):
    train("tiny/slotmim", shards, tmp_path / "sound", *SHORT)
    assert "collapsing" not in capsys.readouterr().err
    signs = {"feature_spread", "effective_rank", "prototypes_in_use", "teacher_entropy"}
    assert all(signs <= line.keys() for line in logged(tmp_path / "sound"))

    black = encoded(Image.new("RGB", (32, 32)))
    blank = write_tar(tmp_path / "blank" / "0.tar", [(f"{n}.jpg", black) for n in range(20)])
    train("tiny/slotmim", blank, tmp_path / "run", *SHORT)
    assert "all images get nearly the same features" in capsys.readouterr().err


class Declaring(Dcl):
    """An outside objective with a sign of its own, and its own limit for a usual figure."""

    collapse_signs = (
        CollapseSign("dead_codes", "most codes are dead", above=0.5),
        CollapseSign("teacher_entropy", "the teacher is certain", below=0.1),
    )

    def forward(self, batch):
        figure = Term(torch.tensor(1.0), 1)
        statistics = {"dead_codes": figure, "teacher_entropy": figure}
        return super().forward(batch)._replace(statistics=statistics)


@pytest.mark.slow
@pytest.mark.parametrize("in_a_sum", [False, True])
def test_an_objective_declares_its_own_signs(in_a_sum, shards, tmp_path, capsys):
    keys = f"{{name: '{__name__}:Declaring', projector: [8]}}"
    objective = f"{{name: sum, parts: {{mine: {keys}}}}}" if in_a_sum else keys
    train("tiny/dcl", shards, tmp_path, *SHORT, f"objective={objective}")
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "collapsing" in line]
    assert f"most codes are dead ({'mine/' * in_a_sum}dead_codes is 1 at step 5)" in warning


@pytest.mark.parametrize("name", ["dino", "ibot", "slotcon", "slotmim", "cgssl"])
def test_each_declared_sign_names_a_figure_that_the_method_logs(name, shards):
    first = OneStep(train_words(f"tiny/{name}", shards, "unused", *SHORT), number=9, total=10)
    means = {key: term.sum / term.over for key, term in first.output.statistics.items()}
    declared = {sign.figure for sign in first.objective.collapse_signs}
    assert {"prototypes_in_use"} < declared <= collapse.figures(means).keys()
