"""CLIP_benchmark's layout means the same wherever it lies and whatever reads it."""

import pytest
from clip_benchmark.datasets.builder import build_wds_dataset

from tests.support.data import captions_by_source, encoded, write, write_tar
from tests.support.running import refused, vlp
from tests.support.scenes import NAMES, picture
from tests.support.servers import http_server
from vlp.data import ShardDataset, build_shards
from vlp.data.features.image_cache import FeatureCache
from vlp.data.features.listing import Listing
from vlp.data.shards.index import open_shards
from vlp.data.views import CentreView, FixedViews, RandomView

TEMPLATES = "zeroshot_classification_templates.txt"


def benchmark(root, role, content, splits=("test",)):
    """Two shards for each split, with a picture of each colour."""
    for split in splits:
        for shard in range(2):
            members = []
            for number in (2 * shard, 2 * shard + 1):
                image = encoded(picture([[number] * 4] * 4), "PNG")
                members += [(f"s{number}.png", image), (f"s{number}.{role}", content(number))]
            write_tar(root / split / f"{shard}.tar", members)
        write(root / split / "nshards.txt", "2\n")
    return root


@pytest.fixture
def captioned(tmp_path):
    write(tmp_path / "set/dataset_type.txt", "retrieval\n")
    return benchmark(tmp_path / "set", "txt", lambda n: f"{NAMES[n]}\nall {NAMES[n]}")


@pytest.fixture
def labelled(tmp_path):
    write(tmp_path / "set/classnames.txt", "red\ngreen\n\ngrey\n")
    write(tmp_path / "set" / TEMPLATES, "a {c} thing.\nall {c}\n")
    return benchmark(tmp_path / "set", "cls", str, ("train", "test"))


def test_a_rebuild_has_the_captions_that_clip_benchmark_reads(captioned, tmp_path):
    theirs = sorted(texts for _, texts in build_wds_dataset("", str, data_dir=str(captioned)))
    assert len(theirs) == 4
    with http_server(captioned) as server:
        for number, source in enumerate([captioned, captioned / "test", f"{server.url}/test"]):
            build_shards(source, out := tmp_path / str(number))
            assert sorted(captions_by_source(out).values()) == theirs


@pytest.mark.slow
def test_captions_stay_apart_in_a_remote_evaluation(captioned, colours):
    with http_server(captioned) as server:
        for ending in ("", "/", "/test", "/test/{0..1}.tar"):
            found = vlp("eval", "retrieval", colours, server.url + ending)
            assert (found["captions"], found["metrics"]["mean_recall"]) == (8, 1)
        assert f"Name one of {server.url}/test." in refused("shards", "inspect", server.url)
        (captioned / "test/1.tar").unlink()
        assert "1.tar" in refused("eval", "retrieval", colours, server.url)


def test_training_draws_one_line_at_a_time(captioned):
    dataset = ShardDataset(captioned / "test", lambda image: image.width, batch_size=4, steps=20)
    drawn = {caption for _, captions in dataset for caption in captions}
    assert drawn == {*NAMES, *(f"all {name}" for name in NAMES)}
    assert vlp("shards", "inspect", captioned / "test")["captions"] == 8


def test_cached_captions_stay_apart_too(captioned):
    shards = open_shards(str(captioned / "test"))
    cache = FeatureCache("weights", FixedViews(CentreView(8), RandomView(8)), 3, "fp32")
    cache.fill(shards, lambda pixels: pixels.float().mean((1, 2)), workers=0)
    assert Listing(shards).read(1, 0).captions() == ["blue", "all blue"]


def test_the_lines_of_other_shards_are_one_caption(captioned):
    (captioned / "test/nshards.txt").unlink()
    assert vlp("shards", "inspect", captioned / "test")["captions"] == 8
    (captioned / "dataset_type.txt").unlink()
    assert vlp("shards", "inspect", captioned / "test")["captions"] == 4


@pytest.mark.slow
def test_names_and_templates_follow_the_shards(labelled, colours, tmp_path):
    theirs = build_wds_dataset("", str, data_dir=str(labelled))
    build_shards(labelled / "test", tmp_path / "again")
    with http_server(labelled) as server:
        for data in (labelled, server.url, f"{server.url}/test/{{0..1}}.tar", tmp_path / "again"):
            found = vlp("eval", "zeroshot", colours, data)
            assert (list(found["per_class"]), found["samples"]) == (theirs.classes, 4)
            assert found["templates"] == len(theirs.templates)
        assert vlp("eval", "knn", colours, server.url, "--k", 1)["metrics"]["top1"] == 1


@pytest.mark.slow
def test_split_chooses_a_folder_of_the_root(labelled, colours, tmp_path):
    (labelled / "train/1.tar").unlink()
    write(labelled / "train/nshards.txt", "1")
    assert "--split" in refused("shards", "build", labelled, "--out", tmp_path / "no")
    with http_server(labelled) as server:
        for number, root in enumerate([labelled, server.url]):
            assert vlp("eval", "zeroshot", colours, root, "--split", "train")["samples"] == 2
            found = vlp("eval", "knn", colours, root, "--train-split", "test", "--k", 1)
            assert found["train_samples"] == 4
            assert build_shards(root, tmp_path / str(number), split="train").samples == 2


def test_a_rebuild_replaces_only_its_own_templates(labelled, shards, tmp_path):
    build_shards(labelled / "test", out := tmp_path / "again")
    build_shards(shards, out, overwrite=True)
    assert not (out / TEMPLATES).exists()
    own = write(tmp_path / "own" / TEMPLATES, "my {c}")
    assert "would replace" in refused("shards", "build", labelled / "test", "--out", own.parent)


def test_a_split_that_lacks_its_last_shard_gets_a_warning(captioned, capsys):
    (captioned / "test/1.tar").unlink()
    vlp("shards", "inspect", captioned / "test")
    assert ": 1.tar." in capsys.readouterr().err
