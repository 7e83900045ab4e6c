"""Damage any file that vlp stores: each command gives its clean result, or names that file."""

import csv
import itertools
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import vlp as library
from tests.support import running
from tests.support.data import captioned_table, damage_images, read_samples, tree, write
from tests.support.running import losses, quick, refused, vlp
from tests.support.servers import http_server
from vlp import InputError
from vlp.evaluate import results

pytestmark = pytest.mark.usefixtures("fresh_cache")
STRICT = ["train.steps=7", "data.max_damaged=0"]
SEEN = "objective.vocabulary=seen"
_numbers = itertools.count()


def flipped(data, generator):
    data = bytearray(data)
    for _ in range(3):
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
    return bytes(data)


def zeroed(data, generator):
    start, length = generator.randrange(len(data)), 1 + len(data) // 20
    return data[:start] + bytes(len(data[start : start + length])) + data[start + length :]


DAMAGE = {
    "flipped bytes": flipped,
    "zeros": zeroed,
    "cut short": lambda data, generator: data[: generator.randrange(len(data))],
    "removed": lambda *_: None,
}


def new(name):
    return Path(f"{name}-{next(_numbers)}")


def trained(recipe, *overrides, shards="shards"):
    quick(recipe, shards, folder := new("run"), *STRICT, *overrides)
    return losses(folder)


def resumed():
    """Two more steps of a copy of the stored run. From an older checkpoint it would take four."""
    folder = shutil.copytree("run", new("run"))
    quick("tiny/superclass", "shards", folder, SEEN, *HELD, "train.steps=6", "train.lengthen=true")
    return losses(folder)[-2:], running.weights(folder)["head.bias"].tolist()


def embedded():
    vlp("embed", "run/model", "shards", "--out", out := new("rows").with_suffix(".npy"))
    return np.load(out).round(4).tolist()


def rebuilt(source="shards"):
    vlp("shards", "build", source, "--out", out := new("shards"))
    return read_samples(out), (out / "classnames.txt").read_text()


def filtered():
    vlp(
        "shards",
        "filter",
        "shards",
        "--model",
        "run/model",
        "--keep",
        0.5,
        "--out",
        out := new("f"),
    )
    return read_samples(out)


def counted():
    vlp("shards", "idf", "shards", "--out", out := new("idf"))
    return out.read_text()


def scores(task, *flags, data="shards"):
    found = vlp("eval", task, "run/model", data, *flags)
    return found["metrics"], found["samples"], found.get("per_class")


def exported():
    vlp("export", "run/model", "--format", "timm", "--out", out := new("export"))
    return (out / "model.safetensors").read_bytes()


HELD = ["optimizer.decay=hold", "optimizer.cooldown=0", "train.checkpoint_every=2"]
COMMANDS = {
    "train": lambda: trained("tiny/superclass", SEEN),
    "offline": lambda: trained(
        "tiny/superclass", SEEN, "objective.idf=offline", "objective.idf_table=idf.json"
    ),
    "lit": lambda: trained("tiny/lit", "init_from=run/model", SEEN),
    "resume": resumed,
    "retrieval": lambda: scores("retrieval"),
    "zeroshot": lambda: scores("zeroshot", "--template", "a {}"),
    "knn": lambda: scores("knn", "--train", "shards", "--k", 3),
    "embed": embedded,
    "build": rebuilt,
    "filter": filtered,
    "idf": counted,
    "export": exported,
    "result": lambda: dict(results.read(Path("result.json"))),
    "remote train": lambda: trained("tiny/superclass", SEEN, shards=os.environ["SHARDS_URL"]),
    "remote build": lambda: rebuilt(os.environ["SHARDS_URL"]),
}
OF_SHARDS = ["train", "lit", "retrieval", "zeroshot", "embed", "build", "filter", "idf"]
OF_MODEL = ["lit", "retrieval", "embed", "filter", "export", "resume"]
REMOTE = ["remote train", "remote build"]
# A stored file -> the commands that read it
READERS = {
    "shards/shard-000001.tar": OF_SHARDS,
    "shards/vlp-index.json": OF_SHARDS,
    "shards/vlp-index/shard-000001.tar.spans": OF_SHARDS,
    "shards/vlp-build.json": ["retrieval", "zeroshot", "build"],
    "shards/vlp-group.txt": ["retrieval"],
    "shards/classnames.txt": ["zeroshot", "knn", "build"],
    "run/model/model.safetensors": OF_MODEL,
    "run/model/config.json": OF_MODEL,
    "run/config.yaml": ["resume"],
    "run/metrics.jsonl": ["resume"],
    "run/checkpoints/step-00000004/state.json": ["resume"],
    "run/checkpoints/step-00000004/weights.safetensors": ["resume"],
    "run/checkpoints/step-00000004/optimizer.safetensors": ["resume"],
    "idf.json": ["offline"],
    "result.json": ["result"],
    "cache/features/*/*.safetensors": ["lit", "knn", "retrieval", "embed", "filter"],
    "cache/captions/*": ["lit"],
    "cache/token-counts/*.npy": ["train"],
    "cache/shards/*.tar": REMOTE,
    "cache/index/*.spans": REMOTE,
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """48 labelled pictures in groups of two, with a run on them, an IDF table and a result."""
    source, root = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("stored")
    rows = list(csv.reader(captioned_table(source, 48).read_text().splitlines()))[1::3]
    with (source / "table.csv").open("w", newline="") as file:
        more = [(*row, ("ant", "bee", "cat")[n % 3], n // 2) for n, row in enumerate(rows)]
        csv.writer(file).writerows([("image", "caption", "label", "sku"), *more])
    flags = [
        "--shard-samples",
        16,
        "--val-fraction",
        0.01,
        "--group-column",
        "sku",
        "--label-column",
        "label",
    ]
    vlp("shards", "build", source / "table.csv", "--out", source / "built", *flags)
    shutil.copytree(source / "built/train", root / "shards")
    shutil.copy(source / "built/vlp-build.json", root / "shards")
    quick("tiny/superclass", root / "shards", root / "run", SEEN, *HELD, "train.steps=4")
    vlp("shards", "idf", root / "shards", "--out", root / "idf.json")
    results.write(root / "result.json", vlp("eval", "retrieval", root / "run", root / "shards"))
    return root


@pytest.fixture
def here(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path, dirs_exist_ok=True))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", READERS)
def test_there_is_no_third_outcome(pattern, here, monkeypatch):
    with http_server(Path("shards").absolute()) as server:
        monkeypatch.setenv("SHARDS_URL", server.url)
        clean = {name: COMMANDS[name]() for name in READERS[pattern]}
        path = min(Path().glob(pattern))
        intact = path.read_bytes()
        for (kind, damage), name in itertools.product(DAMAGE.items(), clean):
            data = damage(intact, random.Random(f"{pattern} {kind} {name}"))
            path.unlink(missing_ok=True)  # A mapping of the old file must keep its bytes.
            if data is not None:
                path.write_bytes(data)
            try:
                assert COMMANDS[name]() == clean[name], (kind, name)
            except (InputError, FileNotFoundError) as error:
                assert path.name in str(error), (kind, name)
                assert not pattern.startswith("cache"), "a cache is made again"


def test_a_rebuild_refuses_damage_or_leaves_it_out_on_request(here):
    keys = damage_images("shards/shard-000001.tar", 2)
    message = refused("shards", "build", "shards", "--out", "again")
    assert "shard-000001.tar is damaged: 2 of its samples" in message
    built = vlp("shards", "build", "shards", "--out", "again", "--skip-damaged")
    assert (built["samples"], built["rejected_by_reason"]) == (44, {"checksum mismatch": 2})
    assert [each["sample"] for each in vlp("shards", "verify", "shards")["damage"]] == keys


def test_a_scan_reads_a_shard_whose_time_says_that_it_is_unchanged(here, capsys):
    shard = Path("shards/shard-000001.tar")
    times = shard.stat()
    shard.write_bytes(shard.read_bytes().replace(b'"captions"', b'"CAPTIONS"', 1))
    os.utime(shard, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not vlp("shards", "verify", "shards")["ok"]
    vlp("shards", "index", "shards", "--scan")
    assert "now accepted: shard-000001.tar" in capsys.readouterr().err
    assert vlp("shards", "verify", "shards")["ok"]


def test_verify_blames_damaged_spans_and_not_their_shard(here):
    spans = Path("shards/vlp-index/shard-000001.tar.spans")
    intact = spans.read_bytes()
    spans.write_bytes(intact[:-100] + bytes(100))
    (damage,) = vlp("shards", "verify", "shards")["damage"]
    assert damage["shard"].endswith(".spans")
    vlp("shards", "index", "shards")
    assert spans.read_bytes() == intact


def test_files_that_people_edit_still_open(here):
    write("shards/classnames.txt", "a small ant\r\na bee\r\na cat")
    assert set(scores("zeroshot")[2]) == {"a small ant", "a bee", "a cat"}
    config = json.loads(Path("run/model/config.json").read_text())
    config["image"]["crop_fraction"] = 0.5
    write("run/model/config.json", json.dumps(config))
    assert 'delete its last key, "digest"' in refused("eval", "retrieval", "run", "shards")
    del config["digest"]
    write("run/model/config.json", json.dumps(config))
    assert library.load("run", "cpu").network.image.spec.crop_fraction == 0.5


def test_the_training_command_rewrites_a_damaged_model(here):
    before = tree("run/model")
    write("run/model/model.safetensors", before["model.safetensors"][:-8] + bytes(8))
    assert "model.safetensors does not match its checksum" in refused(
        "embed", "run", "shards", "--out", "a.npy"
    )
    quick("tiny/superclass", "shards", "run", SEEN, *HELD, "train.steps=4")
    assert tree("run/model") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("metrics.jsonl", '"samples": 8,', '"samples": 9,'),
        ("config.yaml", "lr: 0.002", "lr: 0.003"),
    ],
)
def test_a_report_names_a_log_or_a_recipe_that_has_changed(here, name, old, new):
    assert vlp("report", "run", "--out", "a.html", "--no-pictures")["notes"] == []
    write(f"run/{name}", Path("run", name).read_text().replace(old, new))
    (note,) = vlp("report", "run", "--out", "a.html", "--no-pictures")["notes"]
    assert f"{name} is not what the run wrote" in note
