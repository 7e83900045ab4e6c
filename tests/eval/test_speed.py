"""The speed benchmark's own parts: that its sides do equal work, and take fair turns."""

import importlib
import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.running import quick, weights
from vlp.models.io.model_folder import read_folder

COUNTER = "import time\nwhile True: time.sleep(0.02); print('line', flush=True)"


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "eval" / "speed")
    return importlib.import_module


def narrow(speed):
    sizes = {"width": 64, "layers": 2, "text_width": 64, "text_layers": 2}
    return speed("workloads").Towers(**sizes, patch=8, size=32, batch=12)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["superclass", "clip", "lit"])
def test_equal_weights_and_batches_give_the_peers_losses(speed, shards, objective):
    ours, theirs = speed("same_work").losses(objective, narrow(speed), shards)
    assert len(set(ours)) == 3
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_peer_that_does_other_work_stops_the_row(speed, shards, monkeypatch):
    monkeypatch.setattr(
        speed("same_work"), "adamw", lambda model, *_, **__: torch.optim.SGD(model.parameters())
    )
    with pytest.raises(RuntimeError, match="and its peer's"):
        speed("same_work").largest_gap("superclass", narrow(speed), shards)


def test_a_side_is_paused_outside_its_turns_and_ended_afterwards(speed, tmp_path):
    turns = speed("turns")
    with turns.running() as stack:
        (side := turns.Side([sys.executable, "-c", COUNTER], tmp_path / "a", "line")).start(stack)
        side.advance(2)
        other = turns.Side([sys.executable, "-c", COUNTER], tmp_path / "b", "line")
        written = side.output.read_text().count("line")
        turns.take_turns([other], 1, 2, 5)
        assert side.output.read_text().count("line") <= written + 1
        assert (len(other.seconds), other.process.is_running()) == (2, False)
    assert not side.process.is_running()


def test_a_side_that_dies_says_why(speed, tmp_path):
    side = speed("turns").Side([sys.executable, "-c", "1 / 0"], tmp_path / "a", "never")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        speed("turns").take_turns([side], 1, 1, 1)


def test_averaging_checkpoints(shards, tmp_path):
    kept = ["train.steps=3", "train.checkpoint_every=1", "train.keep_checkpoints=3"]
    quick("tiny/clip", shards, tmp_path / "run", *kept)
    script = runpy.run_path(str(Path(__file__).parents[2] / "eval/average_checkpoints.py"))
    assert script["main"]([str(tmp_path / "run"), "--out", str(tmp_path / "mean/model")]) == 0
    name, found = "joint.projection.weight", weights(tmp_path / "mean")
    each = [read_folder(path)[1][name] for path in (tmp_path / "run/checkpoints").iterdir()]
    torch.testing.assert_close(found[name], torch.stack(each).mean(0))


@given(st.integers(1, 1200), st.integers(1, 1000))
def test_the_search_comes_within_a_fifth_of_the_shortest_run(speed, needed, first):
    steps = speed("accuracy_rows").shortest(lambda steps: steps >= needed, first, most=1000)
    assert steps is None if needed > 1000 else needed <= steps <= 1.2 * needed


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["superclass", "clip"])
def test_accumulation_gives_the_losses_of_the_peers_whole_batch(speed, shards, objective):
    towers = replace(narrow(speed), batch=4, accumulation=3)
    ours, theirs = speed("same_work").losses(objective, towers, shards)
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_the_chart_spans_the_processors(speed, tmp_path):
    for name, ratios in {"a": {"clip": 2.5, "help": 0.3}, "b": {"clip": 1.8, "lit": 6.0}}.items():
        rows = [{"name": row, "ratio": ratio} for row, ratio in ratios.items()]
        (tmp_path / f"{name}.json").write_text(json.dumps({"rows": rows}))
    results = sorted(tmp_path.iterdir())
    assert speed("chart").ranges(results) == {"clip": (1.8, 2.5), "lit": (6.0, 6.0)}
    speed("chart").draw(*results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
