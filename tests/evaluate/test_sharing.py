"""Features are computed once, by any number of ranks, and suites reuse whole results."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

from eval import suite as script
from tests.support.data import write
from tests.support.running import deepspeed, run, torchrun, train, vlp, weights
from tests.support.scenes import NAMES, scenes
from vlp import InputError
from vlp.evaluate import results

SCRIPTS = Path(__file__).parents[2] / "eval"


def test_all_probes_share_one_pass(tower, classes, pool, fresh_cache):
    def encoded(task, *flags):
        return vlp("eval", task, tower, classes, "--train", pool, *flags)["encoded_images"]

    assert 21 + 5 <= (shots := encoded("fewshot", "--shots", 1)) <= 21 + 15
    assert encoded("knn") == 21 + 125 - shots
    assert [encoded("linear"), encoded("fewshot"), encoded("attentive")] == [0, 0, 146]
    assert vlp("eval", "zeroshot", tower, classes)["encoded_images"] == 0


def test_the_cache_is_keyed_by_weights_preprocessing_and_files(
    tower, shards, classes, tmp_path, fresh_cache
):
    def scored(model, *flags):
        return vlp("eval", "zeroshot", model, classes, *flags)

    before = scored(tower)
    assert scored(shutil.copytree(tower / "model", tmp_path / "moved"))["encoded_images"] == 0
    train("tiny/superclass", shards, tmp_path / "other", "train.steps=1", "engine.name=torch")
    assert scored(tmp_path / "other")["encoded_images"] == 21
    assert scored(tower, "--image-size", 48)["encoded_images"] == 21
    for file in fresh_cache.glob("evaluation/*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert (scored(tower)["encoded_images"], scored(tower)["metrics"]) == (21, before["metrics"])
    shutil.copy2(classes / "red_star/0.png", classes / "blue_circle/0.png")
    after = scored(tower)
    assert after["encoded_images"] == 1
    assert after["metrics"] == scored(tower, "--no-cache")["metrics"] != before["metrics"]


def test_one_rank_and_two_give_the_same_scores_on_odd_sets(
    lit, shards, classes, pool, tmp_path, monkeypatch
):
    write(classes / "red_star/broken.png", "no")
    scenes(tmp_path, 7)
    names = write(tmp_path / "names.txt", "\n".join(NAMES))
    masked = {"data": str(tmp_path / "images"), "masks": str(tmp_path / "masks"), "image_size": 32}
    data = {
        "=shapes": {
            "data": str(classes),
            "train": "{pool}",
            "tasks": ["zeroshot", "knn", "attentive"],
        },
        "captions": {"data": str(shards), "limit": 45, "tasks": ["retrieval"]},
        "scenes": masked | {"classnames": str(names), "tasks": ["zeroshot-seg", "discovery"]},
    }
    # Its error strikes every rank, and all must go on to the next model.
    diverged = shutil.copytree(lit / "model", tmp_path / "diverged")
    broken = {k: v * torch.nan if k.startswith("image.") else v for k, v in weights(lit).items()}
    save_file(broken, diverged / "model.safetensors")
    models = {"diverged": str(diverged), "lit": str(lit)}
    suite = write(tmp_path / "suite.yaml", yaml.safe_dump({"models": models, "data": data}))
    tables = []
    for name, start, code in (("one", [sys.executable], 2), ("two", torchrun(2)[:-2], 1)):
        monkeypatch.setenv("VLP_CACHE", str(tmp_path / f"cache-{name}"))
        words = SCRIPTS / "suite.py", suite, f"pool={pool}", "--out", tmp_path / name
        assert run([*start, *words], code).stderr.count("It has diverged") == 6
        tables.append(json.loads((tmp_path / name / "table.json").read_text())["rows"])
    assert [row["samples"] for row in tables[1]] == [21, 21, 21, 45, 7, 7]
    for one, two in zip(*tables, strict=True):
        assert (one["rejected"], one["metrics"]) == (two["rejected"], pytest.approx(two["metrics"]))
    assert results.read(tmp_path / "two" / tables[1][0]["file"])["provenance"]["ranks"] == 2
    assert list(csv.reader((tmp_path / "two/table.csv").open()))[1][1] == "'=shapes zeroshot"

    done = run(
        [*deepspeed(2, "vlp"), "eval", "knn", lit, classes, "--train", pool, "--no-cache", "--json"]
    )
    (found,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert (found["metrics"], found["encoded_images"]) == (tables[0][1]["metrics"], 22 + 125)


def test_a_suite_skips_what_is_done_and_what_a_model_cannot_do(
    tower, shards, classes, pool, tmp_path, capsys
):
    train("tiny/dcl", shards, tmp_path / "dcl", "train.steps=1", "engine.name=torch")
    described = {
        "models": {
            "head": str(tower),
            "bare": {"model": str(tmp_path / "dcl"), "features": "projector"},
        },
        "data": {
            "shapes": {"data": str(classes), "train": str(pool), "tasks": ["zeroshot", "knn"]}
        },
    }
    suite, out = write(tmp_path / "suite.yaml", yaml.safe_dump(described)), tmp_path / "out"

    def printed(*flags):
        capsys.readouterr()
        assert script.main([str(suite), "--out", str(out), *flags]) == 0
        return capsys.readouterr()

    first = printed()
    assert (first.err.count("Scoring"), first.out.count("n/a")) == (3, 1)
    assert first.out == (out / "table.md").read_text()
    (classes / "red_star/0.png").unlink()
    assert printed("--models", "head").err.count("Scoring") == 2
    assert printed().err.count("Scoring") == 1
    pair = (
        max((out / "results").glob(f"{name}-shapes-knn*"), key=lambda p: p.stat().st_mtime)
        for name in ("head", "bare")
    )
    found = json.loads(run([sys.executable, SCRIPTS / "compare.py", *pair, "--json"]).stdout)
    assert found["wins"] + found["losses"] + found["ties"] == 3


def suite_rows(folder, model, keys):
    described = {"models": {"one": model}, "data": {"set": keys}}
    suite = write(folder / "suite.yaml", yaml.safe_dump(described))
    assert script.main([str(suite), "--out", str(folder / "out")]) == 0
    return json.loads((folder / "out/table.json").read_text())["rows"]


def test_a_suite_scores_each_cell_at_its_own_size(colours, tmp_path):
    scenes(tmp_path, 2)
    table = write(tmp_path / "table.csv", "image,caption\n000.png,red\n001.png,blue")
    tasks = ["retrieval", {"task": "retrieval", "name": "big", "image_size": 48}, "discovery"]
    keys = {"data": str(table), "masks": str(tmp_path / "masks"), "tasks": tasks}
    rows = suite_rows(tmp_path, {"model": str(colours), "image_size": 16}, keys)
    assert [row["image_size"] for row in rows] == [16, 48, 224]


def test_a_suite_notices_files_that_it_found_by_itself(colours, tmp_path, capsys):
    scenes(tmp_path, 2)
    keys = {"data": str(tmp_path / "images"), "masks": str(tmp_path / "masks")}

    def scored_anew():
        suite_rows(tmp_path, str(colours), keys | {"tasks": ["zeroshot-seg"]})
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
        suite = script.Suite(models={"one": "X"}, data={"set": {"data": "X", "tasks": [task]}})
        return next(iter(script.columns_of(suite).values()))[1]

    assert shown(task="knn", metrics="top5") == ["top5"]
    assert shown(task="fewshot", shots=[1, 5], metrics=["top1_5shot"]) == ["top1_5shot"]
    with pytest.raises(InputError, match="Did you mean 'top1'"):
        shown(task="knn", metrics=["top-1"])
    with pytest.raises(InputError, match="no task"):
        shown(name="knn")


@pytest.mark.parametrize("path", sorted((SCRIPTS / "suites").iterdir()), ids=lambda path: path.stem)
def test_the_built_in_suites_are_valid(path):
    tree = script.filled(
        yaml.safe_load(path.read_text()), dict.fromkeys(["data", "model", "tower"], "X")
    )
    for settings, shown in script.columns_of(script.Suite(**tree)).values():
        assert settings.data.startswith("X/")
        assert set(shown) <= set(script.METRICS[settings.task])


def test_a_comparison_on_a_worked_example():
    def result(name, scores):
        per_class = {f"c{number}": score for number, score in enumerate(scores)}
        return {"model": name, "per_class": per_class, "provenance": {"data": {"digest": ""}}}

    found = results.compare(
        result("a", [0.5] * 13), result("b", [0.5, 1, *(n / 25 for n in range(1, 12))])
    )
    assert (found["wins"], found["losses"], found["ties"]) == (11, 1, 1)
    assert [row["class"] for row in found["largest_gaps"]] == [f"c{n}" for n in range(1, 11)]
    assert found["largest_gaps"][0]["gap"] == -0.5
