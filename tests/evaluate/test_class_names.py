"""From labels and files of names to the words in a prompt."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import encoded, jpeg, read_samples, write, write_tar
from tests.support.running import refused, vlp
from tests.support.scenes import NAMES, picture, scenes
from vlp import InputError
from vlp.data import ShardDataset, build_shards
from vlp.data.labels.class_names import read_names, read_text_list, spoken_names
from vlp.data.sources import Record, Source, SourceOptions
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.evaluate.tasks.shared.class_names import class_names

BIRDS = ["mute swan", "wren", "sand martin"]


def plain(colour):
    return encoded(picture([[NAMES.index(colour)] * 4] * 4), "PNG")


def folders(root, labels, encoding=None):
    for label in labels:
        write(root / str(label) / "a.jpg", jpeg(0))
    return EvalDataset(str(root), SourceOptions(encoding=encoding))


def named(tmp_path, text, labels=range(3), file="names.txt"):
    data = folders(tmp_path / "data", labels)
    return list(class_names(data, str(write(tmp_path / file, text))).values())


@pytest.mark.parametrize(
    "text",
    [
        "id,name,count\n0,mute swan,12\n2,sand martin,7\n1,wren,12",
        'id,name\n0,"mute\nswan"\n1,wren\n2,sand martin',
        "id,name,description\n0,B01,mute swan\n1,B02,wren\n2,B03,sand martin",
        "0,mute swan,12\n1,wren,9\n2,sand martin,7",
        "0, mute swan, 12\n1, wren, 9\n2, sand martin, 7",
        "mute swan,12\nwren,9\nsand martin,7",
        "mute swan,50\nwren,50\nsand martin,50",
        "name,images\nmute swan,12\nwren,9\nsand martin,7",
        "wren,1,9\nmute swan,0,12\nsand martin,2,7",
        "Birds of the marsh\n\nNr;Vogel;Anteil\n0;mute swan;0,5\n1;wren;0,3\n2;sand martin;0,2",
        "Idx\tRatio\tName\n0\t0.5\tmute swan\n1\t0.3\twren\n2\t0.2\tsand martin",
        ",label,name\n0,2,sand martin\n1,0,mute swan\n2,1,wren",
        "id|supercategory|name\n0|bird|mute swan\n1|bird|wren\n2|bird|sand martin",
        "0,bird,mute swan\n1,bird,wren\n2,bird,sand martin",
        "0,n01858441,mute swan\n1,n01584225,wren\n2,n01595450,sand martin",
        "index,mid,display_name\n0,/m/0a1,mute swan\n1,/m/0b2,wren\n2,/m/0c3,sand martin",
        "n01858441 0 mute_swan\nn01584225 1 wren\nn01595450 2 sand_martin",
        "/m/mute_swan 0\n/s/sand/martin 2\n/w/wren 1",
        "wren 1\nmute swan 0\nsand martin 2",
        "mute_swan 12\nwren 9\nsand_martin 7",
        "0 mute_swan 12\n1 wren 9\n2 sand_martin 7",
        "mute swan 255 255 255\nwren 90 60 0\nsand martin 9 9 9",
        "255 255 255\tmute swan\n90 60 0\twren\n9 9 9\tsand martin",
        "001.mute_swan\n002.wren\n003.sand_martin",
        "0 - mute swan\n1 - wren\n2 - sand martin",
        "0: 'mute swan',\n1: 'wren',\n2: 'sand martin'",
        "class_name\nmute swan\nwren\nsand martin",
        "# One on each line\nmute swan,\nwren,\n\nsand martin,",
        "{0: 'mute swan',\n 2: \"sand martin\",\n 1: 'wren'}",
        "CLASSES = ('mute swan', 'wren', 'sand martin')",
        '{"marsh": ["mute swan", "wren", "sand martin"]}',
        '{"wren": 1, "mute swan": 0, "sand martin": 2}',
        '{"size": [1], "id2label": {"0": "mute swan", "1": "wren", "2": "sand martin"}}',
        json.dumps({"categories": [{"name": n, "id": i} for i, n in enumerate(BIRDS)][::-1]}),
    ],
)
def test_numbers_and_other_columns_stay_out_of_the_names(text, tmp_path):
    assert named(tmp_path, text) == BIRDS


@pytest.mark.parametrize(
    "names",
    [
        ["Boeing 747", "Apollo 11", "Route 66"],
        ["stage 1", "stage 2", "stage 3"],
        ["20 km/h", "30 km/h", "50 km/h"],
        ["2 dogs", "2 cats", "3 hens"],
        ["707-320", "727-200", "737-300"],
        ["Fiat Panda 2012", "Saab 900 1994", "Kia Rio 2012"],
        ["swan, cob", "wren, jenny", "martin, swallow"],
        ["limit, 30", "limit, 50", "limit, 70"],
        ["a/c unit", "3 wheeler", "on/off switch"],
        ["near", "", "far"],
        ["", "near", "far"],
    ],
)
def test_a_name_keeps_what_belongs_to_it(names, tmp_path):
    assert named(tmp_path, "\n".join(names) + "\n") == names
    assert named(tmp_path, "".join(f"{n}\t{name}\n" for n, name in enumerate(names))) == names
    assert named(tmp_path, json.dumps(names)) == names


@pytest.mark.parametrize("text", ["0 near\n1\n2 far", "near 0\n 1\nfar 2", '0,near\n1,""\n2,far'])
def test_a_label_alone_has_an_empty_name(text, tmp_path):
    assert named(tmp_path, text) == ["near", "", "far"]


@given(
    st.lists(st.text('abé ,;|:"7', max_size=8).map("x{}y".format), min_size=2, max_size=6),
    st.sampled_from(",;\t|"),
    st.permutations(["id", "name", "count"]),
)
def test_a_table_gives_back_the_names_that_csv_wrote(tmp_path_factory, names, separator, titles):
    writer = csv.DictWriter(text := io.StringIO(), titles, delimiter=separator)
    writer.writeheader()
    writer.writerows({"id": 5 * n, "name": name, "count": n} for n, name in enumerate(names))
    file = write(tmp_path_factory.getbasetemp() / "written.csv", text.getvalue())
    assert read_names(file) == {str(5 * n): name for n, name in enumerate(names)}


def test_yaml_keeps_every_name_as_text(tmp_path):
    text = "path: birds\nnc: 3\nnames:\n  0: no\n  1: wren\n  2: 'null'\n"
    assert named(tmp_path, text, file="data.yaml") == ["no", "wren", "null"]


@pytest.mark.parametrize(
    "labels",
    [
        ["001.mute_swan", "002.wren", "100.sand_martin"],
        ["0_mute_swan", "1_wren", "2_sand_martin"],
        ["1 mute swan", "2 wren", "3 sand martin"],
        ["n01000001-mute_swan", "n01000002-wren", "n01000003-sand_martin"],
    ],
)
def test_numbered_folders_are_named_alone_or_by_their_list(labels, tmp_path):
    assert list(class_names(folders(tmp_path / "data", labels), None).values()) == BIRDS
    listed = [f"{n} {label}" for n, label in enumerate([*labels, "900.rook"], 1)]
    assert named(tmp_path, "\n".join(listed[::-1]), labels) == BIRDS


def test_a_number_that_tells_classes_apart_stays():
    assert spoken_names(["20_kmh", "30_kmh"]) == ["20 kmh", "30 kmh"]
    assert spoken_names(["2-door", "4-wheel"]) == ["2-door", "4-wheel"]


def test_two_columns_that_could_be_the_labels_are_refused(tmp_path):
    with pytest.raises(InputError, match="several columns"):
        named(tmp_path, "id,train_id,name\n0,2,swan\n1,0,wren\n2,1,martin")
    with pytest.raises(InputError, match=r"no name for the classes 0\. Its labels are 1, 2, 3"):
        named(tmp_path, "swan,1\nwren,2\nmartin,3")


@pytest.mark.parametrize("text", ["id,name\n0,\n1,\n2,", "id,count\n0,12\n1,9\n2,7"])
def test_a_table_without_names_is_refused(text, tmp_path):
    with pytest.raises(InputError, match="no column of names"):
        named(tmp_path, text)


def test_a_name_may_hold_a_separator_that_was_not_quoted(tmp_path):
    text = "id,name,count\n0,swan,mute,12\n1,wren, jenny,9\n2,martin,7"
    assert named(tmp_path, text) == ["swan,mute", "wren, jenny", "martin"]


def test_a_key_chooses_among_the_lists_of_a_file(tmp_path):
    file = write(tmp_path / "all.json", json.dumps({"cars": ["van", "cab"], "marsh": BIRDS}))
    with pytest.raises(InputError, match="cars, marsh") as error:
        read_names(file)
    assert read_names(str(error.value).split("'")[-2]) == ["van", "cab"]
    assert read_names(f"{file}#marsh") == BIRDS
    with pytest.raises(InputError, match="Did you mean 'marsh'"):
        read_names(f"{file}#march")
    templates = write(tmp_path / "a#b.json", '{"marsh": ["a {c}.", "one {c}."]}')
    assert read_text_list(templates, "") == ["a {c}.", "one {c}."]


@pytest.mark.parametrize("saved_as", ["iso8859-16", "utf-8"])
def test_the_encoding_reaches_names_that_are_not_utf8(saved_as, tmp_path):
    names = ["șoim", "rață"]
    file = write(tmp_path / "names.txt", "\n".join(names).encode(saved_as))
    data = folders(tmp_path / "data", range(2), encoding="iso8859-16")
    assert list(class_names(data, str(file)).values()) == names


def test_the_encoding_reaches_the_names_of_masks(tmp_path):
    scenes(tmp_path, 4)
    names = ["șoim", "rață", "cioară", "țarcă"]
    file = write(tmp_path / "names.txt", "\n".join(names).encode("iso8859-16"))
    options = {"masks": tmp_path / "masks", "classnames": file, "encoding": "iso8859-16"}
    build_shards(tmp_path / "images", tmp_path / "out", **options)
    assert EvalDataset(str(tmp_path / "out")).legend().names == tuple(names)


def test_zeroshot_prints_its_first_prompts(colours, tmp_path, capsys):
    for number, colour in enumerate(NAMES, 1):
        write(tmp_path / f"{number:03d}.{colour}/a.png", plain(colour))
    found = vlp("eval", "zeroshot", colours, tmp_path, "--template", "a {}.", "{}")
    assert found["per_class"] == dict.fromkeys(NAMES, 1)
    assert 'The first of 8 prompts: "a red.", "a green.", "a blue."\n' in capsys.readouterr().err


def test_labels_that_lie_far_apart_are_as_many_classes(colours, tmp_path, capsys):
    labels = {"red": 902, "green": 10234, "blue": 99120}
    for colour in labels:
        write(tmp_path / f"{colour}.png", plain(colour))
    rows = "".join(f"{colour}.png,{label}\n" for colour, label in labels.items())
    table = write(tmp_path / "table.csv", "image,label\n" + rows)
    build_shards(table, shards := tmp_path / "out")
    assert (shards / "classnames.txt").read_text() == "902\n10234\n99120\n"
    stored = {sample["json"]["label"]: sample["cls"] for sample in read_samples(shards)}
    assert stored == {"902": b"0", "10234": b"1", "99120": b"2"}
    for data in (table, shards):
        assert vlp("eval", "knn", colours, data, "--train", data, "--k", 1)["classes"] == 3
        for text in ("red\ngreen\nblue", "blue 99120\nred 902\ngreen 10234\ngrey 5"):
            flags = "--classnames", write(tmp_path / "names.txt", text), "--template", "{}"
            found = vlp("eval", "zeroshot", colours, data, *flags)
            assert found["per_class"] == dict.fromkeys(labels, 1)
    vlp("eval", "zeroshot", colours, shards, "--template", "{}")
    assert "are numbers (902, 10234, 99120)" in capsys.readouterr().err


def test_shards_that_index_their_classes_by_number_keep_that_meaning(tmp_path):
    write_tar(tmp_path / "old/0.tar", [("a.jpg", jpeg(0)), ("a.cls", "40")])
    write(tmp_path / "old/classnames.txt", "".join(f"{n}\n" for n in range(41)))
    build_shards(tmp_path / "old", tmp_path / "new")
    assert [sample["cls"] for sample in read_samples(tmp_path / "new")] == [b"40"]


@pytest.mark.parametrize("place", range(3))
def test_a_class_may_have_an_empty_name(place, colours, tmp_path):
    names = NAMES[:3]
    names[place] = ""
    records = [Record(c, plain(c), label=name) for c, name in zip(NAMES, names, strict=False)]
    build_shards(Source("records", iter(records), names), tmp_path / "built")
    build_shards(tmp_path / "built", shards := tmp_path / "again")
    assert ShardDataset(shards, len, target="label", batch_size=1, steps=1).classes == names
    found = vlp("eval", "zeroshot", colours, shards, "--template", "a {}")
    assert (list(found["per_class"]), found["samples"], found["rejected"]) == (names, 3, 0)
    found = vlp("eval", "knn", colours, shards, "--train", tmp_path / "built", "--k", 1)
    assert found["per_class"] == dict.fromkeys(names, 1)


def test_the_names_beside_shards_lose_their_columns_too(tmp_path):
    members = [m for n in range(3) for m in ((f"{n}.jpg", jpeg(n)), (f"{n}.cls", str(n)))]
    write_tar(tmp_path / "0.tar", members)
    write(tmp_path / "classnames.txt", "/m/mute_swan 0\n/w/wren 1\n/s/sand_martin 2\n\n")
    assert list(class_names(EvalDataset(str(tmp_path)), None).values()) == BIRDS


def hub_table(path, colours, labels, feature):
    """A Parquet file as Hugging Face writes it, whose column of labels has an unusual name."""
    images = [{"bytes": plain(colour), "path": None} for colour in colours]
    described = json.dumps({"info": {"features": {"image": {"_type": "Image"}, "hue": feature}}})
    table = pa.table({"image": images, "hue": labels}, metadata={"huggingface": described})
    pq.write_table(table, path)
    return path


def test_a_class_label_column_reaches_the_prompts(colours, tmp_path):
    feature = {"_type": "ClassLabel", "names": ["red", "", "blue"]}
    file = hub_table(tmp_path / "a.parquet", NAMES[:3], [0, 1, 2], feature)
    build_shards(file, tmp_path / "out")
    for data in (file, tmp_path / "out"):
        found = vlp("eval", "zeroshot", colours, data, "--template", "a {}")
        assert (list(found["per_class"]), found["samples"]) == (feature["names"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_named", [True, False])
def test_a_list_of_labels_is_scored_as_several(is_named, colours, tmp_path):
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": NAMES}}
    labels = [[0], [0, 3], [1, 3], []]
    shown = ["red", "grey", "green", "blue"]
    file = hub_table(tmp_path / "a.parquet", shown, labels, feature if is_named else {})
    names = [] if is_named else ["--classnames", write(tmp_path / "n.txt", "\n".join(NAMES))]
    column = [] if is_named else ["--label-column", "hue"]
    vlp("shards", "build", file, "--out", tmp_path / "out", *column)
    for data, flags in ((file, column), (tmp_path / "out", [])):
        found = vlp("eval", "multilabel", colours, data, "--template", "{}", *names, *flags)
        assert found["per_class_samples"] == {"red": 2, "green": 1, NAMES[3]: 2}
        assert (found["samples"], found["per_class"]["green"]) == (4, 1)
        assert "eval multilabel" in refused("eval", "zeroshot", colours, data, *names, *flags)


def test_rows_with_equal_bytes_are_each_scored(colours, tmp_path):
    images = [{"bytes": plain(c), "path": None} for c in ("red", "red", "red", "blue")]
    labels = ["red", "red", "blue", "blue"]
    pq.write_table(pa.table({"image": images, "label": labels}), file := tmp_path / "a.parquet")
    found = vlp("eval", "zeroshot", colours, file, "--template", "{}")
    assert (found["samples"], found["rejected"], found["metrics"]["top1"]) == (4, 0, 0.75)
    assert "no captions" in refused("eval", "retrieval", colours, file)

    captions = ["red", "all red", "a red", "blue"]
    pq.write_table(pa.table({"image": images, "caption": captions, "kind": labels}), file)
    for flags, samples in (([], 2), (["--label-column", "kind"], 4)):
        found = vlp("eval", "retrieval", colours, file, *flags)
        assert (found["samples"], found["metrics"]["text_to_image_r1"]) == (samples, 1)
