"""Zero-shot and the probes, from files to scores."""

import json
import random
import shutil

import pytest
import torch
from open_clip import (
    OPENAI_IMAGENET_TEMPLATES,
    CustomTextCLIP,
    SimpleTokenizer,
    build_zero_shot_classifier,
)

import vlp as library
from tests.support.data import encoded, write, write_tar
from tests.support.running import refused, train, train_words, vlp, weights
from tests.support.scenes import NAMES, picture
from vlp import InputError
from vlp.data.labels.class_names import read_names, read_text_list
from vlp.data.sources.eval_dataset import EvalDataset
from vlp.evaluate.tasks.shared import prompts
from vlp.evaluate.tasks.shared.class_names import class_names

PROBES = ["fewshot", "knn", "linear", "attentive"]


def plain(colour):
    return encoded(picture([[NAMES.index(colour)] * 4] * 4), "PNG")


def colour_folders(root, **folders):
    for name, colour in folders.items():
        write(root / name.lstrip("_") / "a.png", plain(colour))
    return root


def test_zeroshot_agrees_with_open_clips_classifier(lit, classes):
    model = library.load(lit, "cpu")
    text = {"width": 32, "heads": 2, "layers": 2}
    peer = CustomTextCLIP(32, {"layers": 1, "width": 64, "image_size": 16}, text).eval()
    peer.text.load_state_dict(model.network.joint.text.state_dict())
    folders = sorted(classes.iterdir())
    names = [folder.name.replace("_", " ") for folder in folders]
    columns = build_zero_shot_classifier(peer, SimpleTokenizer(), names, OPENAI_IMAGENET_TEMPLATES)
    torch.testing.assert_close(
        prompts.class_vectors(model, names, prompts.default_templates(model)), columns.T
    )
    guesses = [(model.encode_images(list(f.iterdir())) @ columns).argmax(1) for f in folders]
    right = [(guess == label).float().mean().item() for label, guess in enumerate(guesses)]
    found = vlp("eval", "zeroshot", lit, classes)
    assert (found["protocol"], found["templates"]) == ("zeroshot/text-encoder", 80)
    assert found["per_class"] == pytest.approx(dict(zip(names, right, strict=True)))


def test_a_head_scores_before_lit_and_says_so(tower, classes):
    found = vlp("eval", "zeroshot", tower, classes)
    assert found["protocol"] == "zeroshot/superclass-head"
    assert found["metrics"]["top1"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("task", PROBES)
def test_a_probe_matches_labels_by_name(task, tower, classes, pool):
    found = vlp("eval", task, tower, classes, "--train", pool)
    low, high = found["intervals"]["top1"]
    assert 0.6 < low < found["metrics"]["top1"] <= high <= 1
    assert (found["classes"], found["samples"]) == (5, 21)
    assert found["per_class_samples"] == {"blue circle": 7, "green cross": 7, "red star": 7}
    assert "white_ring" in refused("eval", task, tower, pool, "--train", classes)
    assert "--train" in refused("eval", task, tower, classes)


@pytest.mark.parametrize("task", PROBES)
def test_shuffled_labels_score_chance(task, tower, pool, tmp_path):
    """The test images are the training ones, so a label that leaked would score far higher."""
    paths = sorted(pool.glob("*/*.png"))
    for seed, name in enumerate(("train.csv", "test.csv")):
        labels = random.Random(seed).sample([path.parent.name for path in paths], len(paths))
        write(tmp_path / name, "image,label\n" + "".join(map("{},{}\n".format, paths, labels)))
    found = vlp("eval", task, tower, tmp_path / "test.csv", "--train", tmp_path / "train.csv")
    assert found["metrics"]["top1"] == pytest.approx(0.2, abs=0.11)


def test_several_shot_counts_give_the_scores_of_each(tower, classes, pool):
    words = "eval", "fewshot", tower, classes, "--train", pool, "--shots"
    together = vlp(*words, 1, 5, 10, 25)["metrics"]
    for shots in (1, 25):
        alone = vlp(*words, shots)["metrics"]
        assert [together[f"top1_{shots}shot{end}"] for end in ("", "_std")] == [
            alone["top1"],
            alone["top1_std"],
        ]
    assert "fewer than 26 of blue circle (25)" in refused(*words, 1, 26)


@pytest.mark.slow
def test_what_is_tuned_never_sees_the_test_labels(tower, classes, pool, tmp_path):
    swapped = shutil.copytree(classes, tmp_path / "swapped")
    (swapped / "red_star").rename(swapped / "white_ring")
    for task, *flags in (["linear", "--weight-decay", "search"], ["attentive"]):
        first, second = (
            vlp("eval", task, tower, d, "--train", pool, *flags) for d in (classes, swapped)
        )
        assert first["probe"] == second["probe"]
        assert first["probe"]["validation_samples"] == 12
        assert first["metrics"]["top1"] > second["metrics"]["top1"]


def test_an_unreadable_image_is_counted(tower, classes, pool, tmp_path, capsys):
    write(classes / "red_star/broken.jpg", "no")
    for _ in range(2):  # also when all the others come from the cache
        found = vlp("eval", "zeroshot", tower, classes)
        assert (found["samples"], found["rejected_by_reason"]) == (21, {"unreadable image": 1})
        assert "broken.jpg" in capsys.readouterr().err
    found = vlp("eval", "knn", tower, classes, "--train", classes)
    assert (found["train_samples"], found["train_rejected"]) == (21, 1)
    assert "broken.jpg" in refused(
        "eval", "fewshot", tower, classes, "--train", classes, "--shots", 7
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ({"b": "blue", "r": "red"}, "\ufeffblue\r\nred\r\n\r\n"),
        ({"blue": "blue", "red": "red"}, "Red\nBlue\n"),
        ({"_0": "red", "_1": "green", "_2": "blue"}, "red\ngreen\nblue"),
        ({"_1": "red", "_2": "green", "_3": "blue"}, "red\ngreen\nblue"),
        ({"_2": "red", "_10": "green"}, "red\ngreen"),
        ({"_002": "red", "_010": "green"}, "10 green\n2 red\n5 blue"),
        ({"_0": "red", "_2": "blue"}, "red\ngreen\nblue"),
        (
            {"n01440764": "red", "n01443537": "blue"},
            "n01443537 blue\nn01440764\tred\nn01484850 grey",
        ),
        ({"_0": "red", "_1": "blue"}, '{"1": ["n01443537", "blue"], "0": ["n01440764", "red"]}'),
        ({"a": "grey", "b": "green"}, '["grey", "green"]'),
        ({"_0": "red", "_2": "blue"}, "0 red\n1 red\n2 blue"),
        ({"_1": "red", "_2": "blue"}, "id,name\n2,blue\n1,red"),
    ],
)
def test_class_names_meet_their_folders(folders, names, colours, tmp_path):
    data, file = colour_folders(tmp_path / "data", **folders), write(tmp_path / "names.txt", names)
    found = vlp(
        "eval", "zeroshot", colours, data, "--classnames", file, "--template", "a {}", "{c}"
    )
    assert {name.lower(): score for name, score in found["per_class"].items()} == dict.fromkeys(
        folders.values(), 1
    )
    assert found["templates"] == 2


@pytest.mark.parametrize(
    "text",
    [
        '"0","café, black"\r\n"1","fire truck"\r\n',
        'id,name\n0,"café, black",\n1,fire truck,\n,,\n',
        "0.0\tcafe\u0301, black\n1.0\tfire\xa0truck",
        "0. café, black\n1. fire truck",
        "café, black\t0\nfire truck\t1",
    ],
)
def test_names_by_label_however_they_were_saved(text, tmp_path):
    assert read_names(write(tmp_path / "names.csv", text)) == {
        "0": "café, black",
        "1": "fire truck",
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0,cat\n,dog\n2,eel", "',dog'"),
        ("0,cat\n1,dog\n1,eel", "the label '1' several names"),
        ('{"0": "cat", "0": "dog"}', "the key '0' has several values"),
        ("éé\ndog".encode() + b"\xff", "UTF-8"),
        ("['cat', 'dog'", "not valid JSON"),
    ],
)
def test_names_that_cannot_be_told_are_refused(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_names(write(tmp_path / "names.txt", content))


@pytest.mark.parametrize(
    "text", ['["{}", "a {}, big"]', '[\n "{}",\n "a {}, big"\n]', '{}\n"a {}, big"']
)
def test_templates_may_be_json_or_quoted(text, tmp_path):
    assert read_text_list(write(tmp_path / "templates.txt", text), "") == ["{}", "a {}, big"]


def test_a_list_that_gives_one_class_anothers_name_is_refused(tmp_path):
    data = EvalDataset(str(colour_folders(tmp_path / "data", car="red", cat="red", dog="red")))
    for names in ("cat\ndog\nautomobile", "dog,hound\ncat,kitten\ncar,automobile"):
        with pytest.raises(InputError, match="names the class car"):
            class_names(data, str(write(tmp_path / "names.txt", names)))
    in_order = str(write(tmp_path / "names.txt", "automobile\ncat\nhound"))
    assert class_names(data, in_order) == {"car": "automobile", "cat": "cat", "dog": "hound"}


def test_sets_that_number_their_classes_differently_meet_by_name(colours, tmp_path):
    for name, order in (("train", ["red", "blue"]), ("test", ["blue", "red"])):
        colour_folders(tmp_path / name, _0=order[0], _1=order[1])
        write(tmp_path / name / "classnames.txt", "\n".join(order))
    found = vlp("eval", "knn", colours, tmp_path / "test", "--train", tmp_path / "train")
    assert found["per_class"] == {"red": 1, "blue": 1}


def test_column_flags_reach_each_table_and_no_folder(colours, tmp_path, capsys):
    folders = colour_folders(tmp_path / "folders", red="red", blue="blue")
    table = colour_folders(tmp_path / "table", r="red", b="blue") / "metadata.csv"
    write(table, "file_name,label,hue\nr/a.png,blue,red\nb/a.png,red,blue")
    for test, train_on in ((folders, table), (table.parent, folders), (table, table.parent)):
        found = vlp("eval", "knn", colours, test, "--train", train_on, "--label-column", "hue")
        assert found["metrics"]["top1"] == 1
        warned = "2 of the 2 test images are training images" in capsys.readouterr().err
        assert warned == (test == table)


def test_imagenets_ids_and_numbers_get_open_clips_names(tmp_path, capsys):
    def names(folder, *labels, file=None):
        data = colour_folders(tmp_path / folder, **dict.fromkeys(labels, "red"))
        return list(class_names(EvalDataset(str(data)), file).values())

    # As in ImageNet-A, a subset competes among its own classes alone.
    assert names("subset", "n01498041", "n01531178") == ["stingray", "goldfinch"]
    assert names("beyond", "n01498041", "n02084071") == ["stingray", "dog"]
    assert names("numbers", "6", "11", file="imagenet") == ["stingray", "goldfinch"]
    assert "numbered anew" not in capsys.readouterr().err
    assert names("first", "0", "1", file="imagenet") == ["tench", "goldfish"]
    assert "numbered anew" in capsys.readouterr().err
    assert names("v2", *map(str, range(1000)))[6:12:5] == ["stingray", "goldfinch"]


def test_clip_benchmarks_layout_brings_its_names_templates_and_splits(colours, tmp_path):
    for split in ("train", "test"):
        members = [
            m
            for n in range(6)
            for m in ((f"s{n}.png", plain(NAMES[n % 3])), (f"s{n}.cls", str(n % 3)))
        ]
        write_tar(tmp_path / split / "0.tar", members)
        write(tmp_path / split / "nshards.txt", "1\n")
    write(tmp_path / "classnames.txt", "red\ngreen\nblue\n")
    write(tmp_path / "zeroshot_classification_templates.txt", "a {c} thing.\nall {c}\n{c}\n")
    found = vlp("eval", "zeroshot", colours, tmp_path)
    assert (found["templates"], found["per_class"]) == (3, {"red": 1, "green": 1, "blue": 1})
    assert vlp("eval", "knn", colours, tmp_path, "--k", 1)["metrics"]["top1"] == 1
    write(tmp_path / "test/nshards.txt", "2\n")
    assert "says 2" in refused("eval", "zeroshot", colours, tmp_path)


def test_shards_score_as_their_source_does(lit, classes, tmp_path):
    vlp("shards", "build", classes, "--out", tmp_path / "shards")
    folder, packed = (vlp("eval", "zeroshot", lit, d) for d in (classes, tmp_path / "shards"))
    assert folder["per_class"] == packed["per_class"]


def test_bad_requests_are_refused(tower, shards, classes, tmp_path):
    table = shards.parent / "train.csv"
    assert "no captions" in refused("eval", "retrieval", tower, classes)
    assert "no classes" in refused("eval", "zeroshot", tower, table)
    assert "--images" in refused("eval", "retrieval", tower, table, "--images", tmp_path)
    assert "has no {}" in refused("eval", "zeroshot", tower, classes, "--template", "a photo")
    assert "cannot score texts" in refused("eval", "zeroshot", "open_clip:ViT-S-32", "nowhere")
    assert "no classifier" in refused("eval", "classify", tower, classes)
    assert "not of zeroshot" in refused("eval", "zeroshot", tower, classes, "--k", 3)
    assert "--weight-decay" in refused("eval", "linear", tower, classes, "--weight-decay", "some")
    names = write(tmp_path / "names.txt", "one\n")
    assert "3 classes" in refused("eval", "zeroshot", tower, classes, "--classnames", names)
    assert "no earlier output" in refused("eval", "zeroshot", tower, classes, "--out", names)
    numbered = colour_folders(tmp_path / "numbered", _0="red", _1="blue")
    assert "--classnames" in refused("eval", "zeroshot", tower, numbered)


def test_a_result_says_enough_to_repeat_it(tower, classes, pool, tmp_path):
    words = (
        "eval",
        "knn",
        tower,
        classes,
        "--train",
        pool,
        "--k",
        3,
        "--limit",
        10,
        "--features",
        "class",
    )
    found = vlp(*words, "--out", tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text()) == json.loads(json.dumps(found))
    settings = dict(found["provenance"]["settings"])
    flags = [w for key in settings.keys() - {"task", "data"} for w in (f"--{key}", settings[key])]
    again = vlp("eval", settings["task"], found["model"], settings["data"], *flags, "--no-cache")
    assert (again["metrics"], again["provenance"]) == (found["metrics"], found["provenance"])
    assert (found["samples"], found["provenance"]["data"]["images"]) == (10, 21)


@pytest.mark.slow
def test_the_augmented_probe_trains_a_classifier_on_a_locked_tower(
    tower, shards, classes, pool, tmp_path
):
    vlp("shards", "build", pool, "--out", tmp_path / "shards")
    short = f"init_from={tower}", "train.steps=40", "train.batch_size=32", "optimizer.lr=300"
    train(
        "paper/linear-probe",
        tmp_path / "shards",
        tmp_path / "run",
        *short,
        "data.crop_area=[0.6,1]",
    )
    assert vlp("eval", "classify", tmp_path / "run", classes)["metrics"]["top1"] > 0.8
    after = weights(tmp_path / "run")
    assert all(
        torch.equal(after[k], v) for k, v in weights(tower).items() if k.startswith("image.")
    )
    assert "no labels" in refused(
        "train", *train_words("paper/linear-probe", shards, tmp_path / "r", *short)
    )
