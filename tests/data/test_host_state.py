"""Importing and using the data code leaves other libraries' global settings as they were."""

import csv
import os
import random
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from tests.support.data import captions_by_source, encoded, noise, write, write_images
from tests.support.running import run
from vlp.data import SubwordBags, build_shards
from vlp.data.annotators.mixed_labels import MixedLabels
from vlp.data.images.picture import Picture, large_images_allowed
from vlp.data.labels import segmentation_maps
from vlp.data.limits import BadSample
from vlp.data.shards.index import open_shards
from vlp.data.shards.reader import ShardReader
from vlp.data.views import RandomView

IMPORTS = """
import csv, importlib, os, pkgutil, random, numpy, torch
from PIL import Image

def state():
    numpy_state = numpy.random.get_state()[1].tolist()
    generators = random.getstate(), numpy_state, torch.get_rng_state().tolist()
    return Image.MAX_IMAGE_PIXELS, csv.field_size_limit(), dict(os.environ), generators

os.environ.pop("TOKENIZERS_PARALLELISM", None)
before = state()
for package in map(importlib.import_module, ("vlp.data", "vlp.text")):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
from vlp.text import tokenizer
tokenizer.encode(["a dog"] * 1000)
assert state() == before
if not os.fork():
    tokenizer.encode(["a dog"] * 1000)
    os._exit(state()[2] != before[2])
assert os.wait()[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_imports_and_tokenising_change_nothing_and_a_fork_is_silent():
    assert "parallelism" not in run([sys.executable, "-c", IMPORTS]).stderr


@pytest.mark.parametrize("limit", [10, None])
def test_pillows_limit_neither_binds_nor_changes(monkeypatch, limit):
    files = [encoded(noise(0), kind) for kind in ("PNG", "TIFF", "GIF")]
    mask = encoded(Image.new("L", (24, 16), 3), "PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert [Picture(data).decode().size for data in files] == [(24, 16)] * 3
    assert segmentation_maps.decode(mask).sum() == 3 * 24 * 16
    with pytest.raises(BadSample):
        Picture(b"no image")
    assert limit == Image.MAX_IMAGE_PIXELS


def test_the_last_thread_to_leave_restores_a_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    entered, may_leave = threading.Event(), threading.Event()

    def decode_slowly():
        with large_images_allowed:
            entered.set()
            may_leave.wait(60)

    with large_images_allowed:
        (thread := threading.Thread(target=decode_slowly)).start()
        entered.wait(60)
    while_in_use = Image.MAX_IMAGE_PIXELS
    may_leave.set()
    thread.join()
    assert (while_in_use, Image.MAX_IMAGE_PIXELS) == (256_000_000, 10)


def test_the_csv_limit_neither_binds_nor_changes(tmp_path):
    write_images(tmp_path, "a.jpg")
    table = write(tmp_path / "t.csv", 'image,caption\na.jpg,"a long, quoted caption"\n')
    earlier = csv.field_size_limit(8)
    try:
        build_shards(table, tmp_path / "out")
    finally:
        assert csv.field_size_limit(earlier) == 8
    assert captions_by_source(tmp_path / "out") == {"a.jpg": ["a long, quoted caption"]}


def test_a_transformers_tokenizer_keeps_the_verbosity_and_the_environment(tmp_path, monkeypatch):
    import transformers

    vocabulary = "[PAD] [UNK] [CLS] [SEP] [MASK] a dog cat"
    write(tmp_path / "vocab.txt", vocabulary.replace(" ", "\n"))
    write(tmp_path / "tokenizer_config.json", '{"tokenizer_class": "BertTokenizer"}')
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    earlier = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_warning()
    try:
        stage = SubwordBags(tokenizer=f"hf:{tmp_path}", context_length=4)
        (sample,) = stage([{"txt": "cat a"}])
        assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    finally:
        transformers.logging.set_verbosity(earlier)
    assert sample["bag"].tolist() == [5, 7, -1, -1]
    assert "TOKENIZERS_PARALLELISM" not in os.environ


def test_rand_augment_keeps_the_global_generators(labelled_shards):
    half = (0.5, 0.5, 0.5)
    annotator = MixedLabels(RandomView(16), 2, half, half, "rand-m9-mstd0.5", 1.0, 0, 0, 8, 0)
    sample = ShardReader(open_shards(str(labelled_shards))).read(0, 0)
    random.seed(3)
    np.random.seed(3)
    annotator.sample(sample, np.full(annotator.draws, 0.3))
    assert random.random() == random.Random(3).random()
    assert np.random.random() == np.random.RandomState(3).random()
