"""The same shards give the same result from a folder, a web server, a bucket, FTP or a command."""

import csv
import json
import shutil

import fsspec
import pytest

from tests.objectives.contract.cases import CASES
from tests.support.data import class_folders, pairs, tree, write, write_tar
from tests.support.running import assert_identical, quick, refused, vlp
from tests.support.servers import ftp_server, http_server, s3_server
from vlp.data.shards.index import open_shards
from vlp.evaluate import evaluate
from vlp.evaluate.settings import TASKS

pytestmark = pytest.mark.usefixtures("fresh_cache")
EPOCH = ["train.steps=9", "train.batch_size=10", "objective.vocabulary=seen"]
# A task -> the recipe of its model, its data, and its options
TRIED = {
    "zeroshot": ("clip", "classes/val", {}),
    "retrieval": ("clip", "classes/val", {}),
    "fewshot": ("clip", "classes/val", {"train": "classes/train", "shots": 2}),
    "knn": ("clip", "classes/val", {"train": "classes/train", "k": 3}),
    "linear": ("clip", "classes/val", {"train": "classes/train", "weight_decay": 0.1}),
    "attentive": ("clip", "classes/val", {"train": "classes/train"}),
    "multilabel": ("clip", "boxes", {}),
    "tags": ("head", "classes/val", {}),
    "classify": ("finetune", "classes/val", {}),
    "segment": ("upernet", "masks", {}),
    "zeroshot-seg": ("clip", "others-masks", {}),
    "linear-seg": ("clip", "masks", {"train": "masks"}),
    "discovery": ("clip", "masks", {"clusters": 3}),
    "detect": ("maskrcnn", "boxes", {"limit": 6}),
    "vqa": ("llava", "conversations", {"limit": 6, "max_tokens": 3}),
    "caption": ("llava", "classes/val", {"limit": 6, "max_tokens": 3}),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, mask_shards, box_shards, conversation_shards):
    """Sets of shards whose scores depend on the files beside them."""
    root, source = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("source")
    class_folders(source, [("red", "star"), ("blue", "circle")], 16)
    with (source / "t.csv").open("w", newline="") as file:
        paths = enumerate(sorted(source.glob("*/*.png")))
        rows = [(p, f"a {p.parent.name} {n}", p.parent.name, n // 4) for n, p in paths]
        csv.writer(file).writerows([("image", "caption", "label", "sku"), *rows])
    split = ["--val-fraction", 0.5, "--group-column", "sku", "--label-column", "label"]
    vlp("shards", "build", source / "t.csv", "--out", root / "classes", *split)
    write(root / "classes/zeroshot_classification_templates.txt", "one {c}\nthe {c}\n")
    for name, built in {"masks": mask_shards, "boxes": box_shards}.items():
        shutil.copytree(built, root / name)
    shutil.copytree(conversation_shards, root / "conversations")
    shutil.copytree(mask_shards, root / "others-masks", ignore=shutil.ignore_patterns("vlp-[bm]*"))
    shutil.copy(mask_shards.parent / "masks/classnames.txt", root / "others-masks")
    return root


@pytest.fixture(scope="module")
def roots(site, tmp_path_factory):
    log = tmp_path_factory.mktemp("s3") / "log"
    with s3_server(log) as keys, http_server(site) as web, pytest.MonkeyPatch.context() as patch:
        for name, value in keys.items():
            patch.setenv(name, value)
        # A client that another test made would still point at that test's server.
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        fsspec.filesystem("s3").put(str(site), "bucket/site", recursive=True)
        yield str(site), web.url, "s3://bucket/site"
        fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture(scope="module")
def model(site, shards, tower, shards_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def trained(name):
        if not (folder / name).exists():
            data = site / "classes/train" if name == "finetune" else shards_for(name)
            start = [] if name == "clip" else [f"init_from={tower}"]
            recipe, *more = CASES[name]
            quick(recipe, data, folder / name, *more, *start)
        return folder / name

    return trained


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_task_scores_alike_from_a_folder_a_server_and_a_bucket(task, roots, model):
    recipe, data, options = TRIED[task]

    def scores(root):
        train = {"train": f"{root}/{options['train']}"} if "train" in options else {}
        found = evaluate(task, model(recipe), f"{root}/{data}", device="cpu", **options | train)
        of_the_place = ("data", "provenance", "encoded_images", "digest")
        return {k: v for k, v in found.items() if k not in of_the_place}

    from_folder, from_server, from_bucket = map(scores, roots)
    assert from_folder["metrics"] and from_folder == from_server == from_bucket


@pytest.mark.slow
def test_a_build_shuffles_and_splits_remote_shards_as_local_ones(shards, tmp_path):
    with http_server(shards) as server:
        for name, source in (("near", shards), ("far", server.url)):
            vlp("shards", "build", source, "--out", tmp_path / name, "--val-fraction", 0.3)
    assert tree(tmp_path / "near/val") == tree(tmp_path / "far/val") != {}


def test_a_split_that_is_copied_alone_keeps_its_groups(site, tower, tmp_path):
    alone = shutil.copytree(site / "classes/val", tmp_path / "alone")
    grouped = evaluate("retrieval", tower, alone).metrics
    assert grouped == evaluate("retrieval", tower, site / "classes/val").metrics
    (alone / "vlp-group.txt").unlink()
    assert grouped != evaluate("retrieval", tower, alone).metrics


@pytest.fixture(scope="module")
def from_disk(shards, tmp_path_factory):
    quick("tiny/superclass", shards, folder := tmp_path_factory.mktemp("disk"), *EPOCH)
    return folder


@pytest.mark.slow
def test_ftp_keeps_its_host_and_its_password_stays_private(shards, from_disk, tmp_path):
    with ftp_server(shards.parent, "me", "SECRET") as host:
        quick("tiny/superclass", f"ftp://me:SECRET@{host}/shards", tmp_path / "run", *EPOCH)
        assert vlp("shards", "inspect", f"ftp://me:SECRET@{host}/shards/*[01].tar")["samples"] == 50
    assert_identical(tmp_path / "run", from_disk)
    assert f"ftp://{host}/shards" in (tmp_path / "run/config.yaml").read_text()
    assert [name for name, data in tree(tmp_path / "run").items() if b"SECRET" in data] == []


@pytest.mark.slow
def test_commands_give_shards_only_to_whoever_typed_them(shards, from_disk, tmp_path):
    witness = tmp_path / "witness"
    pattern = f"pipe:touch {witness}; gzip -c {shards}/shard-{{000000..000003}}.tar || true"
    quick("tiny/superclass", pattern, tmp_path / "run", *EPOCH, "data.workers=1")
    assert_identical(tmp_path / "run", from_disk)

    witness.unlink()
    shutil.rmtree(tmp_path / "cache")
    report = ["report", tmp_path / "run", "--out", tmp_path / "a.html"]
    config = (tmp_path / "run/config.yaml").read_text()
    for disguise in (f"{shards}::pipe:", "pi{p,p}e:", "file://pipe:", "pipe:"):
        write(tmp_path / "run/config.yaml", config.replace("pipe:", disguise))
        assert "No pictures" in vlp(*report)["notes"][0]
        vlp("tag", tmp_path / "run", shards.parent / "images/0000.jpg")
    assert not witness.exists()
    assert vlp(*report, "--data", pattern)["notes"] == [] and witness.exists()


def test_a_command_that_fails_or_changes_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("vlp.data.shards.retries._FIRST_WAIT", 0.001)
    pattern = f"pipe:cat {tmp_path}/a.tar"
    assert "ended with code 1" in refused("shards", "inspect", pattern)
    assert "is an empty file" in refused("shards", "inspect", f"{pattern} || true")
    for count in (2, 3):
        write_tar(tmp_path / "a.tar", pairs(range(count)))
        assert vlp("shards", "inspect", pattern)["samples"] == count


@pytest.mark.slow
@pytest.mark.parametrize("listing", ["sizes.json", "_info.json"])
def test_listed_counts_spare_the_download_before_the_first_step(listing, tmp_path):
    counts = {"a-0.tar": 60, "a-1.tar": 70}
    for name, count in counts.items():
        write_tar(tmp_path / "site" / name, pairs(range(count)))
    split = {"filenames": list(counts), "shard_lengths": list(counts.values())}
    content = counts if listing == "sizes.json" else {"splits": {"train": split}}
    write(tmp_path / "site" / listing, json.dumps(content))
    with http_server(tmp_path / "site") as server:
        pattern = server.url + "/a-{0..1}.tar"
        assert [shard.contents.samples for shard in open_shards(pattern)] == [60, 70]
        assert server.sent["a-0.tar"] < (tmp_path / "site/a-0.tar").stat().st_size / 10
        assert quick("tiny/superclass", pattern, tmp_path / "run")["damaged"] == 0
