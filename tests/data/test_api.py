"""The functions behind `vlp shards`."""

import inspect
import json

import pytest

from tests.support.data import captions_by_source, read_samples, shard_of, tree, write, write_images
from tests.support.running import refused, vlp
from vlp import cli, data
from vlp.data.build.build import BuildOptions
from vlp.errors import InputError

ACTIONS = {
    "build": data.build_shards,
    "inspect": data.inspect_shards,
    "verify": data.verify_shards,
    "index": data.index_shards,
    "idf": data.build_idf_table,
    "words": data.build_word_vocabulary,
}


@pytest.fixture
def table(tmp_path):
    write_images(tmp_path / "photos", *(f"{n}.jpg" for n in range(8)))
    rows = "".join(f"{n}.jpg,picture {n},shop {n // 2}\n" for n in range(9))
    return write(tmp_path / "pairs.csv", f"image,caption,shop\n{rows}")


@pytest.mark.parametrize("action", ACTIONS)
def test_every_flag_is_an_argument_with_the_same_default(action):
    out = ["--out", "out"] if action in ("build", "idf", "words") else []
    flags = vars(cli.build_parser().parse(["shards", action, "in", *out]))
    if action == "build":
        flags["shuffle"] = not flags.pop("no_shuffle")
        flags["rewrites"] = flags["rewrites"] or ()
    parameters = inspect.signature(ACTIONS[action]).parameters
    keywords = {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    others = {"json", "run", "parser", "doing", "source", "shards", "out"}
    assert keywords == {name: value for name, value in flags.items() if name not in others}


def test_the_call_writes_what_the_command_writes(table, tmp_path):
    photos = tmp_path / "photos"
    built = data.build_shards(
        table, tmp_path / "a", images=photos, val_fraction=0.25, group_column="shop", longest_side=8
    )
    flags = ["--images", photos, "--val-fraction", 0.25, "--group-column", "shop"]
    printed = vlp("shards", "build", table, "--out", tmp_path / "b", *flags, "--longest-side", 8)
    assert json.loads(json.dumps(built)) == printed and tree(tmp_path / "a") == tree(tmp_path / "b")
    assert (built.samples, built.splits) == (8, {"train": 6, "val": 2})
    assert built.rejected_by_reason == {"missing image": 1}
    assert len({sample["json"]["shop"] for sample in read_samples(tmp_path / "a/val")}) == 1


def test_a_group_column_in_options_is_read_as_the_keyword_is(table, tmp_path):
    # The reader keeps the caption as a field only if it hears that this is the group.
    photos = tmp_path / "photos"
    data.build_shards(table, tmp_path / "a", images=photos, group_column="caption")
    data.build_shards(table, tmp_path / "b", BuildOptions(group_column="caption"), images=photos)
    assert tree(tmp_path / "a") == tree(tmp_path / "b")


def test_a_column_may_be_a_number_and_one_rewrite_file_a_path(table, tmp_path):
    rewrites = write(tmp_path / "more.txt", "in other words\n" * 9)
    built = data.build_shards(
        table, tmp_path / "out", images=tmp_path / "photos", caption_column=3, rewrites=rewrites
    )
    assert built.splits is None
    assert captions_by_source(tmp_path / "out")["5.jpg"] == ["shop 2", "in other words"]


def test_the_command_takes_a_build_from_python_for_its_own(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    table = write(tmp_path / "t.csv", b"image,caption\na.jpg,fine\nb.jpg,caf\xe9\n")
    with pytest.raises(InputError, match=r"where max_rejected allows 0%.*with encoding\)"):
        data.build_shards(table, tmp_path / "out", encoding="utf-8", max_rejected=0)
    built = data.build_shards(table, tmp_path / "out", encoding="utf-8")
    assert vlp("shards", "build", table, "--out", tmp_path / "out", "--encoding", "utf-8") == built


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"val_fraction": 5}, "Bad value val_fraction=5"),
        ({"quality": 0}, "Bad value quality=0"),
        ({"shard_samples": 0}, "Bad value shard_samples=0"),
        ({"images": "nowhere"}, "images=nowhere is not a folder"),
        ({"caption_column": "captoin"}, "for caption_column. Did you mean 'caption'"),
        ({"ignore": [0]}, "Add masks=DIR"),
        ({"options": BuildOptions(), "seed": 1}, "not both"),
        ({}, "check images"),
    ],
)
def test_errors_name_the_argument(table, tmp_path, keywords, message):
    with pytest.raises(InputError, match=message) as error:
        data.build_shards(table, tmp_path / "out", **keywords)
    assert " --" not in str(error.value)


def test_the_other_actions_count_a_worked_example(tmp_path):
    shard = shard_of(tmp_path / "s/0.tar", ["dog cat", "dog", "dog cow cow"])
    assert data.index_shards(shard.parent).index == [str(tmp_path / "s/vlp-index.json")]
    assert data.verify_shards(shard) == {"samples": 3, "shards": 1, "ok": True, "damage": []}
    assert data.inspect_shards(shard).caption_tokens == {"min": 1, "median": 2, "max": 3}
    counted = data.build_idf_table(shard, tmp_path / "idf.json", context_length=3)
    assert (counted.tokens, counted.cut, counted.out) == (1, 2, tmp_path / "idf.json")
    with pytest.raises(InputError, match="Bad value context_length=2"):
        data.build_idf_table(shard, tmp_path / "idf.json", context_length=2)
    with pytest.raises(InputError, match="Bad value size=0"):
        data.build_word_vocabulary(shard, tmp_path / "words.json", size=0)


def test_a_missing_caption_field_is_named_as_the_caller_would(tmp_path):
    shard = shard_of(tmp_path / "0.tar", [{"long": "a dog"}])
    with pytest.raises(InputError, match="Set caption_field to one of its text fields: long"):
        data.build_idf_table(shard, tmp_path / "idf.json")
    assert "Set --caption-field" in refused("shards", "idf", shard, "--out", tmp_path / "idf.json")
