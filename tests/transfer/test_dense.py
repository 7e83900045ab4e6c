"""UperNet and Mask R-CNN: any tower's maps, their losses, their predictions and their scores."""

import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vlp as library
from tests.support import annotated, scenes
from tests.support.data import encoded, write
from tests.support.one_step import OneStep
from tests.support.running import logged, quick, refused, train_words, vlp
from vlp import prediction
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.evaluate.metrics.coco_matches import Matches
from vlp.evaluate.runner import Evaluation
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks import detect
from vlp.models.image.encoder import ImageSettings, from_library
from vlp.models.image.pyramid import Taps
from vlp.models.image.windows import windowed

RESNET = {"channels": [8, 16, 24, 32], "stem_width": 8}
STAGED = {
    "resnet10t": RESNET,
    "resnet26": RESNET | {"base_width": 16},
    "convnext_atto": {"dims": [8, 16, 24, 32], "depths": [1, 1, 1, 1]},
    "swin_tiny_patch4_window7_224": {
        "embed_dim": 12,
        "depths": [1, 1, 1, 1],
        "num_heads": [1, 1, 1, 1],
    },
}


def tower(name, size, **args):
    return from_library(name, ImageSettings(args=args, size=size), False).eval()


def noise(size):
    return torch.randint(256, (2, size, size, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", STAGED)
def test_a_staged_tower_gives_timms_own_intermediates(name, recomputes):
    encoder, images = tower(f"timm:{name}", 224, **STAGED[name]), noise(224)
    net, taps = encoder.tower.net, Taps(encoder)
    expected = net.forward_intermediates(encoder.normalised(images), 4, intermediates_only=True)
    if recomputes:
        encoder.tower.checkpoint_activations()
    torch.testing.assert_close(found := taps(encoder, images), expected)
    assert all(each.requires_grad for each in found)


def test_a_vit_gives_blocks_4_6_8_and_12():
    encoder, images = tower("timm:vit_tiny_patch16_224", 48, embed_dim=12), noise(48)
    wanted = {"indices": [3, 5, 7, 11], "intermediates_only": True}
    expected = encoder.tower.net.forward_intermediates(encoder.normalised(images), **wanted)
    torch.testing.assert_close(Taps(encoder)(encoder, images), expected)


def test_windows_keep_attention_local_in_all_but_four_blocks():
    encoder, images = tower("open_clip:ViT-B-16", 40, layers=8, width=64, patch_size=8), noise(40)
    blocks, tokens = encoder.tower.trunk().blocks, torch.randn(2, 26, 64)
    whole = [block(tokens) for block in blocks]
    corner = [1 + 5 * row + column for row in range(3) for column in range(3)]
    with torch.no_grad(), windowed(encoder, 3):
        found = [block(tokens) for block in blocks]
        assert encoder.encode(images).patches.shape == (2, 25, 64)
    assert [torch.allclose(*pair, atol=1e-5) for pair in zip(found, whole, strict=True)] == [
        False,
        True,
    ] * 4
    torch.testing.assert_close(found[0][:, corner], blocks[0](tokens[:, [0, *corner]])[:, 1:])
    assert torch.equal(blocks[0](tokens), whole[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["upernet", "maskrcnn"])
@pytest.mark.parametrize(
    "image",
    [
        {"name": "timm:resnet10t", "args": RESNET, "size": 64},
        {
            "name": "open_clip:ViT-B-16",
            "args": {"layers": 6, "width": 64, "patch_size": 14},
            "size": 64,
        },
    ],
)
def test_other_towers_train_with_recomputed_activations(shards_for, tmp_path, name, image):
    more = [
        f"model.image={json.dumps(image)}",
        *(["objective.window=3"] if name == "maskrcnn" else []),
    ]
    for folder, recomputes in (("plain", "false"), ("recomputed", "true")):
        quick(
            f"tiny/{name}",
            shards_for(name),
            tmp_path / folder,
            *more,
            f"train.activation_checkpointing={recomputes}",
        )
    plain, recomputed = (
        [line["grad_norm"] for line in logged(tmp_path / f)] for f in ("plain", "recomputed")
    )
    assert recomputed == pytest.approx(plain, rel=1e-3)


def test_upernets_loss_is_a_mean_over_labelled_pixels(mask_shards):
    step = OneStep(train_words("tiny/upernet", mask_shards, "unused", "objective.drop_path=0"))
    network, labels = step.objective.network, step.batch.targets["labels"].long()
    assert (labels == 4).any()
    main, auxiliary = (
        -logits.double()
        .log_softmax(1)
        .permute(0, 2, 3, 1)[labels < 4]
        .gather(1, labels[labels < 4, None])
        .mean()
        for logits in network.segmenter(network.image, step.batch.views[0])
    )
    found = [loss.item() for loss in step.losses.values()]
    assert found == pytest.approx([main.item(), 0.4 * auxiliary.item()], rel=1e-5)


@given(st.integers(1, 3000), st.integers(8, 600))
def test_windows_cover_every_pixel(length, window):
    starts = prediction.window_starts(length, window)
    assert (starts[0], starts[-1] + window) == (0, max(length, window))
    assert all(0 < gap <= window for gap in np.diff(starts))


def test_the_published_windows():
    assert prediction.window_starts(1200, 512) == [0, 341, 682, 688]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 4), (4, 9), (11, 4)])
def test_true_masks_score_1(transferred, tmp_path, shape):
    """A segmenter that reads each pixel's colour, through the real windows and scoring."""

    def by_colour(_, images):
        colours = torch.tensor(list(scenes.COLOURS.values()))
        return [-(images[..., None, :].float() - colours).abs().sum(-1).permute(0, 3, 1, 2)]

    grids = scenes.scenes(tmp_path, 3, shape=shape)
    model = library.load(transferred("upernet"))
    model.network.segmenter.forward = by_colour
    settings = EvalSettings(
        task="segment", data=str(tmp_path / "images"), masks=str(tmp_path / "masks")
    )
    assert Evaluation(settings).run(model)["metrics"] == {"miou": 1, "pixel_accuracy": 1}
    assert np.array_equal(model.segment(tmp_path / "images/000.png"), scenes.mask(grids[0]))


@pytest.mark.slow
def test_upernet_learns_and_segment_scores_it(transferred, mask_shards, tmp_path):
    run = transferred("upernet")
    scenes.scenes(tmp_path, 6, seed=1, shape=(4, 7))
    words = ["eval", "segment", run, tmp_path / "images", "--masks", tmp_path / "masks"]
    assert (found := vlp(*words))["metrics"]["miou"] > 0.7
    assert list(found["per_class"]) == scenes.NAMES
    assert list(vlp(*words, "--ignore", 0)["per_class"]) == scenes.NAMES[1:]
    assert vlp("eval", "segment", run, mask_shards)["samples"] == 24
    write(tmp_path / "masks/002.png", encoded(scenes.mask(np.full((4, 7), 9)), "PNG"))
    assert "002.png holds the value 9" in refused(*words)


def truths(source):
    return [
        detect.true_objects(e, (annotated.HEIGHT, annotated.WIDTH))
        for e in EvalDataset(str(source)).entries
    ]


def test_true_boxes_and_masks_score_1(box_shards):
    true = truths(box_shards)
    predicted = [
        [each | {"score": 1.0} for each in objects if not each["iscrowd"]] for objects in true
    ]
    assert list(detect.report(true, predicted)["metrics"].values()) == pytest.approx([1] * 6)
    assert set(detect.report(true, [[] for _ in true])["metrics"].values()) == {0}


@pytest.mark.parametrize("seed", range(4))
def test_a_resample_scores_as_pycocotools_does_on_copies_of_the_images(seed, box_shards):
    generator, true = np.random.default_rng(seed), truths(box_shards)

    def guess(each):
        box = (each["bbox"] + generator.normal(0, 2, 4)).tolist()
        return each | {"bbox": box, "score": generator.random(), "iscrowd": 0}

    guesses = [[guess(e) for e in objects * 2 if generator.random() < 0.6] for objects in true]
    names = ["blue", "green", "red"]
    scorer = detect._scorer(detect._as_coco(true, names), detect._as_coco(guesses, names), "bbox")
    drawn = generator.integers(3, size=len(true))
    copies = (
        [own for own, count in zip(images, drawn, strict=True) for _ in range(count)]
        for images in (true, guesses)
    )
    expected, found = detect.report(*copies), Matches(scorer).average_precision(drawn)
    assert [found.mean(), found[0], found[5]] == pytest.approx([*expected["metrics"].values()][:3])
    low, high = expected["intervals"]["box_ap50"]
    assert low < found[0] < high < low + 0.6


@pytest.mark.slow
def test_maskrcnn_learns_and_detect_gives_pycocotools_own_scores(transferred, box_shards):
    run, source = transferred("maskrcnn"), box_shards.parent / "instances.json"
    found = vlp("eval", "detect", run, source)["metrics"]
    assert min(found["box_ap50"], found["mask_ap50"]) > 0.4
    assert vlp("eval", "detect", run, box_shards)["metrics"] == pytest.approx(found, abs=0.01)

    model, truth, results = library.load(run), COCO(source), []
    ids = {each["name"]: each["id"] for each in annotated.CATEGORIES}
    for number, image in truth.imgs.items():
        seen = model.detect(Image.open(source.parent / "images" / image["file_name"]))
        for index, (left, top, right, bottom) in enumerate(seen.boxes.tolist()):
            mask = annotated.coco.encode(np.asfortranarray(seen.mask(index).byte().numpy()))
            told = {"image_id": number, "category_id": ids[seen.names[index]], "segmentation": mask}
            results.append(
                told
                | {
                    "score": seen.scores[index].item(),
                    "bbox": [left, top, right - left, bottom - top],
                }
            )
    truth.dataset["info"] = {}
    for kind, measure in (("box", "bbox"), ("mask", "segm")):
        scorer = COCOeval(truth, truth.loadRes(results), measure)
        for part in (scorer.evaluate, scorer.accumulate, scorer.summarize):
            part()
        assert [found[f"{kind}_ap{iou}"] for iou in ("", 50, 75)] == pytest.approx(scorer.stats[:3])


def test_maskrcnns_terms_are_torchvisions_means(box_shards):
    means = {}

    def listen(objective):
        for part in (objective.network.detector.rpn, objective.network.detector.roi_heads):
            part.register_forward_hook(lambda _, __, output: means.update(output[1]))

    step = OneStep(train_words("tiny/maskrcnn", box_shards, "unused"), change=listen)
    torch.testing.assert_close(list(step.losses.values()), list(means.values()))
    counts = {name: int(term.over) for name, term in step.output.terms.items()}
    assert counts["objectness"] == 8 * 256
    assert 0 < counts["mask"] <= counts["class"] / 4 <= 8 * 8 / 4


def test_a_batch_with_no_object_trains(tmp_path):
    source = annotated.instances(tmp_path, 3, lambda told: told["annotations"].clear())
    vlp("shards", "build", source, "--out", tmp_path / "shards")
    assert quick("tiny/maskrcnn", tmp_path / "shards", tmp_path / "run")["skipped"] == 0
    assert logged(tmp_path / "run")[0]["loss/mask"] == 0
    assert "no object to find" in refused("eval", "detect", tmp_path / "run", source)


def test_a_missing_extra_gives_its_install_command(box_shards, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    said = refused("train", *train_words("tiny/maskrcnn", box_shards, tmp_path / "run"))
    assert "pip install 'vlp[coco]'" in said


@pytest.mark.slow
@pytest.mark.parametrize("task", ["segment", "detect", "vqa", "caption"])
def test_a_model_without_the_part_is_refused(transferred, shards, task):
    assert "Train one with `vlp train cpu/" in refused(
        "eval", task, transferred("finetune"), shards
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shown"), [("upernet", "segments"), ("maskrcnn", "objects")])
def test_the_report_shows_predictions(transferred, tmp_path, name, shown):
    assert vlp("report", transferred(name), "--out", tmp_path / "a.html")["notes"] == []
    assert (tmp_path / "a.html").read_text().count(f'<img class="{shown}"') == 6


def test_maskrcnn_in_bf16_keeps_its_boxes_exact(box_shards):
    step, seen = OneStep(train_words("tiny/maskrcnn", box_shards, "unused")), []
    step.objective.network.detector.rpn.register_forward_hook(
        lambda _, __, out: seen.extend(out[0])
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert all(term.sum.isfinite() for term in step.objective(step.batch).terms.values())
    assert not torch.equal(seen[0], seen[0].bfloat16().float())


@pytest.mark.slow
def test_a_mask_whose_box_reaches_into_the_padding_is_cut_and_not_squeezed(transferred):
    shape = torch.zeros(1, 1, 28, 28)
    shape[:, :, :14] = 1
    found = {"boxes": torch.tensor([[0.0, 0, 64, 64]]), "masks": shape, "scores": torch.ones(1)}
    model = library.load(transferred("maskrcnn"))
    model.network.detector.forward = lambda *_: [found | {"labels": torch.tensor([1])}]
    seen = model.detect(Image.new("RGB", (128, 64)))
    assert seen.boxes.tolist() == [[0, 0, 128, 64]]
    assert seen.mask(0).float().mean() > 0.95


def test_boxes_without_outlines_are_refused(transferred, tmp_path):
    def blank(told):
        for each in told["annotations"]:
            each["segmentation"] = []
        for image in told["images"]:
            image["width"] *= 1.0

    source = annotated.instances(tmp_path, 5, blank)
    assert vlp("shards", "build", source, "--out", tmp_path / "shards")["samples"] == 5
    words = train_words("tiny/maskrcnn", tmp_path / "shards", tmp_path / "run")
    assert "no outlines" in refused("train", *words)
    assert "no outlines" in refused("eval", "detect", transferred("maskrcnn"), source)


def test_full_balance_is_the_mean_of_each_classs_loss(mask_shards):
    words = train_words(
        "tiny/upernet", mask_shards, "unused", "objective={drop_path: 0, balance: 1}"
    )
    step = OneStep(
        words, change=lambda own: own.network.segmenter.head.classifier[1].bias.normal_()
    )
    network, labels = step.objective.network, step.batch.targets["labels"]
    scores = network.segmenter(network.image, step.batch.views[0])[0].double().log_softmax(1)
    expected = np.mean([-scores[:, each][labels == each].mean().item() for each in range(4)])
    assert step.losses["segmentation"].item() == pytest.approx(expected, rel=1e-5)
