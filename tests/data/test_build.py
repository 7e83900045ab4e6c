import csv
import io
import json
import os
import sys
import time

import pytest
import webdataset
from PIL import Image

from tests.support.data import (
    captioned_table,
    captions_by_source,
    encoded,
    jpeg,
    noise,
    pairs,
    read_samples,
    tree,
    write,
    write_images,
    write_tar,
)
from tests.support.running import VLP, kill_tree, refused, run, started, vlp, wait_for
from tests.support.small_disk import run_on_small_disk


def build(source, out, *flags):
    return vlp("shards", "build", source, "--out", out, *flags)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """600 images, with a missing one, a broken one and two copies among them."""
    folder = tmp_path_factory.mktemp("source")
    path = captioned_table(folder, 600)
    (folder / "images/0007.jpg").unlink()
    write(folder / "images/0100.jpg", "broken")
    for copy in ("0200", "0300"):
        write(folder / f"images/{copy}.jpg", (folder / "images/0001.jpg").read_bytes())
    return path


def test_stock_webdataset_reads_one_sample_for_each_image(shards):
    urls = [str(path) for path in sorted(shards.glob("*.tar"))]
    samples = list(webdataset.WebDataset(urls, shardshuffle=False))
    assert len({sample["__key__"] for sample in samples}) == len(samples) == 90
    rows = list(csv.reader((shards.parent / "train.csv").open()))
    for sample in samples:
        told = json.loads(sample["json"])
        assert told["captions"] == [caption for name, caption in rows if name == told["source"]]
        assert sample["txt"].decode() == told["captions"][0]
        assert sample["jpg"] == (shards.parent / told["source"]).read_bytes()


def test_rejects_are_listed_and_counted_by_reason(table, tmp_path):
    found = build(table, tmp_path, "--drop-duplicates")
    assert (found["samples"], found["rejected"]) == (596, 12)
    assert found["rejected_by_reason"] == {
        "duplicate": 6,
        "missing image": 3,
        "unreadable image": 3,
    }
    listed = [json.loads(line) for line in (tmp_path / "rejected.jsonl").read_text().splitlines()]
    assert [row["line"] for row in listed if row["source"] == "images/0100.jpg"] == [302, 303, 304]
    assert vlp("shards", "inspect", tmp_path)["rejected"] == 12


def test_a_wrong_images_folder_fails_and_the_right_one_then_works(table, tmp_path):
    message = refused("shards", "build", table, "--images", tmp_path, "--out", tmp_path / "out")
    assert "1,800 of 1,800 rows" in message
    assert "--images" in message
    assert not list((tmp_path / "out").glob("*.tar"))
    assert build(table, tmp_path / "out")["samples"] == 598


def test_a_sorted_source_is_shuffled_by_seed_and_keeps_its_labels(tmp_path):
    write_images(
        tmp_path / "in", *(f"{name}/{n}.jpg" for name in ("b", "a", "c") for n in range(20))
    )
    orders = []
    for seed in (0, 1):
        build(tmp_path / "in", tmp_path / str(seed), "--seed", seed, "--shard-samples", 20)
        samples = read_samples(tmp_path / str(seed))
        assert all("abc"[int(s["cls"])] == s["json"]["source"][0] for s in samples)
        assert len({sample["cls"] for sample in samples[:20]}) == 3
        orders.append([sample["json"]["source"] for sample in samples])
    assert orders[0] != orders[1]
    assert (tmp_path / "0/classnames.txt").read_text() == "a\nb\nc\n"


FLAGS = ["--shard-samples", 7, "--drop-duplicates", "--val-fraction", 0.3, "--longest-side", 32]


@pytest.fixture(scope="module")
def unbroken(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    build(table, out, *FLAGS, "--workers", 1)
    return tree(out)


@pytest.mark.slow
def test_a_killed_build_carries_on_to_the_same_bytes(table, unbroken, tmp_path):
    command = [*VLP, "shards", "build", table, "--out", tmp_path, *FLAGS, "--workers", 2]
    for shard in ("train/shard-000003.tar", "train/shard-000040.tar", "val/shard-000001.tar"):
        with started(command) as process:
            wait_for((tmp_path / shard).exists, process)
            kill_tree(process)
        for pattern in ("train", "train/*.tar"):
            assert "unfinished" in refused("shards", "inspect", tmp_path / pattern)
        assert all(
            data == unbroken[name] for name, data in tree(tmp_path).items() if name.endswith(".tar")
        )
    first = (tmp_path / "train/shard-000000.tar").stat().st_mtime_ns
    run(command)
    assert tree(tmp_path) == unbroken
    assert (tmp_path / "train/shard-000000.tar").stat().st_mtime_ns == first


@pytest.mark.slow
def test_a_full_disk_leaves_no_half_shard(table, unbroken, tmp_path):
    command = [*VLP, "shards", "build", table, "--out", tmp_path / "disk", *FLAGS]
    done = run_on_small_disk(tmp_path / "disk", 2_000_000, command, code=1)
    assert "The disk is full" in done.stderr
    assert "Traceback" not in done.stderr
    written = {name: data for name, data in tree(tmp_path / "disk").items() if ".tar" in name}
    assert 0 < len(written) < sum(".tar" in name for name in unbroken)
    assert all(data == unbroken[name] for name, data in written.items())
    run(command)
    assert tree(tmp_path / "disk") == unbroken


@pytest.mark.slow
def test_it_writes_over_nothing_unasked(table, tmp_path):
    foreign = write_tar(tmp_path / "theirs/shard-000000.tar", pairs([1]))
    before = tree(foreign.parent)
    assert "did not leave" in refused(
        "shards", "build", table, "--out", foreign.parent, "--overwrite"
    )
    assert tree(foreign.parent) == before

    out = tmp_path / "ours"
    summary, before = build(table, out, "--shard-samples", 100), tree(out)
    assert build(table, out, "--shard-samples", 100) == summary
    assert "--overwrite" in refused("shards", "build", table, "--out", out, "--subset", 9)
    assert "source" in refused("shards", "build", out / "*.tar", "--out", out, "--overwrite")
    assert "--images" in refused(
        "shards", "build", table, "--images", tmp_path, "--out", out, "--overwrite"
    )
    assert tree(out) == before
    build(table, out, "--subset", 9, "--overwrite")
    build(table, tmp_path / "fresh", "--subset", 9)
    assert tree(out) == tree(tmp_path / "fresh")


def test_a_split_keeps_each_group_on_one_side(tmp_path):
    names = [f"{product}-{view}.jpg" for product in range(20) for view in range(3)]
    write_images(tmp_path, *names)
    rows = "".join(f"{name},text,p{name.partition('-')[0]}\n" for name in names)
    path = write(tmp_path / "t.csv", "image,caption,Product\n" + rows)
    found = build(path, tmp_path / "out", "--val-fraction", 0.25, "--group-column", "product")
    assert found["splits"] == {"train": 45, "val": 15}
    train, val = (
        {s["json"]["Product"] for s in read_samples(tmp_path / "out" / p)} for p in found["splits"]
    )
    assert train.isdisjoint(val)
    flags = ["--out", tmp_path / "other", "--val-fraction", 0.25, "--group-column", "prodcut"]
    assert "Did you mean 'Product'" in refused("shards", "build", path, *flags)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (["--longest-side", 100], [(40, 30), (100, 50)]),
        (["--shortest-side", 100], [(40, 30), (200, 100)]),
        (["--min-side", 31], [(800, 400)]),
    ],
)
def test_images_shrink_and_never_grow(tmp_path, flags, sizes):
    write(tmp_path / "in/large.jpg", jpeg(0, (800, 400)))
    write(tmp_path / "in/small.jpg", jpeg(1, (40, 30)))
    build(tmp_path / "in", tmp_path / "out", *flags)
    assert (
        sorted(Image.open(io.BytesIO(s["jpg"])).size for s in read_samples(tmp_path / "out"))
        == sizes
    )


def test_resharding_keeps_every_sample(shards, tmp_path):
    assert build(shards, tmp_path, "--shard-samples", 45, "--seed", 3)["shards"] == 2
    assert captions_by_source(tmp_path) == captions_by_source(shards)


def test_names_in_a_tar_cannot_write_outside_out(tmp_path):
    names = ["../../escape", f"{tmp_path}/absolute"]
    members = [
        m for n in names for m in ((f"{n}.jpg", jpeg(0)), (f"{n}.txt", "x"), (f"{n}.npy", "kept"))
    ]
    source = write_tar(tmp_path / "a/b/in.tar", members)
    assert build(source, tmp_path / "a/b/out")["samples"] == 2
    assert all(name.startswith("a/b/out/") for name in tree(tmp_path).keys() - {"a/b/in.tar"})
    assert [sample["npy"] for sample in read_samples(tmp_path / "a/b/out")] == [b"kept"] * 2


@pytest.mark.slow
def test_building_imports_no_model_code(shards, tmp_path):
    words = ["shards", "build", str(shards), "--out", str(tmp_path)]
    heavy = {"timm", "open_clip", "transformers", "deepspeed", "vlp.models"}
    code = f"import sys, vlp.cli; vlp.cli.run({words}); print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code]).stdout == "set()\n"


def test_overwrite_mends_damage_and_follows_an_edited_image(tmp_path):
    image = write(tmp_path / "in/a.bmp", encoded(noise(0), "BMP"))
    command = ["shards", "build", image.parent, "--out", tmp_path / "out"]
    vlp(*command)
    whole = tree(tmp_path / "out")
    write(tmp_path / "out/shard-000000.tar", "cut")
    assert "--overwrite" in refused(*command)
    vlp(*command, "--overwrite")
    assert tree(tmp_path / "out") == whole

    write(image, encoded(noise(1), "BMP"))
    os.utime(image, (time.time() + 5,) * 2)
    assert "changed after" in refused(*command)
    vlp(*command, "--overwrite")
    assert tree(tmp_path / "out") != whole


@pytest.mark.parametrize("seed", range(4))
def test_a_split_leaks_through_no_shared_image_and_no_copy(tmp_path, seed):
    write_images(tmp_path, *(f"{n}.jpg" for n in range(20)))
    rows = [f"{n}.jpg,x,s{n // 2}" for n in range(20)] + [
        f"{n}.jpg,x,s{n // 2 + 1}" for n in (0, 2, 8, 14)
    ]
    for n in range(10):
        write(tmp_path / f"copy{n}.jpg", jpeg(n))
        rows.append(f"copy{n}.jpg,x,c{n}")
    path = write(tmp_path / "t.csv", "image,caption,sku\n" + "\n".join(rows))
    build(path, tmp_path / "out", "--val-fraction", 0.5, "--group-column", "sku", "--seed", seed)
    sides = []
    for part in ("train", "val"):
        samples = read_samples(tmp_path / "out" / part)
        skus = [sample["json"]["sku"] for sample in samples]
        sides.append(
            {s["jpg"] for s in samples}
            | {k for v in skus for k in (v if isinstance(v, list) else [v])}
        )
    assert sides[0].isdisjoint(sides[1])


def test_merged_shard_sets_keep_their_own_class_names_and_columns(tmp_path):
    write_images(tmp_path, "a/cat/1.jpg", "a/dog/1.jpg", "b/bus/1.jpg", "b/dog/2.jpg")
    for name in "ab":
        build(tmp_path / name, tmp_path / f"s{name}")
    build(f"{tmp_path}/s{{a,b}}", tmp_path / "both")
    names = (tmp_path / "both/classnames.txt").read_text().split()
    assert [
        s["json"]["source"][:3] == names[int(s["cls"])] for s in read_samples(tmp_path / "both")
    ] == [True] * 4

    build(
        write(tmp_path / "t.csv", "image,caption,label,long\na/cat/1.jpg,x,cat,y\n"), tmp_path / "c"
    )
    build(tmp_path / "c", tmp_path / "d", "--caption-column", "long")
    told = read_samples(tmp_path / "d")[0]["json"]
    assert (told["label"], told["captions"], told["earlier_captions"]) == ("cat", ["y"], ["x"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "0.jpg 0.mask.png 0.txt README.md 1.jpg 1.mask.png 1.txt",
            {"0.jpg": "0.txt", "1.jpg": "1.txt"},
        ),
        ("0.jpg 1.jpg 0.jpg.txt 1.jpg.txt", {"0.jpg": "0.jpg.txt", "1.jpg": "1.jpg.txt"}),
        ("a.jpg a.txt a.v2.jpg a.v2.txt", {"a.jpg": "a.txt", "a.v2.jpg": "a.v2.txt"}),
    ],
)
def test_a_tars_members_are_paired_by_name(tmp_path, names, expected):
    members = [(name, jpeg(0) if name.endswith("g") else name) for name in names.split()]
    build(write_tar(tmp_path / "t.tar", members), tmp_path / "out")
    assert captions_by_source(tmp_path / "out") == {f"t.tar/{k}": [v] for k, v in expected.items()}
    assert all(
        ("mask.png" in sample) == ("mask" in names) for sample in read_samples(tmp_path / "out")
    )
