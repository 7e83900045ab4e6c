import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip import (
    OPENAI_IMAGENET_TEMPLATES,
    CustomTextCLIP,
    SimpleTokenizer,
    build_zero_shot_classifier,
)

import vlp as library
from tests.support.data import class_folders, write
from tests.support.running import refused, vlp
from vlp.evaluate import fewshot, retrieval, zeroshot

PAIRS = [("red", "star"), ("blue", "circle"), ("green", "cross")]


@pytest.fixture
def classes(tmp_path):
    return class_folders(tmp_path / "test", PAIRS, 7)


@given(st.integers(1, 30), st.integers(0, 99))
def test_recall_matches_a_sort(count, seed):
    generator = np.random.default_rng(seed)
    owners = np.repeat(np.arange(count), generator.integers(1, 4, count))
    images = generator.normal(size=(count, 4))
    texts = images[owners] + generator.normal(size=(len(owners), 4))
    scores, expected = texts @ images.T, {}
    for k in (1, 5, 10):
        hits = [owner in np.argsort(-row)[:k] for owner, row in zip(owners, scores, strict=True)]
        expected[f"text_to_image_r{k}"] = np.mean(hits)
        hits = [index in owners[np.argsort(-column)[:k]] for index, column in enumerate(scores.T)]
        expected[f"image_to_text_r{k}"] = np.mean(hits)
    assert retrieval.recall(*map(torch.from_numpy, (images, texts, owners))) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_a_constant_or_broken_model_gets_no_credit(value):
    same = torch.full((20, 3), value)
    assert set(retrieval.recall(same, same, torch.arange(20)).values()) == {0}


def test_accuracy_on_a_known_case():
    images = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    found = zeroshot.accuracy(images, torch.tensor([0, 0, 0, 1]), torch.eye(2))
    assert found == pytest.approx({"top1": 0.75, "top5": 1, "mean_per_class_recall": 5 / 6})


@pytest.mark.parametrize("width", [4, 50])
def test_the_ridge_probe_solves_its_least_squares_problem(width):
    generator = np.random.default_rng(0)
    train, test = generator.normal(2, 3, (12, width)), generator.normal(2, 3, (5, width))
    labels = np.arange(12) % 3

    def design(x):
        return np.c_[(x - train.mean(0)) / (train.std(0) + 1e-5), np.full(len(x), 100)]

    stacked = np.r_[design(train), 32 * np.eye(width + 1)]  # 32 is the root of the ridge
    wanted = np.r_[2 * np.eye(3)[labels] - 1, np.zeros((width + 1, 3))]
    expected = design(test) @ np.linalg.lstsq(stacked, wanted)[0]
    x, weights = fewshot.fit(torch.tensor(train), torch.tensor(labels), 3, torch.tensor(test))
    np.testing.assert_allclose(x @ weights.T, expected, atol=1e-9)


def test_zeroshot_agrees_with_open_clips_classifier(lit, classes):
    model = library.load(lit, "cpu")

    text = {"width": 32, "heads": 2, "layers": 2}
    peer = CustomTextCLIP(32, {"layers": 1, "width": 64, "image_size": 16}, text).eval()
    peer.text.load_state_dict(model.network.joint.text.state_dict())

    folders = sorted(classes.iterdir())
    names = [folder.name.replace("_", " ") for folder in folders]
    weights = build_zero_shot_classifier(peer, SimpleTokenizer(), names, OPENAI_IMAGENET_TEMPLATES)
    ours = zeroshot.class_vectors(model, names, zeroshot.default_templates(model))
    torch.testing.assert_close(ours, weights.T)
    guesses = [(model.encode_images(list(f.iterdir())) @ weights).argmax(1) for f in folders]
    right = sum((guess == label).sum().item() for label, guess in enumerate(guesses))
    found = vlp("eval", "zeroshot", lit, classes)
    assert (found["protocol"], found["templates"]) == ("zeroshot/text-encoder", 80)
    assert found["metrics"]["top1"] == right / 21


def test_a_head_scores_before_lit_and_says_so(tower, classes):
    found = vlp("eval", "zeroshot", tower, classes)
    assert found["protocol"] == "zeroshot/superclass-head"
    assert found["metrics"]["top1"] > 0.9


def test_shards_score_as_their_source_does(lit, shards, classes, tmp_path):
    in_place, packed = (
        vlp("eval", "retrieval", lit, d) for d in (shards.parent / "train.csv", shards)
    )
    assert (in_place["samples"], in_place["captions"]) == (90, 270)
    assert in_place["metrics"]["text_to_image_r10"] == pytest.approx(
        packed["metrics"]["text_to_image_r10"], abs=0.01
    )
    vlp("shards", "build", classes, "--out", tmp_path / "shards")
    folder, packed = (vlp("eval", "zeroshot", lit, d) for d in (classes, tmp_path / "shards"))
    assert folder["metrics"] == packed["metrics"]


def test_fewshot_matches_labels_by_name(tower, classes, tmp_path):
    pool = class_folders(tmp_path / "train", [("white", "ring"), *PAIRS, ("purple", "ring")], 11, 1)
    found = vlp("eval", "fewshot", tower, classes, "--train", pool)
    assert (found["classes"], found["shots"]) == (5, 10)
    assert found["metrics"]["top1"] > 0.9
    assert "fewer than 12" in refused(
        "eval", "fewshot", tower, classes, "--train", pool, "--shots", 12
    )
    assert "white_ring" in refused("eval", "fewshot", tower, pool, "--train", classes)


def test_an_unreadable_image_is_counted(tower, classes, capsys):
    write(classes / "red_star/broken.jpg", "no")
    found = vlp("eval", "zeroshot", tower, classes)
    assert (found["samples"], found["rejected_by_reason"]) == (21, {"unreadable image": 1})
    assert "broken.jpg" in capsys.readouterr().err


def test_class_names_and_templates_are_used(tower, classes, tmp_path):
    swapped = write(tmp_path / "names.txt", "\ufeffred star\r\nblue circle\r\ngreen cross\r\n\r\n")
    found = vlp(
        "eval", "zeroshot", tower, classes, "--classnames", swapped, "--template", "a {}", "{c}"
    )
    assert found["templates"] == 2
    assert found["metrics"]["top1"] < 0.1


def test_bad_requests_are_refused(tower, shards, classes, tmp_path):
    table = shards.parent / "train.csv"
    assert "no captions" in refused("eval", "retrieval", tower, classes)
    assert "no classes" in refused("eval", "zeroshot", tower, table)
    assert "--train" in refused("eval", "fewshot", tower, classes)
    assert "--images" in refused("eval", "retrieval", tower, table, "--images", tmp_path)
    assert "has no {}" in refused("eval", "zeroshot", tower, classes, "--template", "a photo")
    assert "cannot score texts" in refused("eval", "zeroshot", "open_clip:ViT-S-32", classes)
    names = write(tmp_path / "names.txt", "one\n")
    assert "3 classes" in refused("eval", "zeroshot", tower, classes, "--classnames", names)
