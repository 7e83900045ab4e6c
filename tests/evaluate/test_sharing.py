"""Features are computed once, by any number of ranks."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

from tests.support.data import edited, write
from tests.support.running import deepspeed, run, torchrun, train, vlp, weights
from tests.support.scenes import NAMES, scenes
from vlp.evaluate import results

SCRIPTS = Path(__file__).parents[2] / "eval"


@pytest.mark.slow
def test_all_probes_share_one_pass(tower, classes, pool, fresh_cache):
    def encoded(task, *flags):
        return vlp("eval", task, tower, classes, "--train", pool, *flags)["encoded_images"]

    assert 21 + 5 <= (shots := encoded("fewshot", "--shots", 1)) <= 21 + 15
    assert encoded("knn") == 21 + 125 - shots
    assert [encoded("linear"), encoded("fewshot"), encoded("attentive")] == [0, 0, 146]
    assert vlp("eval", "zeroshot", tower, classes)["encoded_images"] == 0


@pytest.mark.slow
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
    for file in fresh_cache.glob("features/*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert (scored(tower)["encoded_images"], scored(tower)["metrics"]) == (21, before["metrics"])
    shutil.copy2(classes / "red_star/0.png", classes / "blue_circle/0.png")
    after = scored(tower)
    assert after["encoded_images"] == 1
    assert after["metrics"] == scored(tower, "--no-cache")["metrics"] != before["metrics"]


@pytest.mark.slow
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
    write(diverged / "config.json", json.dumps(edited(diverged / "config.json") | {"sha256": {}}))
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
