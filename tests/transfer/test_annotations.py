"""Masks, boxes and conversations: into shards, and through the stream with their images."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support import annotated, scenes
from tests.support.data import encoded, read_samples, write
from tests.support.one_step import build
from tests.support.running import quick, refused, train_words, vlp
from vlp.data.stream import Stream

PALETTE = torch.tensor(list(scenes.COLOURS.values()))


def stream_of(recipe, shards, *overrides):
    objective = build(train_words(recipe, shards, "unused", *overrides))
    return Stream(objective.context.corpus, objective.inputs, 0)


def nearest_colour(pixels):
    return (pixels[..., None, :].int() - PALETTE).abs().sum(-1).argmin(-1)


def rejected(folder):
    return [json.loads(line) for line in (folder / "rejected.jsonl").read_text().splitlines()]


def build_masks(folder, *flags):
    source = [folder / "images", "--masks", folder / "masks"]
    return vlp("shards", "build", *source, "--out", folder / "shards", *flags)


def test_masks_follow_their_crops_and_flips(mask_shards):
    stream = stream_of("tiny/upernet", mask_shards, "data.jitter_share=0", "model.image.size=64")
    padded = []

    @settings(max_examples=15)
    @given(st.integers(0, 10**9))
    def check(position):
        batch = stream.batch(np.arange(4) + position)
        labels, seen = batch.targets["labels"], nearest_colour(batch.views[0])
        assert (labels == seen)[labels < 4].float().mean() > 0.93  # edges blend
        assert (batch.views[0][labels == 4] == torch.tensor([123, 117, 104])).all()
        padded.append(bool((labels == 4).any()))

    check()
    assert any(padded)


@pytest.mark.parametrize("flags", [[], ["--longest-side", 40]])
def test_boxes_and_masks_follow_their_crops_and_flips(tmp_path, flags):
    def forget_sizes(document):
        for image in document["images"]:
            del image["width"], image["height"]

    source = annotated.instances(tmp_path, 10, forget_sizes)
    vlp("shards", "build", source, "--out", tmp_path / "shards", *flags)
    sizes = ["objective.scales=[0.6,2]", "model.image.size=128"]
    batch = stream_of("tiny/maskrcnn", tmp_path / "shards", *sizes).batch(np.arange(40))
    targets, images = batch.targets, torch.arange(40).repeat_interleave(batch.targets["counts"])
    assert (targets["counts"] == 0).sum() >= 8
    assert len(images) > 30
    for image, box, label, mask in zip(
        images, *map(targets.get, ("boxes", "labels", "masks")), strict=True
    ):
        rows, columns = mask.nonzero().T
        around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (around - box).abs().max() <= 1
        if mask.sum() > 400:
            assert nearest_colour(batch.views[0][image][mask.bool()].float().mean(0)) == label - 1


def test_a_crowd_is_no_target_and_an_empty_image_is_kept(box_shards):
    batch = stream_of("tiny/maskrcnn", box_shards, "objective.scales=[1,1]").batch(np.arange(20))
    assert sorted(batch.targets["counts"].tolist()) == [0] * 4 + [1] + [2] * 15
    assert (box_shards / "classnames.txt").read_text().split() == ["red", "green", "blue"]


@pytest.mark.parametrize(
    ("box", "reason"),
    [
        ([70, 5, 20, 5], "box outside its image"),
        ([-9, 5, 20, 5], "box outside its image"),
        ([5, 5, -3, 5], "box outside its image"),
        ([5, 5, float("nan"), 5], "box outside its image"),
        ([5, 5, "9", 5], "bad box"),
    ],
)
def test_a_bad_box_is_reported_with_its_file(tmp_path, box, reason):
    source = annotated.instances(tmp_path, 5, lambda told: told["annotations"][2].update(bbox=box))
    found = vlp("shards", "build", source, "--out", tmp_path / "shards")
    assert (found["samples"], found["rejected_by_reason"]) == (4, {reason: 1})
    assert rejected(tmp_path / "shards")[0]["source"] == "2.png"


def test_bad_masks_are_reported_with_their_files(tmp_path, capsys):
    scenes.scenes(tmp_path, 9)
    write(tmp_path / "classnames.txt", "\n".join(scenes.NAMES))
    write(tmp_path / "masks/001.png", encoded(scenes.mask(np.full((4, 4), 77)), "PNG"))
    write(tmp_path / "masks/002.png", encoded(scenes.mask(np.zeros((2, 4))), "PNG"))
    write(tmp_path / "masks/003.png", b"no picture")
    (tmp_path / "masks/004.png").unlink()
    assert build_masks(tmp_path)["samples"] == 5
    assert {row["source"]: row["reason"] for row in rejected(tmp_path / "shards")} == {
        "001.png": "mask value of no class",
        "002.png": "mask of another shape",
        "003.png": "unreadable mask",
        "004.png": "missing mask",
    }
    assert "masks/001.png holds 77" in capsys.readouterr().err
    assert build_masks(tmp_path, "--ignore", 77, "--overwrite")["samples"] == 6


def test_palette_masks_in_ade20ks_numbering(tmp_path):
    grids = scenes.scenes(tmp_path, 4, values=lambda blocks: (blocks + 1) % 4)  # grey is 0, void
    for path in (tmp_path / "masks").iterdir():
        (mask := Image.open(path).copy()).putpalette([200, 9, 9, 1, 2, 3, 90, 0, 0, 7, 7, 70])
        mask.save(path)
    names = write(tmp_path / "names.txt", "\n".join(scenes.NAMES[:3]))
    build_masks(tmp_path, "--classnames", names, "--ignore", 0, "--no-shuffle")
    still = ["objective.scales=[1,1]", "data.flip=false", "data.jitter_share=0"]
    stream = stream_of("tiny/upernet", tmp_path / "shards", *still)
    labels = stream.batch(np.arange(4)).targets["labels"][:, ::8, ::8]
    assert labels.tolist() == grids[stream.order.locate(np.arange(4))[1]].tolist()
    # Shards of those shards keep the classes.
    vlp("shards", "build", tmp_path / "shards", "--out", tmp_path / "again")
    assert stream_of("tiny/upernet", tmp_path / "again").inputs.annotator.legend.values == (1, 2, 3)


def test_shards_that_list_no_classes_take_them_from_the_recipe(tmp_path):
    scenes.scenes(tmp_path, 8)
    build_masks(tmp_path)
    for name in ("vlp-masks.json", "vlp-build.json"):  # The build's record holds a copy.
        (tmp_path / "shards" / name).unlink()
    words = train_words("tiny/upernet", tmp_path / "shards", tmp_path / "run")
    assert "objective.classes=N" in refused("train", *words)
    said = refused("train", *words, "objective.classes=3", "engine.name=torch")
    assert "mask value of no class" in said
    assert ".png holds 3" in said
    assert (
        quick(
            "tiny/upernet",
            tmp_path / "shards",
            tmp_path / "other",
            "objective={classes: 3, ignore: 3}",
        )["damaged"]
        == 0
    )


def test_each_conversation_is_a_sample_and_bad_ones_are_counted(tmp_path):
    annotated.plain_pictures(tmp_path)
    good = {"image": "red.png", "conversations": annotated.turns("<image>\nHue?", "red")}
    bad = [
        {"id": "text only", "conversations": good["conversations"]},
        good | {"image": ["red.png", "blue.png"]},
        good | {"conversations": annotated.turns("Hue?")},
        good | {"conversations": annotated.turns("Hue?", " ")},
        good | {"conversations": [{"from": ["human"], "value": 3}]},
    ]
    for name, text in (
        ("a.json", json.dumps),
        ("a.jsonl", lambda each: "\n".join(map(json.dumps, each))),
    ):
        source = write(tmp_path / name, text([good] * 6 + bad))
        found = vlp("shards", "build", source, "--out", out := tmp_path / f"{name}-shards")
        reasons = {"bad conversation": 3, "no image named": 1, "several images": 1}
        assert (found["samples"], found["rejected_by_reason"]) == (6, reasons)
        assert read_samples(out)[0]["json"]["conversations"] == good["conversations"]


@pytest.mark.parametrize(
    ("recipe", "said"),
    [("finetune", "no labels"), ("upernet", "`masks` option"), ("maskrcnn", "instances JSON")],
)
def test_shards_of_another_kind_are_refused(shards, tmp_path, recipe, said):
    assert said in refused("train", *train_words(f"tiny/{recipe}", shards, tmp_path / "run"))


def test_llava_refuses_shards_with_no_text(labelled_shards, tmp_path):
    said = refused("train", *train_words("tiny/llava", labelled_shards, tmp_path / "run"))
    assert "no captions or conversations" in said


@pytest.mark.parametrize(
    "told",
    [
        {"image": "red.png", "caption": "a wall", "conversations": annotated.turns("Hue?", "red")},
        {"image": "red.png", "captions": ["a wall"], "question": "Hue?", "answer": "red"},
        {"image": "red.png", "text": "a wall", "label": "yes"},
        {"filename": "red.png", "description": "a wall", "question": "Hue?", "answer": "red"},
    ],
)
def test_a_table_with_captions_and_questions_keeps_its_captions(tmp_path, told):
    annotated.plain_pictures(tmp_path)
    vlp(
        "shards", "build", write(tmp_path / "a.json", json.dumps([told])), "--out", tmp_path / "out"
    )
    assert read_samples(tmp_path / "out")[0]["json"]["captions"] == ["a wall"]
