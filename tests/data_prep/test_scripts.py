"""Each script, on a miniature of its data set's published layout."""

import io
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from tests.support import annotated
from tests.support.data import (
    captions_by_source,
    encoded,
    noise,
    pairs,
    read_samples,
    write,
    write_images,
    write_tar,
)
from vlp.data import synthetic_scenes
from vlp.data.sources.eval_dataset import EvalDataset

SCRIPTS = Path(__file__).parents[2] / "data_prep"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def prepare(root, tmp_path, monkeypatch):
    def run(script, *flags, out=True):
        monkeypatch.syspath_prepend(SCRIPTS)
        where = ["--out", str(tmp_path / "out")] if out else []
        monkeypatch.setattr(sys, "argv", [script, str(root), *where, *flags])
        runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")
        return tmp_path / "out"

    return run


def labels(folder):
    names = (folder / "classnames.txt").read_text().splitlines()
    return {
        s["json"]["source"]: (int(s["cls"]), names[int(s["cls"])]) for s in read_samples(folder)
    }


def pixels(folder):
    return {
        s["json"]["source"]: np.asarray(Image.open(io.BytesIO(s["png"])))
        for s in read_samples(folder)
    }


def struct_array(**columns):
    rows = list(zip(*columns.values(), strict=True))
    return np.array(rows, dtype=[(name, object) for name in columns])


@pytest.mark.parametrize("layout", ["devkit", "kaggle"])
def test_imagenet(root, prepare, layout):
    images = root / "ILSVRC/Data/CLS-LOC" if layout == "kaggle" else root
    val = ["ILSVRC2012_val_00000001", "ILSVRC2012_val_00000002"]
    write_images(
        images, "train/n01440764/a.JPEG", "train/n03773504/b.JPEG", "train/n04008634/c.JPEG"
    )
    write_images(images, *(f"val/{stem}.JPEG" for stem in val))
    if layout == "kaggle":
        rows = f"{val[1]},n01440764 1 2 3 4\n{val[0]},n15075141 1 2 3 4\n"
        write(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + rows)
    else:
        truth = write(
            root / "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt", "2\n1\n"
        )
        synsets = struct_array(ILSVRC2012_ID=[1, 2], WNID=["n01440764", "n15075141"])
        savemat(truth.with_name("meta.mat"), {"synsets": synsets})
    out = prepare("imagenet")
    assert labels(out / "train") == {
        "a.JPEG": (0, "tench"),
        "b.JPEG": (657, "missile"),
        "c.JPEG": (744, "missile"),
    }
    assert labels(out / "val") == {
        f"{val[0]}.JPEG": (999, "toilet paper"),
        f"{val[1]}.JPEG": (0, "tench"),
    }
    assert len({entry.label for entry in EvalDataset(str(out / "train")).entries}) == 3


def test_imagenet_100(root, prepare):
    write_images(root, "val/n01440764/a.JPEG", "val/n01558993/b.JPEG")
    out = prepare("imagenet", "--subset-100")
    assert labels(out / "val") == {"b.JPEG": (0, "American robin")}
    assert len((out / "val/classnames.txt").read_text().splitlines()) == 100


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(root, prepare, classes):
    picture = np.asarray(noise(0, (32, 32)))
    planes = b"".join(picture[:, :, channel].tobytes() for channel in range(3))
    if classes == 10:
        write(root / "batches.meta.txt", "ship\ncat\n\n")
        for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
            write(root / f"{name}.bin", b"\1" + planes)
    else:
        write(root / "fine_label_names.txt", "ship\ncat\n")
        write(root / "train.bin", (b"\0\1" + planes) * 5)
        write(root / "test.bin", b"\0\1" + planes)
    out = prepare("cifar")
    assert list(labels(out / "train").values()) == [(1, "cat")] * 5
    assert np.array_equal(pixels(out / "test")["00000"], picture)


def test_stl10(root, prepare):
    picture = np.asarray(noise(0, (96, 96)))
    write(root / "class_names.txt", "airplane\nbird\n")
    for split in ("train", "test", "unlabeled"):
        write(root / f"{split}_X.bin", picture.tobytes(order="F"))
        write(root / f"{split}_y.bin", b"\2")
    out = prepare("stl10")
    assert labels(out / "test") == {"000000": (1, "bird")}
    assert np.array_equal(pixels(out / "unlabeled")["000000"], picture)


def test_pets(root, prepare):
    write_images(root, "images/Bengal_1.jpg", "images/basset_hound_10.jpg")
    for listing in ("trainval", "test"):
        write(root / f"annotations/{listing}.txt", "Bengal_1 2 1 2\nbasset_hound_10 1 2 3\n")
    expected = {"Bengal_1.jpg": (1, "Bengal"), "basset_hound_10.jpg": (0, "basset hound")}
    assert labels(prepare("pets") / "test") == expected


def test_cars(root, prepare):
    write_images(root, *(f"cars_{split}/{n}.jpg" for split in ("train", "test") for n in "12"))
    names = np.array(["Van 2007", "Coupe 2012"], dtype=object)
    savemat(write(root / "devkit/cars_meta.mat", ""), {"class_names": names})
    for file in ("devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat"):
        savemat(
            root / file,
            {"annotations": struct_array(**{"class": [2, 1], "fname": ["1.jpg", "2.jpg"]})},
        )
    assert labels(prepare("cars") / "train") == {
        "1.jpg": (1, "Coupe 2012"),
        "2.jpg": (0, "Van 2007"),
    }


def karpathy(splits, **more):
    images = [
        {"filename": f"{s}.jpg", "split": s, "sentences": [{"raw": s}], **more} for s in splits
    ]
    return json.dumps({"images": images})


def test_coco(root, prepare):
    write_images(root, "val2017/a.jpg")
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "caption": "x"}],
    }
    write(root / "annotations/captions_val2017.json", json.dumps(document))
    assert captions_by_source(prepare("coco") / "val2017") == {"a.jpg": ["x"]}

    splits = ["train", "restval", "val", "test"]
    write_images(root, *(f"val2014/{split}.jpg" for split in splits))
    write(root / "dataset_coco.json", karpathy(splits, filepath="val2014"))
    assert sorted(captions_by_source(prepare("coco") / "train").values()) == [
        ["restval"],
        ["train"],
    ]


def test_flickr8k(root, prepare):
    splits = ["train", "dev", "test"]
    write_images(root / "Flicker8k_Dataset", *(f"{split}.jpg" for split in splits))
    write(
        root / "Flickr8k.token.txt",
        "".join(f"{s}.jpg#{n}\t{s} {n}\n" for s in splits for n in "01"),
    )
    for split in splits:
        write(root / f"Flickr_8k.{split}Images.txt", f"{split}.jpg\n")
    assert captions_by_source(prepare("flickr") / "dev") == {"dev.jpg": ["dev 0", "dev 1"]}


def test_flickr30k(root, prepare):
    splits = ["train", "val", "test"]
    write_images(root / "flickr30k-images", *(f"{split}.jpg" for split in splits))
    write(root / "dataset_flickr30k.json", karpathy(splits))
    assert captions_by_source(prepare("flickr") / "test") == {"test.jpg": ["test"]}


@pytest.mark.parametrize("folder", [".", "shards"])
def test_web_captions(root, prepare, folder, capsys):
    write_tar(root / folder / "00000.tar", pairs(range(3)))
    write(root / folder / "00000_stats.json", '{"count": 5, "successes": 3}')
    prepare("web_captions", out=False)
    assert "3 samples in 1 shards; failed downloads: 2" in capsys.readouterr().out
    assert (root / folder / "vlp-index.json").exists()


@pytest.mark.parametrize(
    ("first", "failed"),
    [
        ('{"successes": 3}', "not recorded"),
        ('{"count": 5, "successes": 3}', "2, as recorded for 1"),
    ],
)
def test_resharded_web_captions_do_not_say_what_failed(root, prepare, first, failed, capsys):
    for number, stats in enumerate([first, '{"successes": 3}', '{"succ']):
        write_tar(root / f"{number:08d}.tar", pairs(range(3)))
        write(root / f"{number:08d}_stats.json", stats)
    prepare("web_captions", out=False)
    assert f"9 samples in 3 shards; failed downloads: {failed}" in capsys.readouterr().out


MASK = encoded(noise(5).convert("P"), "PNG")


def test_ade20k(root, prepare):
    write_images(root, "images/validation/a.jpg", "images/validation/b.jpg")
    write(root / "annotations/validation/a.png", MASK)
    out = prepare("ade20k")
    assert [sample["mask.png"] for sample in read_samples(out / "val")] == [MASK]
    assert "missing mask" in (out / "val/rejected.jsonl").read_text()
    assert (
        EvalDataset(str(out / "val")).entries[0].image.read()
        == (root / "images/validation/a.jpg").read_bytes()
    )


def test_ade20k_records_its_void_and_its_names(root, prepare, capsys):
    write_images(root, "images/validation/a.jpg")
    write(root / "annotations/validation/a.png", MASK)
    legend = EvalDataset(str(prepare("ade20k") / "val")).legend()
    assert (legend.values, legend.names, legend.ignored) == ((*range(1, 151),), None, (0, 255))
    assert "objectInfo150.txt is missing" in capsys.readouterr().err

    names = ["hedge", "shed, hut", *(f"thing {n}, object" for n in range(147)), "hedge"]
    rows = (f"{n}\t0.01\t{900 - n}\t{200 - n}\t{name}\n" for n, name in enumerate(names, 1))
    write(root / "objectInfo150.txt", "Idx\tRatio\tTrain\tVal\tName\n" + "".join(rows))
    with pytest.raises(SystemExit):
        prepare("ade20k")
    assert "--overwrite" in capsys.readouterr().err
    legend = EvalDataset(str(prepare("ade20k", "--overwrite") / "val")).legend()
    assert (*legend.names[:3], legend.names[-1]) == ("hedge", "shed", "thing 0", "hedge #2")
    assert legend.numbers(np.array([0, 1, 150])).tolist() == [150, 0, 149]


def test_pascal(root, prepare):
    write_images(root, "JPEGImages/a.jpg")
    objects = "<object><name>person</name><part><name>hand</name></part></object>"
    write(root / "Annotations/a.xml", f"<annotation>{objects * 2}</annotation>")
    for folder, split in (("SegmentationClass", "train"), ("SegmentationObject", "val")):
        write(root / folder / "a.png", MASK)
        write(root / f"ImageSets/Segmentation/{split}.txt", "a\n")
    (sample,) = read_samples(shards := prepare("pascal") / "val")
    legend = EvalDataset(str(shards)).legend()
    assert (len(legend), legend.ignored) == (21, (255,))
    assert [legend.names[value] for value in (0, 15, 20)] == ["background", "person", "tvmonitor"]
    assert (sample["mask.png"], sample["instances.png"], sample["json"]["objects"]) == (
        MASK,
        MASK,
        ["person"],
    )


def objects(folder):
    return {entry.name: entry.extras["objects"] for entry in EvalDataset(str(folder)).entries}


def named_pixels(folder):
    """Each pixel of the only mask, as its class's name or None."""
    (sample,), legend = read_samples(folder), EvalDataset(str(folder)).legend()
    numbers = legend.numbers(np.asarray(Image.open(io.BytesIO(sample["mask.png"]))))
    return [(*legend.names, None)[number] for number in numbers.ravel()]


def test_pascals_labels_leave_out_difficult_objects(root, prepare):
    write_images(root, "JPEGImages/a.jpg")
    each = "<object><name>{}</name><difficult>{}</difficult></object>".format
    write(root / "Annotations/a.xml", f"<a>{each('dog', 0)}{each('cat', 1)}{each('bus', 0)}</a>")
    for listing in ("trainval", "test"):
        write(root / f"ImageSets/Main/{listing}.txt", "a\n")
    assert objects(prepare("pascal", "--labels") / "test") == {"a.jpg": ["bus", "dog"]}


def test_cocos_instances(root, prepare):
    source = annotated.instances(root, 2)
    (root / "images").rename(root / "val2014")
    write(root / "annotations/instances_val2014.json", source.read_text())
    write(root / "dataset_coco.json", karpathy(["test"]))
    found = objects(prepare("coco", "--instances") / "val2014")
    assert found["0.png"] == [] and {"red", "green", "blue"} >= {*found["1.png"]} != set()


def test_visual_genome_keeps_the_commonest_objects(root, prepare):
    write_images(root, "VG_100K/1.jpg", "VG_100K_2/20.jpg")
    things = [f"thing {n}" for n in range(499)]
    names = {1: ["Tree", "tree", *things], 20: ["tree", "rare", *things]}
    listed = [{"image_id": n, "objects": [{"names": [e]} for e in own]} for n, own in names.items()]
    write(root / "objects.json", json.dumps(listed))
    out = prepare("visual_genome")
    assert objects(out / "train") == {"1.jpg": sorted(["tree", *things])}
    assert objects(out / "test") == {"20.jpg": sorted(["tree", *things])}


def test_pascal_context_keeps_its_59_classes_by_name(root, prepare):
    write(root / "JPEGImages/a.jpg", encoded(noise(0, (4, 1)), "JPEG"))
    write(root / "labels.txt", "1: accordion\n2: aeroplane\n9: bag\n458: wood\n459: wool\n")
    write(root / "59_labels.txt", "1: aeroplane\r\n2: wood\r\n3: bag\r\n")
    savemat(write(root / "trainval/a.mat", ""), {"LabelMap": np.uint16([[458, 1, 9, 2]])})
    for split in ("train", "val"):
        write(root / f"ImageSets/Main/{split}.txt", "a\n")
    assert named_pixels(prepare("pascal_context") / "val") == ["wood", None, "bag", "aeroplane"]


def test_coco_stuff_has_171_classes_in_spoken_words(root, prepare):
    known = {1: "person", 171: "wall-brick", 178: "water-other", 180: "window-blind"}
    write(root / "labels.txt", "".join(f"{n}: {known.get(n, f'c{n}')}\n" for n in range(183)))
    values = Image.fromarray(np.uint8([[0, 170, 177, 179, 255]]))
    for split in ("train", "val"):
        write(root / f"{split}2017/{split}.jpg", encoded(noise(0, (5, 1)), "JPEG"))
        write(root / f"annotations/{split}2017/{split}.png", encoded(values, "PNG"))
    out = prepare("coco_stuff") / "train"
    assert named_pixels(out) == ["person", "brick wall", "water", "window blind", None]
    assert len(EvalDataset(str(out)).legend()) == 171


def test_the_synthetic_scenes(root, prepare, monkeypatch):
    monkeypatch.setattr(synthetic_scenes.write_scenes, "__defaults__", (3, 2))
    out = prepare("scenes")
    assert [len(objects(out / split)) for split in ("train", "val")] == [3, 2]


def test_a_wrong_root_exits_2(prepare, capsys):
    with pytest.raises(SystemExit) as stopped:
        prepare("pets")
    assert stopped.value.code == 2
    assert "trainval.txt is missing" in capsys.readouterr().err
