"""`suite` and `compare`, as functions, as commands and as the released scripts."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from eval import suite as script
from tests.support.data import write
from tests.support.running import quick, refused, run, vlp
from tests.support.scenes import NAMES, scenes
from vlp import InputError, cli
from vlp.evaluate import evaluate
from vlp.studies import compare, paths, suite
from vlp.studies.suite_file import build_suite, columns_of

SCRIPTS = Path(__file__).parents[2] / "eval"


@pytest.mark.slow
def test_a_suite_skips_what_is_done_and_what_a_model_cannot_do(
    tower, shards, classes, pool, tmp_path, capsys
):
    quick("tiny/dcl", shards, tmp_path / "dcl")
    models = {"head": str(tower), "bare": {"model": str(tmp_path / "dcl"), "features": "projector"}}
    shapes = {"data": str(classes), "train": "{pool}", "tasks": ["zeroshot", "knn"]}
    file = write(
        tmp_path / "s.yaml", yaml.safe_dump({"models": models, "data": {"shapes": shapes}})
    )
    out = tmp_path / "out"

    def printed(main, *words):
        capsys.readouterr()
        assert main([*words, str(file), "--out", str(out), f"pool={pool}"]) == 0
        return capsys.readouterr()

    first = printed(cli.main, "suite")
    assert (first.err.count("Scoring"), first.out.count("n/a")) == (3, 1)
    assert first.out == (out / "table.md").read_text() == printed(script.main).out
    (classes / "red_star/0.png").unlink()
    assert printed(script.main, "--models", "head", "--device", "auto").err.count("Scoring") == 2
    assert printed(cli.main, "suite").err.count("Scoring") == 1

    result = suite(file, {"pool": pool}, out=out)
    assert result == vlp("suite", file, f"pool={pool}", "--out", out)
    assert (
        result.scores["head"]["shapes knn"] == evaluate("knn", tower, classes, train=pool).metrics
    )
    pair = [out / row["file"] for row in result.rows if row["column"] == "shapes knn"]
    by_script = json.loads(run([sys.executable, SCRIPTS / "compare.py", *pair, "--json"]).stdout)
    assert by_script == vlp("compare", *pair) == compare(*pair)
    assert by_script["wins"] + by_script["losses"] + by_script["ties"] == 3


def test_a_failed_model_is_named_and_the_others_are_scored(colours, classes, tmp_path, capsys):
    spec = {
        "models": {"lost": "nowhere", "colours": str(colours)},
        "data": {"shapes": {"data": str(classes), "tasks": ["zeroshot"]}},
    }
    result = suite(spec, out=tmp_path / "out")
    assert (list(result.scores), list(result.failures)) == (["colours"], ["lost"])
    assert "nowhere does not exist" in result.failures["lost"]
    words = [str(write(tmp_path / "s.yaml", yaml.safe_dump(spec))), "--out", str(result.out)]
    for main, command in ((cli.main, ["suite"]), (script.main, [])):
        capsys.readouterr()
        assert main([*command, *words]) == 2
        printed = capsys.readouterr()
        assert printed.out == result.table
        assert printed.err.count("lost: nowhere does not exist") == 1


def suite_rows(folder, model, keys):
    return suite({"models": {"one": model}, "data": {"set": keys}}, out=folder / "out").rows


def test_a_suite_scores_each_cell_at_its_own_size(colours, tmp_path):
    scenes(tmp_path, 2)
    table = write(tmp_path / "table.csv", "image,caption\n000.png,red\n001.png,blue")
    tasks = ["retrieval", {"task": "retrieval", "name": "big", "image_size": 48}, "discovery"]
    keys = {"data": table, "masks": tmp_path / "masks", "tasks": tasks}
    rows = suite_rows(tmp_path, {"model": colours, "image_size": 16}, keys)
    assert [row["image_size"] for row in rows] == [16, 48, 224]


@pytest.mark.slow
def test_a_suite_notices_files_that_it_found_by_itself(colours, tmp_path, capsys):
    scenes(tmp_path, 2)
    keys = {"data": tmp_path / "images", "masks": tmp_path / "masks", "tasks": ["zeroshot-seg"]}

    def scored_anew():
        assert len(suite_rows(tmp_path, colours, keys)) == 1
        return "Scoring" in capsys.readouterr().err

    write(tmp_path / "classnames.txt", "\n".join(NAMES))
    write(tmp_path / "zeroshot_classification_templates.txt", "{c}")
    assert [scored_anew(), scored_anew()] == [True, False]
    write(tmp_path / "classnames.txt", "\n".join(NAMES[::-1]))
    assert scored_anew()
    write(tmp_path / "zeroshot_classification_templates.txt", "a {c}")
    assert scored_anew()
    for result in (tmp_path / "out/results").iterdir():
        write(result, "{")
    assert scored_anew()


def test_a_suite_refuses_a_metric_that_would_stay_blank():
    def shown(**task):
        spec = script.Suite(models={"one": "X"}, data={"set": {"data": "X", "tasks": [task]}})
        return next(iter(script.columns_of(spec).values()))[1]

    assert shown(task="knn", metrics="top5") == ["top5"]
    assert shown(task="fewshot", shots=[1, 5], metrics=["top1_5shot"]) == ["top1_5shot"]
    with pytest.raises(InputError, match="Did you mean 'top1'"):
        shown(task="knn", metrics=["top-1"])
    with pytest.raises(InputError, match="no task"):
        shown(name="knn")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["smal"], "Did you mean 'small'?"),
        (["small", "data=X"], "Add tower=VALUE"),
        (["small", "data"], "Write name=value"),
        (["small", "--models", "ResNet18"], "Did you mean 'ResNet-18'?"),
        (["small", "data=nowhere", "--models", "ResNet-18"], "nowhere/cifar10/test does not exist"),
        ([paths.find("study", "dcl")], "needs the section `models`"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_loaded(words, cause, tmp_path):
    assert cause in refused("suite", *words, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_message_names_the_suites_key_and_not_a_flag(classes, tmp_path):
    spec = {"models": {"one": "X"}, "data": {"set": {"data": str(classes), "tasks": ["knn"]}}}
    file = write(tmp_path / "s.yaml", yaml.safe_dump(spec))
    assert "Add train=DATA" in refused("suite", file, "--out", tmp_path / "out")


@pytest.mark.parametrize(("name", "count"), [("image-only", 8), ("small", 5), ("superclass", 6)])
def test_the_built_in_suites_are_valid_and_keep_their_released_paths(name, count):
    values = dict.fromkeys(["data", "model", "tower"], "X")
    spec = build_suite(name, values)
    assert spec == build_suite(SCRIPTS / f"suites/{name}.yaml", values)
    assert [task.data[:2] for task, _ in columns_of(spec).values()] == ["X/"] * count


def test_a_variable_may_be_one_letter_and_templates_keep_their_braces():
    keys = {"data": "{d}/{x}", "templates": ["{d} {name}"], "tasks": ["zeroshot"]}
    spec = build_suite({"models": {"one": "X"}, "data": {"set": keys}}, {"d": "root"})
    assert spec.data["set"] == keys | {"data": "root/{x}"}


def test_a_comparison_on_a_worked_example():
    def result(name, scores):
        per_class = {f"c{number}": score for number, score in enumerate(scores)}
        rest = {"task": "knn", "data": "X", "provenance": {"data": {"digest": ""}}}
        return {"model": name, "per_class": per_class, **rest}

    gaps = compare(result("a", [0.5] * 13), result("b", [0.5, 1, *(n / 25 for n in range(1, 12))]))
    assert (gaps.wins, gaps.losses, gaps.ties) == (11, 1, 1)
    assert [row["class"] for row in gaps.largest_gaps] == [f"c{n}" for n in range(1, 11)]
    assert gaps.largest_gaps[0]["gap"] == -0.5


@pytest.mark.parametrize(("given", "cause"), [("nowhere", "not a file"), ({"top1": 1}, "whole")])
def test_a_comparison_refuses_what_is_no_result(given, cause):
    with pytest.raises(InputError, match=cause):
        compare(given, given)
