"""Segmentation and discovery, on pictures whose blocks are the model's patches."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.data import encoded, write
from tests.support.running import refused, train, vlp
from tests.support.scenes import NAMES, mask, picture, scenes
from vlp.data.labels import segmentation_maps
from vlp.data.sources.eval_dataset import EvalDataset


def linear_seg(model, test, train, *flags):
    data = test / "images", "--masks", test / "masks"
    learn = "--train", train / "images", "--train-masks", train / "masks"
    return "eval", "linear-seg", model, *data, *learn, "--image-size", 32, *flags


def zeroshot_seg(model, folder, *flags, names=NAMES):
    file = write(folder / "names.txt", "\n".join(names))
    data = folder / "images", "--masks", folder / "masks", "--classnames", file
    return "eval", "zeroshot-seg", model, *data, *flags


@pytest.mark.slow
def test_both_patch_probes_find_the_colours(colours, tmp_path):
    scenes(tmp_path / "train", 12)
    grids = scenes(tmp_path / "test", 5, 1)
    found = vlp(*linear_seg(colours, tmp_path / "test", tmp_path / "train"))
    assert set(found["metrics"].values()) == {1}
    # One block is now labelled green, whatever its colour.
    wrong = grids[0].copy()
    wrong[tuple(np.argwhere(wrong == 0)[0])] = 1
    write(tmp_path / "test/masks/000.png", encoded(mask(wrong), "PNG"))
    found = vlp(*linear_seg(colours, tmp_path / "test", tmp_path / "train"))
    red, green = (grids == 0).sum(), (grids == 1).sum()
    expected = {"0": (red - 1) / red, "1": green / (green + 1), "2": 1, "3": 1}
    assert found["per_class"] == found["knn_per_class"] == pytest.approx(expected)


def test_neighbours_vote_on_each_pixel_of_a_patch(colours, tmp_path):
    """The top two rows of every block are class 4, which no patch's commonest label is."""
    for name, seed in (("train", 0), ("test", 1)):
        for number, blocks in enumerate(scenes(tmp_path / name, 10, seed)):
            values = np.where(np.arange(32)[:, None] % 8 < 2, 4, mask(blocks)).astype(np.uint8)
            write(
                tmp_path / name / f"masks/{number:03d}.png", encoded(Image.fromarray(values), "PNG")
            )
    found = vlp(*linear_seg(colours, tmp_path / "test", tmp_path / "train"))["metrics"]
    assert (found["knn_miou"], found["pixel_accuracy"]) == (1, 0.75)


def test_shuffled_masks_score_chance(colours, tmp_path):
    generator = np.random.default_rng(5)
    for name in ("train", "test"):
        scenes(tmp_path / name, 30, len(name), values=lambda b: generator.integers(4, size=b.shape))
    found = vlp(*linear_seg(colours, tmp_path / "test", tmp_path / "train"))["metrics"]
    assert [found["pixel_accuracy"], found["knn_pixel_accuracy"]] == pytest.approx(
        [0.25] * 2, abs=0.07
    )


@pytest.mark.parametrize("flags", [[], ["--prompt-denoising"], ["--key-smoothing"]])
def test_maskclip_segments_a_wide_image_whole(flags, colours, tmp_path):
    blocks = np.tile(np.array([0, 0, 0, 2, 2, 2, 2, 2]), (4, 1))
    write(tmp_path / "images/a.png", encoded(picture(blocks), "PNG"))
    write(tmp_path / "masks/a.png", encoded(mask(blocks), "PNG"))
    found = vlp(*zeroshot_seg(colours, tmp_path, *flags))
    assert (found["templates"], found["resize"]) == (85, "shortest")
    assert found["per_class"] == pytest.approx(
        {"red": 1, "blue": 1}, abs=0.1 if "--key-smoothing" in flags else 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "flags", "names", "ignored"),
    [
        ([0, 1, 2, 255], [], NAMES[:3], [255]),
        ([0, 1, 2, 3], [], NAMES[:3], [3, 255]),  # CamVid's way
        ([1, 2, 3, 0], ["--ignore", 0], NAMES[:3], [0, 255]),  # ADE20K's
        ([1, 2, 3, 0], ["--ignore", 0], ["void", *NAMES[:3]], [0, 255]),
        ([7, 26, 33, 255], [], ["7 red", "26 green", "33 blue"], [255]),
    ],
)
def test_void_values_and_names_are_matched(values, flags, names, ignored, colours, tmp_path):
    for colour, value in enumerate(values):
        write(tmp_path / f"images/{colour}.png", encoded(picture(np.full((4, 4), colour)), "PNG"))
        write(tmp_path / f"masks/{colour}.png", encoded(mask(np.full((4, 4), value)), "PNG"))
    found = vlp(*zeroshot_seg(colours, tmp_path, *flags, names=names))
    assert (found["per_class"], found["ignored_values"]) == (dict.fromkeys(NAMES[:3], 1), ignored)


def test_a_limit_does_not_shift_the_names(colours, tmp_path):
    """Names for the values 1 to 3. The subset lacks 3, and so looks like one of 0 to 2."""
    for name in "abc":
        write(tmp_path / f"images/{name}.png", encoded(picture(np.zeros((4, 4), int)), "PNG"))
    (kept,) = EvalDataset(str(tmp_path / "images"), limit=1).entries
    for name in ("a.png", "b.png", "c.png"):
        values = np.tile([0, 1, 1, 2 if name == kept.name else 3], (4, 1))
        write(tmp_path / "masks" / name, encoded(mask(values), "PNG"))
    found = vlp(*zeroshot_seg(colours, tmp_path, "--ignore", 0, "--limit", 1, names=NAMES[:3]))
    assert found["per_class"] == pytest.approx({"red": 2 / 3, "green": 0})


def test_255_is_a_class_among_hundreds(colours, tmp_path):
    names = [*(f"thing{value}" for value in range(1, 255)), "blue", "red"]
    for colour, value in ((2, 255), (0, 256)):
        write(tmp_path / f"images/{value}.png", encoded(picture(np.full((4, 4), colour)), "PNG"))
        values = Image.fromarray(np.full((32, 32), value, np.uint16))
        write(tmp_path / f"masks/{value}.png", encoded(values, "PNG"))
    found = vlp(*zeroshot_seg(colours, tmp_path, "--ignore", 0, "--template", "{}", names=names))
    assert found["per_class"] == {"blue": 1, "red": 1}


def test_an_image_never_gets_its_namesakes_mask(tmp_path):
    for name in ("day/1.png", "2.png"):
        write(tmp_path / name, "mask")
    found = segmentation_maps.MaskFolder(str(tmp_path), "").find(
        ["day/1.jpg", "night/1.jpg", "day/2.jpg"]
    )
    paths = [str(tmp_path / "day/1.png"), None, str(tmp_path / "2.png")]
    assert [each and each.path for each in found] == paths


def test_bad_masks_are_counted_or_refused(colours, tmp_path):
    scenes(tmp_path, 9)
    (tmp_path / "masks/000.png").unlink()
    write(tmp_path / "masks/001.png", "no")
    write(tmp_path / "masks/002.png", encoded(mask(np.zeros((4, 2))), "PNG"))
    shutil.copy(tmp_path / "images/003.png", tmp_path / "masks/003.png")
    reasons = ["missing mask", "unreadable mask", "mask of another shape", "coloured mask"]
    assert vlp(*zeroshot_seg(colours, tmp_path))["rejected_by_reason"] == dict.fromkeys(reasons, 1)
    write(tmp_path / "masks/004.png", encoded(mask(np.full((4, 4), 9)), "PNG"))
    assert "004.png holds the value 9" in refused(*zeroshot_seg(colours, tmp_path))
    assert "as --masks" in refused("eval", "discovery", colours, tmp_path / "images")
    assert "--classnames" in refused(
        "eval", "zeroshot-seg", colours, tmp_path / "images", "--masks", tmp_path / "masks"
    )


@pytest.mark.parametrize(
    ("mode", "options"), [("P", {}), ("P", {"bits": 2}), ("I;16", {}), ("RGB", {})]
)
def test_a_mask_gives_its_numbers_however_it_is_stored(mode, options):
    values = np.arange(12, dtype=np.uint8).reshape(3, 4) % 4
    image = Image.fromarray(values.astype(np.uint16) if mode == "I;16" else values)
    if mode == "P":
        image.putpalette([200, 0, 0, 0, 90, 0, 7, 7, 7, 1, 2, 3])
    stored = encoded(image.convert("RGB") if mode == "RGB" else image, "PNG", **options)
    np.testing.assert_array_equal(segmentation_maps.decode(stored), values)


STRIPES = np.tile([3, 0, 0, 2], (4, 1))  # grey is the background


def test_k_means_discovers_the_stripes(colours, tmp_path):
    write(tmp_path / "images/a.png", encoded(picture(STRIPES), "PNG"))
    write(tmp_path / "masks/a.png", encoded(mask(STRIPES), "PNG"))
    write(tmp_path / "objects/a.png", encoded(mask(np.tile([3, 0, 1, 2], (4, 1))), "PNG"))
    words = "eval", "discovery", colours, tmp_path / "images", "--masks", tmp_path / "masks"
    words += "--clusters", 3, "--background", 3, "--image-size", 32
    found = vlp(*words)
    assert (found["protocol"], set(found["metrics"].values())) == ("discovery/k-means", {1})
    found = vlp(*words, "--instance-masks", tmp_path / "objects")["metrics"]
    assert [found[name] for name in ("miou", "mbo", "mbo_class")] == pytest.approx(
        [1 / 2, 2 / 3, 1]
    )


def test_a_fixed_grid_scores_by_its_cells_alone_and_discovery_is_compared(colours, tmp_path):
    for name, blocks in {"a": [[0, 0, 1, 1]] * 4, "b": [[0, 0, 1, 1]] * 2 + [[2] * 4] * 2}.items():
        write(tmp_path / f"images/{name}.png", encoded(picture(np.array(blocks)), "PNG"))
        write(tmp_path / f"masks/{name}.png", encoded(mask(blocks), "PNG"))
    data = tmp_path / "images", "--masks", tmp_path / "masks", "--image-size", 32
    found = vlp("eval", "discovery", colours, *data, "--grid", 2)
    # A half meets its best quadrant at an IoU of 0.5, and a quadrant meets itself at 1.
    assert found["protocol"] == "discovery/grid"
    assert found["metrics"]["miou"] == pytest.approx((0.5 + (1 + 0.5) / 2) / 2)
    fine = vlp("eval", "discovery", colours, *data, "--grid", 4)["metrics"]
    assert fine["jaccard"] == pytest.approx((1 / 8 + (1 / 4 + 1 / 8) / 2) / 2)
    assert "not both" in refused("eval", "discovery", colours, *data, "--grid", 2, "--clusters", 2)
    same = vlp("compare", colours, colours, *data, "--task", "discovery")
    assert (same["metric"], same["differences"]["miou"]["gap"]) == ("miou", 0)


def test_discovery_draws_cocos_polygons_run_lengths_and_crowds(colours, tmp_path):
    write(tmp_path / "a.png", encoded(picture(STRIPES), "PNG"))
    shapes = [
        {"segmentation": [[8, 0, 24, 0, 24, 32, 8, 32]]},
        {"segmentation": {"size": [32, 32], "counts": [24 * 32, 8 * 32]}},
        {"segmentation": {"size": [32, 32], "counts": [0, 4 * 32, 28 * 32]}, "iscrowd": 1},
    ]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 32, "height": 32}],
        "annotations": [{"image_id": 1, "category_id": 5, **shape} for shape in shapes],
        "categories": [{"id": 5, "name": "stripe"}],
    }
    data = write(tmp_path / "instances.json", json.dumps(document))
    found = vlp("eval", "discovery", colours, data, "--clusters", 3, "--image-size", 32)["metrics"]
    assert [found[name] for name in ("miou", "fg_ari", "mbo_class")] == pytest.approx([1, 1, 2 / 3])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "protocol"), [("slotmim", "slots"), ("cgssl", "concepts")])
def test_a_models_own_grouping_is_used(method, protocol, shards, tmp_path):
    train(f"tiny/{method}", shards, tmp_path / "run", "train.steps=2", "engine.name=torch")
    scenes(tmp_path, 3)
    words = (
        "eval",
        "discovery",
        tmp_path / "run",
        tmp_path / "images",
        "--masks",
        tmp_path / "masks",
    )
    found, clustered = vlp(*words), vlp(*words, "--clusters", 4)
    assert (found["protocol"], found["image_size"]) == (f"discovery/{protocol}", 224)
    assert found["metrics"] != clustered["metrics"]
