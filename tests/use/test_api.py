"""The functions of `vlp.tools`, as a Python program calls them."""

import importlib
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import vlp as library
from tests.support.data import captions_by_source, jpeg, write
from tests.support.running import run, torchrun, vlp
from vlp.errors import InputError
from vlp.tools import embed, filter_shards, search, tag


@pytest.fixture
def photos(shards):
    return sorted((shards.parent / "images").iterdir())


def test_embed_reads_a_table_by_its_keywords(lit, tmp_path):
    paths = [write(tmp_path / f"photos/{number}.jpg", jpeg(number)) for number in range(3)]
    table = write(tmp_path / "t.csv", "file,text\n" + "".join(f"{p.name},x\n" for p in paths))
    out = str(tmp_path / "a.npy")
    result = embed(str(lit), table, out, images=tmp_path / "photos", image_column=1, device="cpu")
    assert (result.samples, result.rejected, result.features) == (3, 0, "embedding")
    assert result.keys_file.read_text().split() == ["0.jpg", "1.jpg", "2.jpg"]
    expected = library.load(lit, "cpu").encode_images(paths)
    torch.testing.assert_close(torch.tensor(np.load(result.out)), expected)
    assert embed(lit, tmp_path / "photos", tmp_path / "a.parquet").keys_file is None


def test_the_callers_modes_neither_reach_the_cache_nor_change(lit, photos, tmp_path, fresh_cache):
    model = library.load(lit, "cpu")
    expected = model.image_features(photos)
    dropout = model.network.image.dropout = torch.nn.Dropout(0.5)
    model.network.image.tower.register_forward_pre_hook(lambda _, x: (dropout(x[0]), *x[1:]))
    model.network.train().requires_grad_(True)
    assert not torch.allclose(model.image_features(photos), expected, atol=1e-3)
    generators = random.getstate(), torch.get_rng_state().tolist()
    with torch.autocast("cpu"):
        result = embed(model, photos[0].parent, tmp_path / "a.npy", pooled=True)
    torch.testing.assert_close(torch.tensor(np.load(result.out)), expected)
    assert all(module.training for module in model.network.modules())
    assert (random.getstate(), torch.get_rng_state().tolist()) == generators


def test_search_takes_an_image_in_memory_and_leaves_it_whole(lit, shards, photos, tmp_path):
    model = library.load(lit, "cpu")
    for query in (str(photos[7]), photos[7].read_bytes(), Image.open(photos[7])):
        (hit,) = search(model, shards, image=query, top=1).hits
        assert (hit.key, hit.score) == ("images/0007.jpg", pytest.approx(1, abs=1e-3))
        assert hit.caption == captions_by_source(shards)[hit.key][0]
    large = Image.open(photos[7]).resize((300, 300))
    search(model, shards, image=large, top=2, out=tmp_path / "hits.html")
    assert (tmp_path / "hits.html").read_text().count("<img") == 3
    assert large.size == (300, 300)


def test_tag_takes_a_list_of_words_and_a_generator_of_images(tower, photos, tmp_path):
    words = ["red", "blue", "star"]
    result = tag(tower, iter([photos[0], photos[0].read_bytes()]), words=words, top=2)
    by_path, in_memory = result.images
    assert (result.words_from, by_path.image, in_memory.image) == ("given", str(photos[0]), None)
    assert [each.word for each in by_path.tags] == [each.word for each in in_memory.tags]
    assert len(by_path.tags) == 2
    listed = write(tmp_path / "words.txt", "\n".join(words))
    printed = vlp("tag", tower, photos[0], "--words", listed)
    assert json.loads(json.dumps(tag(tower, photos[0], words=words))) == printed


def test_the_filter_takes_one_text_as_a_whole(tower, shards, tmp_path):
    result = filter_shards(
        shards, tmp_path / "out", model=tower, keep=1, drop_text="red", drop_above=1
    )
    captions = captions_by_source(shards)
    with_red = {name for name, texts in captions.items() if "red" in " ".join(texts).split()}
    kept = captions_by_source(result.out).keys()
    assert with_red and not with_red & kept
    assert result.kept == len(kept) > len(captions) / 2
    assert result.dropped == {"matches a text": len(captions) - len(kept)}
    with pytest.raises(InputError, match="or add overwrite=True"):
        filter_shards(shards, result.out, model=tower, keep=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: embed("MODEL", "DATA", "a.csv"), "out=a.csv must end in"),
        (lambda: embed("MODEL", "DATA", "a.npy", imags="x"), "Did you mean 'images'"),
        (lambda: search("MODEL", "DATA"), "Give a text or image=FILE"),
        (lambda: search("MODEL", "DATA", ["a", "b"]), "is a list. Give one string"),
        (lambda: search("MODEL", "DATA", "a dog", top=0), "top=0 is not a whole number"),
        (lambda: tag("MODEL", "a.jpg", words=[]), "words is empty"),
        (lambda: tag("MODEL", "a.jpg", words="dog"), "words dog is not a file"),
        (lambda: filter_shards("DATA", "out", model="MODEL", keep=70), "keep=70 is not a share"),
        (lambda: filter_shards("D", "o", model="M", keep=1, drop_text=" "), "drop_text is empty"),
    ],
)
def test_a_wrong_argument_is_named_before_any_model_is_loaded(call, message):
    with pytest.raises(InputError, match=message) as refusal:
        call()
    assert "--" not in str(refusal.value)


@pytest.mark.slow
def test_two_ranks_embed_what_one_does(tower, photos, tmp_path, fresh_cache):
    words = "embed", tower, photos[0].parent, "--out", tmp_path / "a.npy", "--device", "cpu"
    printed = json.loads(run([*torchrun(2, "vlp"), *words, "--json"]).stdout)
    assert printed["samples"] == printed["encoded_images"] == len(photos)
    expected = library.load(tower, "cpu").image_features(photos)
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "a.npy")), expected)


def test_the_released_embed_still_takes_a_scan(tower, shards, tmp_path):
    from vlp.data.sources.eval_dataset import Blocks
    from vlp.evaluate.runner import extracting

    released = {name: importlib.import_module(f"vlp.use.{name}") for name in ("embed", "scan")}
    with extracting(library.load(tower, "cpu")) as extractor:
        scan = released["scan"].Scan(extractor, Blocks(str(shards)))
        result = released["embed"].embed(scan, tmp_path / "a.npy", False)
    assert len(np.load(result["out"])) == result["samples"] == 90
