"""`vlp.train.train` as a Python caller meets it."""

import json
import logging
import pickle
from pathlib import Path

import pytest
import yaml

from tests.support.objectives import Hungry
from tests.support.running import assert_identical, logged, quick, refused
from vlp import InputError, cli
from vlp.config import recipe_files
from vlp.train import dry_run, train
from vlp.train.resolve import resolve
from vlp.utils.typed_result import TypedResult


@pytest.fixture
def small(shards, tmp_path):
    """The overrides that `quick` gives the command, as a caller would write them."""
    engine = {"engine.device": "cpu", "engine.name": "torch"}
    sizes = {"train.steps": 2, "train.batch_size": 8}
    return {"data.train": shards, "run_dir": tmp_path / "run", **engine, **sizes}


@pytest.mark.slow
def test_it_trains_what_the_command_trains(small, shards, tmp_path):
    printed = quick("tiny/dcl", shards, tmp_path / "command")
    run = train("tiny/dcl", small)
    assert_identical(run.run_dir, tmp_path / "command")
    assert (run.steps, run.samples, run.model) == (2, 16, tmp_path / "run/model")
    assert run.history == logged(run.run_dir)
    assert run.loss == run.history[-1]["loss"] == printed["loss"]
    assert json.loads(json.dumps(run)).keys() == printed.keys()
    assert dry_run("tiny/dcl", small | {"run_dir": None}).loss == run.history[0]["loss"]


def test_a_recipe_is_a_name_a_file_or_a_dict(tmp_path):
    tree = {"base": "tiny/clip", "train": {"steps": 7}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
    expected = resolve("tiny/clip", ["train.steps=7"])
    assert expected.train.steps == 7
    assert resolve(tree) == resolve(tmp_path / "mine.yaml") == expected
    assert resolve(resolve("tiny/clip"), {"train.steps": 7}) == expected


def test_an_overrides_value_stays_what_the_caller_gave():
    overrides = {"run_dir": "007", "objective.name": Hungry, "objective.largest": 2}
    recipe = resolve("tiny/superclass", overrides)
    assert (recipe.run_dir, recipe.objective.name) == ("007", "tests.support.objectives:Hungry")


def test_an_objective_given_by_its_name_alone_takes_overrides():
    recipe = resolve({"base": "tiny/dcl", "objective": "clip"}, ["objective.embed_dim=24"])
    assert (recipe.objective.name, recipe.objective.embed_dim) == ("clip", 24)


def test_a_recipe_is_printed_with_its_header_and_reads_back():
    text = cli.run(["recipes", "cpu/superclass"]).text
    first_line = Path(recipe_files.built_in()["cpu/superclass"]).read_text().partition("\n")[0]
    assert first_line.startswith("# ") and text.startswith(first_line)
    assert resolve(yaml.safe_load(text)) == resolve("cpu/superclass")


def test_messages_go_through_logging_and_nowhere_else(small, caplog, capfdbinary):
    with caplog.at_level(logging.INFO, "vlp"):
        train("tiny/dcl", small)
    assert any(r.name == "vlp" and "2 steps of 8" in r.getMessage() for r in caplog.records)
    assert capfdbinary.readouterr() == (b"", b"")


def test_a_message_names_the_option_as_its_caller_would_give_it(small, tower, tmp_path):
    from vlp.evaluate import evaluate

    (table := tmp_path / "table.csv").write_text("first,second\n1,2\n")
    assert "--image-column" in refused("eval", "retrieval", tower, table)
    with pytest.raises(InputError, match=r"[^-.]image_column"):
        evaluate("retrieval", tower, table)
    with pytest.raises(InputError, match=r"eval\.image_column"):
        train("tiny/superclass", small | {"eval.data": table})


class Example(TypedResult):
    folder: Path
    count: int = 0


def test_a_result_is_typed_and_is_also_its_json():
    result = pickle.loads(pickle.dumps(Example(folder="a/b")))
    assert (result.folder, result.count) == (Path("a/b"), 0)
    assert json.dumps(result) == '{"folder": "a/b"}'
    assert not hasattr(Example(), "folder")
    with pytest.raises(TypeError, match="would hide"):
        type("Bad", (TypedResult,), {"__annotations__": {"items": int}})
