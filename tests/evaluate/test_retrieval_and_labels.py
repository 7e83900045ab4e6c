"""Retrieval and multi-label scoring, on cases whose answer is known."""

import io
import json

import numpy as np
import pytest

from tests.support.data import encoded, write, write_tar
from tests.support.running import refused, vlp
from tests.support.scenes import NAMES, picture


def halves(left, right=None):
    row = [NAMES.index(left)] * 2 + [NAMES.index(right or left)] * 2
    return encoded(picture([row] * 4), "PNG")


def table(folder, header, rows):
    """Each row begins with the colours of its picture."""
    lines = [header]
    for number, (shown, *cells) in enumerate(rows):
        write(folder / f"{number}.png", halves(*shown.split()))
        lines.append(",".join([f"{number}.png", *cells]))
    return write(folder / "table.csv", "\n".join(lines))


def test_retrieval_on_a_known_case(colours, tmp_path):
    rows = [("red", "red"), ("green", "green"), ("blue", "grey"), ("grey", "blue")]
    found = vlp("eval", "retrieval", colours, table(tmp_path, "image,caption", rows))
    assert found["metrics"]["text_to_image_r1"] == found["metrics"]["image_to_text_r1"] == 0.5
    assert found["metrics"]["text_to_image_r5"] == 1
    shown = {e["caption"]: (e["best"][0], e["rank"] == 1) for e in found["examples"]}
    assert shown == {
        "red": ("0.png", True),
        "green": ("1.png", True),
        "blue": ("2.png", False),
        "grey": ("3.png", False),
    }


def test_the_images_of_a_group_all_count_as_right(colours, tmp_path):
    rows = [
        ("red", "green", "a"),
        ("green", "red", "a"),
        ("blue", "grey", "b"),
        ("grey", "blue", "c"),
    ]
    data = table(tmp_path / "data", "image,caption,product", rows)
    assert vlp("eval", "retrieval", colours, data)["metrics"]["text_to_image_r1"] == 0
    found = vlp("eval", "retrieval", colours, data, "--group-column", "product")
    assert (found["groups"], found["metrics"]["text_to_image_r1"]) == (3, 0.5)
    assert found["metrics"]["image_to_text_r1"] == 0.5
    assert "no column" in refused("eval", "retrieval", colours, data, "--group-column", "item")

    split = "--group-column", "product", "--val-fraction", 0.25
    vlp("shards", "build", data, "--out", tmp_path / "shards", *split)
    parts = [vlp("eval", "retrieval", colours, tmp_path / "shards" / p) for p in ("train", "val")]
    assert sum(part["groups"] for part in parts) == 3


def test_a_text_that_two_images_share_is_right_for_both(colours, tmp_path):
    rows = [("red", "red"), ("red", "red"), ("blue", "blue")]
    found = vlp("eval", "retrieval", colours, table(tmp_path, "image,caption", rows))
    assert (found["distinct_captions"], found["metrics"]["image_to_text_r1"]) == (2, 1)


def test_clip_benchmarks_captions_are_split_into_lines(colours, tmp_path):
    members = [m for c in NAMES for m in ((f"{c}.png", halves(c)), (f"{c}.txt", f"{c}\nall {c}"))]
    write_tar(tmp_path / "test/0.tar", members)
    write(tmp_path / "test/nshards.txt", "1")
    found = vlp("eval", "retrieval", colours, tmp_path)
    assert (found["captions"], found["metrics"]["mean_recall"]) == (8, 1)


def test_shards_score_as_their_source_does(lit, shards):
    in_place, packed = (
        vlp("eval", "retrieval", lit, d) for d in (shards.parent / "train.csv", shards)
    )
    assert (in_place["samples"], in_place["captions"]) == (90, 270)
    assert in_place["metrics"] == pytest.approx(packed["metrics"], abs=0.012)


SHOWN = ["red green", "red blue", "green blue", "red", "green", "blue"] * 3


def coco_file(folder, shown=SHOWN):
    images, annotations = [], []
    for number, names in enumerate(each.split() for each in shown):
        write(folder / f"val2017/{number}.png", halves(*names))
        images.append({"id": number, "file_name": f"{number}.png"})
        annotations += [{"image_id": number, "category_id": 10 * NAMES.index(n)} for n in names]
    categories = [{"id": 10 * number, "name": name} for number, name in enumerate(NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write(folder / "annotations/instances_val2017.json", json.dumps(document))


def test_multilabel_reads_coco_and_counts_a_class_without_positives(colours, tmp_path):
    data = coco_file(tmp_path)
    for flags, protocol in (([], "text-encoder"), (["--train", data], "linear")):
        found = vlp("eval", "multilabel", colours, data, *flags)
        assert found["protocol"] == f"multilabel/{protocol}"
        assert found["metrics"] == {"map": 1, "map_all_classes": 0.75}
        assert (found["classes_without_positives"], found["per_class_samples"]["red"]) == (1, 9)
    assert "several labels" in refused("eval", "zeroshot", colours, data)
    for flags in (["--features", "mean"], ["--train-limit", 5]):
        assert "needs --train" in refused("eval", "multilabel", colours, data, *flags)


def test_an_image_with_no_object_is_a_negative(colours, tmp_path):
    data = coco_file(tmp_path, ["red", "red blue", "blue"])
    document = json.loads(data.read_text())
    write(data, json.dumps(document | {"annotations": document["annotations"][1:]}))
    assert vlp("eval", "multilabel", colours, data)["per_class"] == {"red": 0.5, "blue": 1}


@pytest.mark.parametrize(("first_id", "cause"), [(1, "the same id"), ([0], "no number or text")])
def test_coco_ids_that_tell_no_image_are_refused(first_id, cause, colours, tmp_path):
    document = json.loads((data := coco_file(tmp_path, ["red", "blue"])).read_text())
    document["images"][0]["id"] = first_id
    assert cause in refused("eval", "multilabel", colours, write(data, json.dumps(document)))


def test_labels_that_were_never_parted_get_a_warning(colours, tmp_path, capsys):
    for separator, warnings in ((" ", 1), (";", 0)):
        data = table(tmp_path, "image,label", [(e, e.replace(" ", separator)) for e in SHOWN[:4]])
        vlp("eval", "multilabel", colours, data, "--template", "{}")
        assert capsys.readouterr().err.count("has two labels") == warnings


def test_multilabel_reads_lists_in_a_table_and_rows_in_shards(colours, tmp_path):
    data = table(tmp_path, "image,label", [(each, each.replace(" ", "; ")) for each in SHOWN])
    assert vlp("eval", "multilabel", colours, data)["per_class"] == dict.fromkeys(NAMES[:3], 1)
    members = []
    for number, each in enumerate(SHOWN):
        np.save(row := io.BytesIO(), np.array([name in each for name in NAMES[:3]], np.float32))
        members += [(f"{number}.png", halves(*each.split())), (f"{number}.npy", row.getvalue())]
    write_tar(tmp_path / "wds/0.tar", members)
    write(tmp_path / "wds/classnames.txt", "red\ngreen\nblue")
    assert vlp("eval", "multilabel", colours, tmp_path / "wds")["metrics"]["map"] == 1


def test_shuffled_labels_score_their_prevalence(colours, tmp_path):
    generator = np.random.default_rng(0)
    shown, told = ([" ".join(generator.permutation(NAMES)[:2]) for _ in range(200)] for _ in "ab")
    data = table(
        tmp_path,
        "image,label",
        [(a, b.replace(" ", "|")) for a, b in zip(shown, told, strict=True)],
    )
    assert vlp("eval", "multilabel", colours, data)["metrics"]["map"] == pytest.approx(
        0.5, abs=0.07
    )
