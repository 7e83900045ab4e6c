"""Shards that other tools wrote, and the index, `inspect`, `verify` and `idf`."""

import gzip
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.data import (
    damage_images,
    encoded,
    jpeg,
    noise,
    pairs,
    read_samples,
    tree,
    write,
    write_tar,
)
from tests.support.running import VLP, losses, refused, run, train, train_words, vlp, weights
from tests.support.servers import http_server
from vlp.data import build_idf_table
from vlp.data.shards import index_files, tar
from vlp.data.shards.index import open_shards
from vlp.data.shards.selection import selected
from vlp.data.sources import open_source
from vlp.text import tokenizer

IMG2DATASET = Path(sys.prefix, "img2dataset", "bin", "img2dataset")


def count_of(word, run_dir):
    return weights(run_dir)["head.idf.frequency"][tokenizer.encode([word])[0][0]].item()


def one_step(shards, run_dir, batch, *overrides):
    found = train(
        "tiny/superclass", shards, run_dir, f"train.batch_size={batch}", "train.steps=1", *overrides
    )
    assert found["damaged"] == 0
    return run_dir


def refused_run(shards, tmp_path, *overrides):
    message = refused(
        "train", *train_words("tiny/superclass", shards, tmp_path / "run", *overrides)
    )
    assert not (tmp_path / "run").exists()
    return message


NAMES = st.lists(st.text("aé_ 7", min_size=1, max_size=40), min_size=1, max_size=3).map("/".join)


@given(
    st.lists(st.tuples(NAMES, st.binary(max_size=1100)), max_size=5),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_the_tar_parser_finds_what_tarfile_wrote(tmp_path_factory, members, dialect):
    data = write_tar(tmp_path_factory.mktemp("tar") / "a.tar", members, format=dialect).read_bytes()
    assert [(member.name, member.read(data)) for member in tar.members(data)] == members


def test_shard_writers_output_trains(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=4, verbose=0) as writer:
        for number in range(9):
            kind = ("jpeg", "png", "webp")[number % 3]
            image = encoded(noise(number), kind.upper())
            writer.write({"__key__": f"part/{number}", kind: image, "txt": f"picture {number}"})
    run_dir = one_step(tmp_path / "{000..002}.tar", tmp_path / "run", 9)
    assert [count_of(str(number), run_dir) for number in range(9)] == [1] * 9


@pytest.mark.slow
@pytest.mark.skipif(not IMG2DATASET.exists(), reason="`make test` installs img2dataset")
def test_a_real_img2dataset_run_trains_and_its_side_files_serve(tmp_path):
    for number in range(11):
        write(tmp_path / f"site/{number}.jpg", jpeg(number, (80, 60)))
    with http_server(tmp_path / "site") as server:
        rows = "".join(f"{server.url}/{number}.jpg,picture {number}\n" for number in range(12))
        table = write(tmp_path / "urls.csv", "url,caption\n" + rows)
        advised = (
            refused("shards", "build", table, "--out", tmp_path / "no").splitlines()[-1].split()
        )
        flags = ["--number_sample_per_shard", 5, "--processes_count", 1, "--thread_count", 2]
        quiet = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1", "PYTHONPATH": ""}
        run([IMG2DATASET, *advised[1:], *flags], cwd=tmp_path, env=quiet)
    shards = tmp_path / "shards"
    sizes = {Image.open(io.BytesIO(sample["jpg"])).size for sample in read_samples(shards)}
    assert sizes == {(341, 256)}  # No border was added.
    assert "Give its folder" in refused(
        "shards", "build", shards / "00000.parquet", "--out", tmp_path
    )
    plain = one_step(shutil.copytree(shards, tmp_path / "copy"), tmp_path / "scanned", 11)
    found = vlp("shards", "index", shards)
    assert (found["samples"], found["from_side_files"]) == (11, 3)
    assert count_of("picture", one_step(shards, tmp_path / "run", 11)) == 11
    assert losses(tmp_path / "run") == losses(plain)


@pytest.mark.slow
@pytest.mark.skipif(not IMG2DATASET.exists(), reason="`make test` installs img2dataset")
def test_img2datasets_default_output_is_a_source(tmp_path):
    captions = ["", "a kite\nover a field", "a café", "a pier", "never downloaded"]
    for number in range(4):
        write(tmp_path / f"site/{number}.jpg", jpeg(number))
    with http_server(tmp_path / "site") as server:
        rows = [{"url": f"{server.url}/{n}.jpg", "alt": text} for n, text in enumerate(captions)]
        write(tmp_path / "urls.json", json.dumps(rows))
        flags = ["--input_format", "json", "--caption_col", "alt", "--number_sample_per_shard", 3]
        quiet = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1", "PYTHONPATH": "", "PYTHONUTF8": "1"}
        run([IMG2DATASET, "urls.json", *flags, "--thread_count", 2], cwd=tmp_path, env=quiet)
    built = vlp("shards", "build", tmp_path / "images", "--out", tmp_path / "all")
    assert built["rejected_by_reason"] == {"no caption": 1}
    stored = {s["json"]["url"]: s["json"]["captions"] for s in read_samples(tmp_path / "all")}
    assert stored == {row["url"]: [row["alt"]] for row in rows[1:4]}
    assert not (tmp_path / "all/classnames.txt").exists()
    one = vlp("shards", "build", tmp_path / "images/00001", "--out", tmp_path / "one")
    assert one["samples"] == 1


@pytest.mark.parametrize("field", [None, "long"])
def test_an_empty_first_caption_does_not_speak_for_its_shard(tmp_path, field):
    members = []
    for number, text in enumerate(["", "a kite", "a pier", "a mug"]):
        members += [(f"{number}.jpg", jpeg(number)), (f"{number}.txt", text)]
        members += [(f"{number}.json", json.dumps({"long": text or None}))]
    write_tar(tmp_path / "s/00000.tar", members)
    write(tmp_path / "s/00000_stats.json", '{"successes": 4}')
    assert vlp("shards", "index", tmp_path / "s")["from_side_files"] == 1
    table = build_idf_table(tmp_path / "s", tmp_path / "idf.json", caption_field=field)
    assert table.captions == 3
    flags = "--out", tmp_path / "idf.json", "--caption-field", "other"
    assert "has no text in" in refused("shards", "idf", tmp_path / "s", *flags)


def warnings_about(folder, names, capsys, pattern="", action="inspect"):
    for name in names:
        write_tar(folder / name, pairs([0]))
    flags = ["--out", folder / "out"] if action == "build" else []
    vlp("shards", action, folder / pattern, *flags)
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize("action", ["inspect", "verify", "index", "build"])
def test_every_action_warns_of_a_gap(tmp_path, capsys, action):
    names = ["00000.tar", "00001.tar", "00003.tar"]
    (warning,) = warnings_about(tmp_path, names, capsys, action=action)
    assert ": 00002.tar." in warning


@pytest.mark.parametrize(
    ("names", "pattern", "absent"),
    [
        ("9.tar 11.tar 12.tar", "*.tar", "10.tar"),
        ("cc3m-000.tar cc3m-009.tar", "", "cc3m-001.tar, cc3m-002.tar, cc3m-003.tar and 5 more"),
        ("p-00-of-03.tar p-01-of-03.tar", "", "p-02-of-03.tar"),
        ("a/0.tar a/1.tar b/0.tar b/2.tar", "*/*.tar", "1.tar"),
        ("p-1-of-2.tar p-2-of-2.tar", "", None),
        ("0.tar 1.tar 3.tar", "{0,3}.tar", None),
        ("0.tar 1.tar 2.tar", "[02]*", None),
        ("a-0.tar a-1.tar b-7.tar b-8.tar", "", None),
        ("n01440764.tar n01443537.tar", "", None),
        ("0.tar 1000.tar 2000.tar", "", None),
    ],
)
def test_only_a_hole_in_a_series_is_a_gap(tmp_path, capsys, names, pattern, absent):
    warnings = warnings_about(tmp_path, names.split(), capsys, pattern)
    assert [f": {absent}." in each for each in warnings] == [True] * bool(absent)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("cc-train-0000.tar cc-train-0001.tar cc-validation-0000.tar", ""),
        ("0.tar 1.tar val_0.tar", ""),
        ("train/0.tar train/1.tar test/0.tar", "*/*.tar"),
    ],
)
def test_held_out_tars_among_the_training_ones_get_a_warning(tmp_path, capsys, names, pattern):
    (warning,) = warnings_about(tmp_path, names.split(), capsys, pattern)
    assert f"mixes splits: {names.split()[-1]} " in warning
    assert vlp("shards", "inspect", warning.split("'")[-2])["shards"] == 2
    assert "warning" not in capsys.readouterr().err


def test_one_split_alone_gets_no_warning(tmp_path, capsys):
    assert not warnings_about(tmp_path / "val", ["contest-0.tar", "festival-0.tar"], capsys)
    assert not warnings_about(tmp_path / "train", ["val-0.tar", "val-1.tar"], capsys)


def test_a_side_file_that_lies_is_noticed(tmp_path):
    write_tar(tmp_path / "s/0.tar", pairs(range(5)))
    write(tmp_path / "s/0_stats.json", '{"successes": 4}')
    assert vlp("shards", "index", tmp_path / "s")["samples"] == 4
    assert "--scan" in refused(
        "train", *train_words("tiny/superclass", tmp_path / "s", tmp_path / "r")
    )
    assert vlp("shards", "index", tmp_path / "s", "--scan")["samples"] == 5


def test_a_caption_in_the_json_is_named_by_a_recipe_key(tmp_path):
    told = json.dumps({"meta": {"alt": "zebra"}})
    shard = write_tar(
        tmp_path / "a.tar", [m for n in range(4) for m in ((f"{n}.json", told), pairs([n])[0])]
    )
    assert "data.caption_field to one of its text fields: meta.alt" in refused_run(shard, tmp_path)
    assert "'alt'" in refused_run(shard, tmp_path, "data.caption_field=alt")
    assert (
        count_of("zebra", one_step(shard, tmp_path / "run", 4, "data.caption_field=meta.alt")) == 4
    )


def test_compressed_shards_in_a_read_only_folder_give_the_same_losses(shards, tmp_path):
    for shard in shards.glob("*.tar"):
        write(tmp_path / "packed" / f"{shard.name}.gz", gzip.compress(shard.read_bytes()))
    (tmp_path / "packed").chmod(0o555)
    before = tree(tmp_path / "packed")
    assert losses(one_step(tmp_path / "packed", tmp_path / "a", 90)) == losses(
        one_step(shards, tmp_path / "b", 90)
    )
    assert tree(tmp_path / "packed") == before


def test_sources_mix_by_weight(shards, tmp_path):
    other = write_tar(tmp_path / "other.tar", [pairs([0])[0], ("0.txt", "zebra")])
    assert (
        count_of("zebra", one_step(f"[{shards},{other}]", tmp_path / "a", 40, "data.weights=[3,1]"))
        == 10
    )
    assert count_of("zebra", one_step(f"[{shards},{other}]", tmp_path / "b", 91)) == 1


def test_a_stale_index_is_noticed_even_at_the_same_size(tmp_path, capsys):
    shard = write_tar(tmp_path / "s/0.tar", pairs(range(2)))
    size = shard.stat().st_size
    assert vlp("shards", "index", shard.parent)["samples"] == 2
    assert write_tar(shard, pairs(range(3))).stat().st_size == size
    assert vlp("shards", "inspect", shard.parent)["samples"] == 3
    assert "stale" in capsys.readouterr().err
    vlp("shards", "index", shard.parent)
    assert vlp("shards", "inspect", shard.parent)["samples"] == 3
    assert "stale" not in capsys.readouterr().err


def test_indexing_carries_on_from_the_shards_it_has_done(tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", pairs(range(3)))
    vlp("shards", "index", tmp_path)
    whole, done = tree(tmp_path), (tmp_path / "vlp-index/0.tar.spans").stat().st_mtime_ns
    for name in ("vlp-index.json", "vlp-index/1.tar.spans"):
        (tmp_path / name).unlink()
    vlp("shards", "index", tmp_path)
    assert tree(tmp_path) == whole
    assert (tmp_path / "vlp-index/0.tar.spans").stat().st_mtime_ns == done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: None, "Missing shards"),
        (lambda data: b"", "is an empty file"),
        (lambda data: data[:7000], "is cut off"),
        (
            lambda data: data.rstrip(b"\0").ljust(-(-len(data.rstrip(b"\0")) // 512) * 512, b"\0"),
            "is cut off",
        ),
        (lambda data: bytes(1024) + data[1024:], "hole of zeros"),
        (lambda data: b"<html>" * 200, "is not a tar file"),
    ],
    ids=["missing", "empty", "cut", "cut-between-members", "hole", "not-a-tar"],
)
def test_a_spoilt_shard_is_refused_before_step_one(shards, tmp_path, spoil, cause):
    shard = shutil.copytree(shards, tmp_path / "s") / "shard-000002.tar"
    data = spoil(shard.read_bytes())
    shard.unlink() if data is None else shard.write_bytes(data)
    if "hole" in cause:  # Beside an index, a hole costs only the samples that it touches.
        (shard.parent / index_files.MANIFEST).unlink()
        shutil.rmtree(shard.parent / index_files.SPANS_FOLDER)
    message = refused_run(shard.parent, tmp_path)
    assert cause in message
    assert "shard-000002.tar" in message
    assert [each["shard"] for each in vlp("shards", "verify", shard.parent)["damage"]] == [
        str(shard)
    ]


@pytest.mark.parametrize("layout", ["{kind}/{n}.{kind}", "{n}.{kind}", "photo.{n}.{kind}"])
def test_a_tar_that_parts_images_from_captions_is_refused_and_build_repairs_it(tmp_path, layout):
    members = [(layout.format(kind="jpg", n=n), jpeg(n)) for n in range(3)]
    members += [(layout.format(kind="txt", n=n), str(n)) for n in range(3)]
    shard = write_tar(tmp_path / "apart.tar", members)
    assert "`vlp shards build`" in refused_run(shard, tmp_path)
    vlp("shards", "build", shard, "--out", tmp_path / "mended")
    assert {s["txt"]: s["jpg"] for s in read_samples(tmp_path / "mended")} == {
        b"%d" % n: jpeg(n) for n in range(3)
    }


def test_shards_without_captions_or_samples_are_refused(tmp_path):
    assert "has no captions" in refused_run(
        write_tar(tmp_path / "a.tar", [pairs([0])[0]]), tmp_path
    )
    assert "hold no images" in refused_run(write_tar(tmp_path / "b.tar", []), tmp_path)


@pytest.mark.slow
def test_verify_names_each_damaged_sample_and_exits_1(shards, tmp_path):
    assert vlp("shards", "verify", shards) == {"samples": 90, "shards": 4, "ok": True, "damage": []}
    copy = shutil.copytree(shards, tmp_path / "s")
    keys = damage_images(copy / "shard-000001.tar", 2, skip=5)
    write_tar(copy / "theirs.tar", [("x.jpg", jpeg(0, (99, 99))[:900]), ("x.txt", "cut image")])
    found = json.loads(run([*VLP, "shards", "verify", copy, "--json"], code=1).stdout)
    named = [(Path(each["shard"]).name, each["sample"]) for each in found["damage"]]
    assert named == [*(("shard-000001.tar", key) for key in keys), ("theirs.tar", "x")]


def test_inspect_and_idf_count_what_is_there(tmp_path):
    captions = ["a dog", "a dog and a cat", "a " * 80, "cat"]
    members = [
        m
        for n, text in enumerate(captions)
        for m in ((f"{n}.jpg", jpeg(n % 3)), (f"{n}.txt", text))
    ]
    shard = write_tar(tmp_path / "a.tar", members)
    found = vlp("shards", "inspect", shard)
    assert (found["samples"], found["duplicates"], found["share_cut"]) == (4, 1, 0.25)
    assert found["caption_tokens"] == {"min": 1, "median": 2, "max": 80}
    assert found["commonest_tokens"][0] == {"token": "a", "captions": 3}

    vlp("shards", "idf", shard, "--out", tmp_path / "idf.json")
    table, online = (
        json.loads((tmp_path / "idf.json").read_text()),
        weights(one_step(shard, tmp_path / "run", 4)),
    )
    assert table["captions"] == online["head.idf.captions"] == 4
    assert table["frequency"] == {
        str(t): n for t, n in enumerate(online["head.idf.frequency"].tolist()) if n
    }


def test_a_list_of_names_selects_samples_whose_source_field_is_another_tools(tmp_path):
    fields = [(f"{n}.json", json.dumps({"source": "cc3m", "caption": "a dog"})) for n in range(3)]
    members = sorted([*fields, *((f"{n}.jpg", jpeg(n)) for n in range(3))])
    folder = str(write_tar(tmp_path / "shards/a.tar", members).parent)
    names = [row.name for row in open_source(folder).rows]
    assert names == ["a.tar/0.jpg", "a.tar/1.jpg", "a.tar/2.jpg"]
    ((shard,),) = selected([open_shards(folder)], write(tmp_path / "kept.txt", names[1]))
    assert shard.rows == (1).to_bytes(4, "little")
