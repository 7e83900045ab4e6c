"""Repositories, Arrow files, Parquet by URL, and columns of `ClassLabel`."""

import json

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import jpeg, write, write_images
from tests.support.servers import http_server
from tests.support.sources import captions, csv_text, read, refusal

NAMES = {"_type": "ClassLabel", "names": ["oak", "", "elm"]}


def save(path, rows, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = [{"image": {"bytes": jpeg(n), "path": f"{n}.jpg"}, **row} for n, row in enumerate(rows)]
    table = pa.Table.from_pylist(rows, metadata=metadata)
    if write(path, b"").suffix == ".parquet":
        pq.write_table(table, path)
    else:
        new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with new(str(path), table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize(
    "layout",
    [
        "data/{}-00000-of-00001.parquet",
        "data/{}-00000-of-00001-0a1b2c.parquet",
        "default/{}/0000.parquet",
        "{}/data-00000-of-00001.arrow",
        "default/0.0.0/9f8e/trees-{}.arrow",
        "{}.feather",
    ],
)
def test_a_repositorys_root_gives_the_split_that_is_asked_for(tmp_path, layout):
    write(tmp_path / "README.md", "A card.")
    write_images(tmp_path, "assets/teaser.jpg")
    path = save(tmp_path / layout.format("train"), [{"text": "of train"}])
    save(path.with_name("cache-77.arrow"), [{"text": "a leftover"}])
    assert captions(tmp_path) == {"0.jpg": ["of train"]}
    save(tmp_path / layout.format("test"), [{"text": "of test"}])
    assert "test, train. Choose with split" in refusal(tmp_path)
    assert captions(tmp_path, split="TEST") == {"0.jpg": ["of test"]}


def test_a_repository_of_several_data_sets_or_of_pointers_says_so(tmp_path):
    for subset in ("de", "en"):
        save(tmp_path / f"{subset}/train-00000-of-00001.parquet", [{"text": subset}])
    assert f"one of {tmp_path}/de, {tmp_path}/en" in refusal(tmp_path)
    assert captions(f"{tmp_path}/e*/*.parquet") == {"0.jpg": ["en"]}
    write(tmp_path / "de/train-00000-of-00001.parquet", "version https://git-lfs.github.com/")
    assert "git lfs pull" in refusal(tmp_path / "de")


def test_a_repository_of_image_folders(tmp_path):
    write(tmp_path / "README.md", "A card.")
    for split in ("train", "test"):
        write_images(tmp_path, f"data/{split}/a.jpg")
        write(tmp_path / f"data/{split}/metadata.csv", f"file_name,text\na.jpg,of {split}\n")
    assert "choose with split" in refusal(tmp_path)
    assert captions(tmp_path, split="test") == {"a.jpg": ["of test"]}


def test_a_column_of_splits_counts_where_all_files_have_one_name(tmp_path):
    rows = [{"text": "x", "split": "test" if n == 299 else "train"} for n in range(300)]
    save(tmp_path / "test-00000-of-00001.parquet", rows)
    assert list(captions(tmp_path, split="test")) == ["299.jpg"]


def test_tables_by_url(tmp_path, fresh_cache):
    for number in range(2):
        save(tmp_path / f"www/train-{number}.parquet", [{"text": f"part {number}"}])
    write_images(tmp_path, "a.jpg")
    write(tmp_path / "www/t.csv", "image,caption\na.jpg,far away\n")
    with http_server(tmp_path / "www") as server:
        url = server.url
        assert captions(f"{url}/train-{{0..1}}.parquet") == {"0.jpg": ["part 0", "part 1"]}
        assert captions(f"{url}/t.csv", images=str(tmp_path)) == {"a.jpg": ["far away"]}
        message = refusal(f"{url}/gone.parquet?token=secret")
    assert f"{url}/gone.parquet does not exist" in message and "secret" not in message


def test_a_buckets_files_by_a_wildcard(tmp_path, fresh_cache):
    bucket = fsspec.filesystem("memory")
    for split in ("train", "test"):
        path = save(tmp_path / "t.parquet", [{"text": split}])
        bucket.pipe(f"/trees/{split}-00000-of-00001.parquet", path.read_bytes())
    try:
        assert captions("memory://trees/*.parquet", split="test") == {"0.jpg": ["test"]}
    finally:
        bucket.rm("/trees", recursive=True)


def test_a_class_label_is_found_under_any_name(tmp_path):
    path = save(tmp_path / "t.parquet", [{"tree": 2}, {"tree": 1}], tree=NAMES)
    examples = read(path)
    assert ([e.label for e in examples.entries], examples.classes) == (["elm", ""], NAMES["names"])
    assert len(read(path, where="tree=elm").entries) == 1
    save(path, [{"tree": 0, "text": "x"}, {"tree": -1, "text": "y"}], tree=NAMES)
    assert [(e.label, e.captions) for e in read(path).entries] == [("oak", ["x"]), (None, ["y"])]
    save(path, [{"fine": 0, "coarse": 2}], fine=NAMES, coarse=NAMES)
    assert "fine, coarse. Choose one with label_column" in refusal(path)
    assert read(path, label_column="coarse").entries[0].label == "elm"


def test_files_whose_classes_differ_are_refused(tmp_path):
    save(tmp_path / "a.parquet", [{"label": 0}], label=NAMES)
    save(tmp_path / "b.parquet", [{"label": 0}], label=NAMES | {"names": ["elm"]})
    assert "other classes in 'label'" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("feature", "cell"),
    [
        ({"_type": "List", "feature": NAMES}, [2, 0]),
        ([NAMES], [2, 0]),
        ({"_type": "Sequence", "feature": {"kind": NAMES}}, {"kind": [2, 0, 2]}),
        ([{"kind": NAMES}], [{"kind": 2}, {"kind": 0}]),
    ],
)
def test_a_list_of_class_labels_is_several_labels(tmp_path, feature, cell):
    (entry,) = read(save(tmp_path / "t.parquet", [{"trees": cell}], trees=feature)).entries
    assert (entry.label, entry.extras["labels"]) == (None, ["elm", "oak"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ((["ash", "yew"], []), [["ash", "yew"], []]),
        (("[3 1]", "[2]"), [["3", "1"], ["2"]]),
        (([0, 1, 1], [1, 0, 0]), [["1", "2"], ["0"]]),
    ],
)
def test_a_list_in_a_text_table_is_several_labels(tmp_path, cells, expected):
    write_images(tmp_path, "a.jpg", "b.jpg")
    text = csv_text([("image", "labels"), ("a.jpg", cells[0]), ("b.jpg", cells[1])])
    examples = read(write(tmp_path / "t.csv", text))
    assert [entry.extras["labels"] for entry in examples.entries] == expected
    assert {label for each in expected for label in each} <= {*examples.classes}
