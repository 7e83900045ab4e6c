"""The pages, as headless Chromium shows them."""

import base64
import json
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.browser import HOSTILE, drawn
from tests.support.data import class_folders, jpeg, tree, write
from tests.support.running import (
    VLP,
    logged,
    quick,
    refused,
    started,
    train,
    train_words,
    vlp,
    wait_for,
)
from vlp.errors import InputError
from vlp.report import charts, names, scores, write_report
from vlp.report.runs import read_runs


@pytest.fixture(scope="module")
def hostile(shards, tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    rows = (
        f"{path},{HOSTILE} {path.stem}\n"
        for path in sorted((shards.parent / "images").iterdir())[:20]
    )
    vlp(
        "shards",
        "build",
        write(root / "t.csv", "image,caption\n" + "".join(rows)),
        "--out",
        root / "shards",
    )
    return root / "shards"


@pytest.mark.slow
def test_the_report_draws_all_its_parts_and_keeps_text_as_text(opened, hostile, tmp_path):
    runs, short = (
        [tmp_path / name for name in ("<i>tower", "lit", "slots")],
        ("train.steps=4", "engine.name=torch"),
    )
    train("tiny/superclass", hostile, runs[0], *short, "objective.vocabulary=seen")
    train(
        "tiny/lit",
        hostile,
        runs[1],
        *short,
        f"init_from={runs[0]}",
        f"eval.data={hostile}",
        "eval.every=2",
    )
    train("tiny/slotmim", hostile, runs[2], *short)
    classes = class_folders(tmp_path / "classes", [("red", "star"), ("blue", "ring")], 4)
    classnames = write(tmp_path / "names.txt", f"{HOSTILE}\nalert\n")
    for run in runs[:2]:
        vlp("eval", "zeroshot", run, classes, "--classnames", classnames)
    before = [tree(run) for run in runs]
    assert vlp("report", *runs, "--out", tmp_path / "report.html")["notes"] == []
    assert [tree(run) for run in runs] == before

    with opened(tmp_path / "report.html") as page:
        titles = page.locator(".charts figcaption").all_text_contents()
        assert titles[0] == f"Retrieval: text to image R@1 on {hostile.parent.name}/shards"
        assert {"Loss", "Learning rate", "Samples a second"} <= set(titles)
        assert page.locator("h2").all_text_contents()[:3] == ["Scores", "Curves", "Runs"]
        tasks = page.locator(".task h3").all_text_contents()
        assert tasks == ["Zero-shot classification", "Retrieval"]
        assert page.locator(".task img.chart:visible").count() == len(tasks)
        assert drawn(page, "img.chart") == len(titles) + len(tasks) + 1
        assert [drawn(page, f"img.{kind}") for kind in ("heat", "groups", "matches")] == [12, 6, 9]
        assert drawn(page, ".views img") == 8 * 4
        assert drawn(page, ".query img") >= 6 * 4
        text = page.locator("body").text_content()
        for expected in (
            HOSTILE,
            "<i>tower",
            "Commonest confusions",
            "lit against <i>tower",
            "miss: rank",
        ):
            assert expected in text
        keys = page.locator("#differences td:first-child").all_text_contents()
        assert "objective.name" in map(str.strip, keys)
        assert "train.steps" not in map(str.strip, keys)
        shades = dict(
            page.eval_on_selector_all(
                ".token", "all => all.map(e => [e.textContent, e.style.background])"
            )
        )
        assert shades["script"] == "rgba(245, 158, 11, 0)"  # every caption has it
        assert "rgba(245, 158, 11, 0.75)" in shades.values()  # the digit that is its own


def test_the_search_page(opened, lit, hostile, tmp_path):
    vlp("search", lit, hostile, HOSTILE, "--top", 4, "--out", tmp_path / "hits.html")
    with opened(tmp_path / "hits.html") as page:
        assert (page.locator("h1").text_content(), drawn(page, "img")) == (HOSTILE, 4)


@pytest.mark.slow
def test_a_run_that_is_still_going(shards, tmp_path):
    endless = (
        "train.steps=100000",
        "train.checkpoint_every=3",
        "objective.vocabulary=seen",
        "engine.name=torch",
    )
    with started(
        [*VLP, "train", *train_words("tiny/superclass", shards, tmp_path / "run", *endless)]
    ) as process:
        wait_for(lambda: len(logged(tmp_path / "run")) > 4, process)
        result = vlp("report", tmp_path / "run", "--out", tmp_path / "report.html")
        assert process.poll() is None
    assert result["notes"] == []
    assert "of 100,000, unfinished" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_long_log_gives_a_small_page_that_says_what_it_lacks(tower, tmp_path):
    run = tmp_path / "run"
    write(run / "config.yaml", (tower / "config.yaml").read_text())
    lines = (json.dumps({"step": step, "loss": 1 / step, "lr": None}) for step in range(1, 100_001))
    write(run / "metrics.jsonl", "\n".join([*lines, "torn", '{"step": 100001, "lo']))
    result = vlp("report", run, "--out", tmp_path / "report.html")
    assert result["bytes"] < 200_000
    assert ["cannot be read: 1." in result["notes"][0], "saved no model" in result["notes"][1]] == [
        True,
        True,
    ]
    assert "no earlier output" in refused("report", run, "--out", run / "config.yaml")
    write(tmp_path / "foreign/config.yaml", "objective: accuracy")
    assert "no recipe of vlp" in refused(
        "report", tmp_path / "foreign", "--out", tmp_path / "b.html"
    )
    assert "no config.yaml" in refused("report", tmp_path, "--out", tmp_path / "other.html")


def chart_texts(url):
    return re.findall(r"<text[^>]*>([^<]*)</text>", base64.b64decode(url.split(",")[1]).decode())


@pytest.mark.slow
def test_a_task_has_one_chart_that_names_each_data_set(opened, tower, tmp_path):
    run = shutil.copytree(tower, tmp_path / "run", ignore=shutil.ignore_patterns("evals"))
    expected = set()
    for seed, name in enumerate(("birds/test", "cars/test")):
        data = class_folders(tmp_path / name, [("red", "star"), ("blue", "ring")], 3 + seed, seed)
        expected |= {name, f"{vlp('eval', 'zeroshot', run, data)['metrics']['top1']:.1%}"}
    result = write_report(str(run), str(tmp_path / "report.html"), with_pictures=False)
    assert (result.runs, result.notes, result.bytes) == (["run"], [], result.out.stat().st_size)
    with opened(result.out) as page:
        (chart,) = page.locator(".task img.chart:visible").all()
        assert expected <= set(chart_texts(chart.get_attribute("src")))
    with pytest.raises(InputError, match="needs a run"):
        write_report([], result.out)


def test_scores_during_training_share_a_chart_and_name_their_data(tower, tmp_path):
    for name in "abc":
        write(tmp_path / name / "config.yaml", (tower / "config.yaml").read_text())
        lines = [{"step": n, "eval/top5": n / 5, "eval/top1": n / 10} for n in (1, 2)]
        write(tmp_path / name / "metrics.jsonl", "".join(f"{json.dumps(n)}\n" for n in lines))
    runs = read_runs([tmp_path / name for name in "abc"])
    for run, task in zip(runs, ("zeroshot", "zeroshot", "knn"), strict=True):
        run.recipe["eval"] = {"task": task, "data": f"/data/{run.name}/test"}
    runs[2].recipe["eval"]["keep_best"] = "top5"
    (zeroshot, knn), others = charts.curves(runs)
    assert {"top-1 on a/test", "top-1 on b/test"} <= set(chart_texts(zeroshot.url))
    assert (knn.title, others) == ("k-NN classification: top-5 on c/test", [])


def test_data_sets_get_names_that_tell_them_apart():
    sources = ["/data/coco/shards/val", "/data/flickr/shards/val", "/data/cifar/test", "a.csv"]
    expected = ["coco/shards/val", "flickr/shards/val", "cifar/test", "a.csv"]
    assert list(names.data_names(sources).values()) == expected


@pytest.mark.slow
def test_a_run_cannot_choose_a_module_for_the_report_to_import(tower, tmp_path, monkeypatch):
    run = shutil.copytree(tower, tmp_path / "run")
    recipe = run / "config.yaml"
    write(recipe, recipe.read_text().replace("name: superclass", "name: my_method:Mine"))
    source = "from vlp.objectives import objective_class\nMine = objective_class('superclass')\n"
    monkeypatch.syspath_prepend(write(tmp_path / "code/my_method.py", source).parent)
    changed, note = write_report(run, tmp_path / "a.html").notes
    assert "config.yaml" in changed
    assert "allow_import='my_method'" in note and "my_method" not in sys.modules
    assert write_report(run, tmp_path / "a.html", allow_import="my_method").notes == [changed]
    del sys.modules["my_method"]


@pytest.mark.slow
def test_a_tower_of_ones_own_gets_its_pictures_once_it_is_allowed(shards, tmp_path):
    module = "tests.models.own_classes"
    tower = f"model.image={module}:Map", "model.image.size=16"
    quick("tiny/superclass", shards, tmp_path / "run", *tower, "objective.vocabulary=seen")
    words = "report", tmp_path / "run", "--out", tmp_path / "a.html"
    assert "--allow-import" in vlp(*words)["notes"][0]
    assert vlp(*words, "--allow-import", module)["notes"] == []
    assert 'class="matches"' in (tmp_path / "a.html").read_text()


def test_thinning_a_curve_keeps_its_spikes():
    values = np.ones(100_000)
    values[[5, 77_777]] = 9, -3
    steps, means, lows, highs = charts.binned(np.stack([np.arange(100_000), values]))
    assert (len(steps), lows.min(), highs.max()) == (400, -3, 9)
    assert means.mean() == pytest.approx(values.mean())


def test_retrieval_examples_show_images_that_their_source_embeds(lit, tmp_path):
    run, source = shutil.copytree(lit, tmp_path / "run"), tmp_path / "test.parquet"
    shutil.rmtree(run / "evals", ignore_errors=True)
    pairs = {"image": [jpeg(n) for n in range(6)], "caption": [f"star {n}" for n in range(6)]}
    pq.write_table(pa.table(pairs), source)
    vlp("eval", "retrieval", run, source)
    (section,) = scores.sections(read_runs([run]), pictures=True)
    assert {bool(each["image"]["url"]) for each in section["examples"][0]} == {True}


def test_classes_are_compared_like_with_like(tower, labelled_shards, tmp_path):
    first, second, renamed = paths = [tmp_path / name for name in "abc"]
    for path in paths:
        shutil.copytree(tower, path, ignore=shutil.ignore_patterns("evals", "checkpoints"))
    swapped = write(tmp_path / "swapped.txt", "red star\nblue circle\n")
    others = write(tmp_path / "others.txt", "red\nblue\n")
    vlp("eval", "zeroshot", first, labelled_shards, "--classnames", swapped)
    for path in (first, second):
        vlp("eval", "zeroshot", path, labelled_shards)
    vlp("eval", "zeroshot", renamed, labelled_shards, "--classnames", others)
    runs = read_runs(paths)
    runs[0].results.sort(key=lambda result: not result["provenance"]["settings"].get("classnames"))
    (section,) = scores.sections(runs, pictures=False)
    assert [(each["run"], each["ties"]) for each in section["comparisons"]] == [(1, 2)]
    assert ["other names" in "".join(run.notes) for run in runs] == [False, False, True]
