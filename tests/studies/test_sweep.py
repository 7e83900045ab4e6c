"""`sweep`, as a function, as a command and as the released script."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest

from eval import ablate, suite
from tests.support.data import write
from tests.support.running import logged, run, vlp
from vlp import InputError, cli
from vlp.studies import paths, sweep
from vlp.studies.study_file import build_study, checked_columns, override_words
from vlp.train.resolve import resolve

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "eval"
SCRIPT = SCRIPTS / "ablate.py"
STUDY = """
overrides: [train.steps=3, train.batch_size=8, engine.name=torch, objective.vocabulary=seen]
seeds: [0, 1]
columns: [start/mean_recall, mean_recall, minutes]
rows:
  CLIP: [tiny/clip, eval.at_start=true]
"""


def words(shards, folder, *more):
    data = [f"data.train={shards}", f"eval.data={shards}"]
    return [*data, "--study", str(write(folder / "study.yaml", STUDY)), "--out", str(folder), *more]


@pytest.fixture(scope="module")
def finished(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    printed = run([sys.executable, SCRIPT, *words(shards, folder)]).stdout
    assert printed == (folder / "table.md").read_text()
    return folder


def test_the_table_has_the_mean_and_the_spread_of_the_runs(finished):
    logs = [logged(folder) for folder in (finished / "runs").iterdir()]
    (row,) = csv.DictReader((finished / "table.csv").read_text().splitlines())
    assert (row["row"], row["seeds"], row["samples"]) == ("CLIP", "2", "24")
    for column, line in (("start/mean_recall", 0), ("mean_recall", -1)):
        one, two = (log[line]["eval/mean_recall"] for log in logs)
        mean, spread = (one + two) / 2, abs(one - two) / 2**0.5
        assert float(row[f"{column} mean"]) == pytest.approx(mean)
        assert float(row[f"{column} deviation"]) == pytest.approx(spread)
        assert f"{100 * mean:.1f}% ± {100 * spread:.1f}" in (finished / "table.md").read_text()
    assert any(float(row[f"{column} deviation"]) for column in ("start/mean_recall", "mean_recall"))


def test_finished_runs_are_not_repeated(finished, shards, tmp_path, capsys):
    copy = shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns("output.txt"))
    assert ablate.main(words(shards, copy)) == 0
    assert capsys.readouterr().out == (finished / "table.md").read_text()
    assert not list(copy.glob("runs/*/output.txt"))


def test_a_failed_row_is_named_and_the_others_are_in_the_table(finished, shards, tmp_path, capsys):
    copy = shutil.copytree(finished, tmp_path / "copy")
    vary = ["--vary", "data.train=nowhere eval.at_start=true", "--recipes", "tiny/superclass"]
    assert ablate.main(words(shards, copy, "--seeds", "1", *vary)) == 2
    assert "seed 1: vlp: nowhere does not exist" in capsys.readouterr().err
    assert list(json.loads((copy / "table.json").read_text())["runs"]) == ["CLIP"]
    assert "±" not in (copy / "table.md").read_text()


def test_a_run_whose_evaluation_failed_is_scored_without_training_again(finished, tmp_path):
    folder = shutil.copytree(next((finished / "runs").iterdir()), tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")  # They would show that the log was edited.
    *earlier, last = logged(folder)
    failed = {k: v for k, v in last.items() if not k.startswith("eval/")} | {"eval_error": "lost"}
    write(folder / "metrics.jsonl", "".join(json.dumps(x) + "\n" for x in [*earlier, failed]))
    figures = ablate.logged_figures(folder, resolve(str(folder / "config.yaml")).eval)
    assert figures["mean_recall"] == pytest.approx(last["eval/mean_recall"])


def test_the_function_and_the_command_reuse_the_scripts_runs(finished, shards, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns("output.txt"))
    study = copy / "study.yaml"
    result = sweep(study, {"data.train": shards, "eval": {"data": shards}}, out=copy)
    data = [f"data.train={shards}", f"eval.data={shards}"]
    assert (
        result
        == vlp("sweep", study, "--out", copy, *data)
        == vlp("sweep", "--out", copy, study, *data)
    )
    assert not list(copy.glob("runs/*/output.txt"))
    assert (result.table, result.failures) == ((finished / "table.md").read_text(), {})
    one, two = (logged(each["run_dir"])[-1]["eval/mean_recall"] for each in result.runs)
    assert [(each["seed"], each["mean_recall"]) for each in result.runs] == [(0, one), (1, two)]
    assert result.means["CLIP"]["mean_recall"] == pytest.approx((one + two) / 2)
    assert result.deviations["CLIP"]["mean_recall"] == pytest.approx(abs(one - two) / 2**0.5)


def test_the_command_needs_no_study_and_exits_2_when_a_run_fails(tmp_path, capsys):
    words = ["sweep", "data.train=nowhere", "eval.data=x", "--recipes", "tiny/clip", "--seeds", "3"]
    assert cli.main([*words, "--out", str(tmp_path), "--json"]) == 2
    failures = json.loads(capsys.readouterr().out)["failures"]
    assert "nowhere does not exist" in failures["tiny/clip, seed 3"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"optimizer.lr": 1e-5, "data.crop_area": (0.5, 1), "data.flip": False},
        {"data": {"train": Path("../a b")}, "run_dir": "007", "init_from": None},
        {"objective": "siglip", "model.image.args": {"eps": 1e-5, "name": "1", "sizes": [1, 2]}},
        {"train.epochs": 2, "eval": {"task": "zeroshot", "data": "x", "templates": ["a {}, b"]}},
    ],
)
def test_a_dict_of_overrides_reaches_the_subprocess_unchanged(overrides):
    assert resolve("tiny/clip", override_words(overrides)) == resolve("tiny/clip", overrides)


def test_each_recipe_and_variant_is_a_row():
    study = build_study(None, recipes=["a", "b"], vary=[{"optimizer.lr": 0.1}, "x=1 y='2 3'"])
    assert study.rows == {
        "a optimizer.lr=0.1": ["a", "optimizer.lr=0.1"],
        "a x=1 y='2 3'": ["a", "x=1", "y=2 3"],
        "b optimizer.lr=0.1": ["b", "optimizer.lr=0.1"],
        "b x=1 y='2 3'": ["b", "x=1", "y=2 3"],
    }


@pytest.mark.parametrize("name", paths.built_in("study"))
def test_the_built_in_studies_resolve(name):
    study = build_study(name, "eval.data=DATA")
    assert checked_columns(study) == study.columns


@pytest.mark.parametrize("name", ["dcl", "fast", "image-only", "superclass"])
def test_the_released_studies_keep_their_paths(name):
    assert build_study(SCRIPTS / f"studies/{name}.yaml") == build_study(name)


def test_the_scripts_keep_their_released_names():
    shared = {"VERSION", "write_tables", "main"}
    of_ablate = "COSTS Study read_study checked_columns words_of vlp_train measure logged_figures"
    of_suite = "ModelEntry Suite filled read_suite columns_of for_model Scorer run_suite"
    assert {*shared, *of_ablate.split(), "ablate"} <= vars(ablate).keys()
    assert {*shared, *of_suite.split()} <= vars(suite).keys()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"study": "dlc"}, "Did you mean 'dcl'?"),
        ({"study": {"row": {}}}, "Did you mean 'rows'?"),
        ({"vary": "optimizer.lr=1"}, "vary has no recipe to change. Add recipes"),
        ({"recipes": "tiny/clip", "jobs": 0}, "jobs=0"),
        ({"recipes": "tiny/clip", "seeds": 3}, "seeds: Input should be a valid list"),
    ],
)
def test_bad_arguments_are_named_as_python_spells_them(keywords, cause, tmp_path):
    with pytest.raises(InputError) as refusal:
        sweep(**keywords, out=tmp_path)
    assert cause in str(refusal.value)
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize(
    ("study", "arguments", "cause"),
    [
        (None, [], "Give a study or --recipes"),
        (None, ["--study", "nowhere.yaml"], "does not exist"),
        (None, ["--recipes", "tiny/clip"], "eval.data=DATA"),
        (None, ["--recipes", "tiny/clip", "--vary", "optimizer.rl=1"], "optimizer.lr"),
        (None, ["--recipes", "tiny/clip", "--vary", "run_dir='a"], "No closing quotation"),
        (STUDY, ["--vary", "optimizer.lr=1"], "--recipes"),
        (STUDY, ["eval.data=x", "--columns", "mean_recal"], "Did you mean 'mean_recall'?"),
        (STUDY, ["--out", str(SCRIPT)], "is a file"),
        (STUDY + "  CLIP: [tiny/clip]\n", [], "'CLIP' stands twice"),
        ("rows: {a: tiny/clip}", [], "rows.a"),
        ("rows: {a: []}", [], "Each row needs a recipe"),
        ("rows: [", [], "not valid YAML"),
    ],
)
def test_bad_input_exits_2_before_any_run(tmp_path, capsys, study, arguments, cause):
    given = ["--study", str(write(tmp_path / "study.yaml", study))] if study else []
    assert ablate.main(["--out", str(tmp_path / "out"), *given, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()
