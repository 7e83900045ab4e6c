import csv
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.data import write
from tests.support.running import logged, run
from vlp.train.resolve import resolve

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "eval/ablate.py"
SPEC = importlib.util.spec_from_file_location("ablate", SCRIPT)
SPEC.loader.exec_module(ablate := importlib.util.module_from_spec(SPEC))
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
    *earlier, last = logged(folder)
    failed = {k: v for k, v in last.items() if not k.startswith("eval/")} | {"eval_error": "lost"}
    write(folder / "metrics.jsonl", "".join(json.dumps(x) + "\n" for x in [*earlier, failed]))
    figures = ablate.logged_figures(folder, resolve(str(folder / "config.yaml")).eval)
    assert figures["mean_recall"] == pytest.approx(last["eval/mean_recall"])


@pytest.mark.parametrize("study", sorted(ROOT.glob("eval/studies/*.yaml")), ids=lambda p: p.stem)
def test_the_projects_studies_resolve(study):
    read = ablate.Study.model_validate(ablate.recipe_files.read(str(study)))
    read.overrides += ["eval.data=DATA"]
    assert set(ablate.checked_columns(read)) >= set(read.columns or ["minutes"])


@pytest.mark.parametrize(
    ("study", "arguments", "cause"),
    [
        (None, [], "Give --study or --recipes"),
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
