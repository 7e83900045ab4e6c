"""IDF tables and word vocabularies, as files that people keep and edit."""

import json

import pytest

from tests.support.data import edited, shard_of, write
from tests.support.running import vlp
from vlp import InputError
from vlp.data.build.label_tables import read_idf
from vlp.text import tokenizer, tokenizers
from vlp.text.stop_words import StopWords
from vlp.text.tokens import TextForm

BAG = TextForm("bag")


@pytest.fixture
def table(tmp_path):
    shard = shard_of(tmp_path / "a.tar", ["dog dog", {"captions": ["dog cat", "cow"]}])
    vlp("shards", "idf", shard, "--out", tmp_path / "idf.json")
    return tmp_path / "idf.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_caption_is_a_document(table, encoding):
    write(table, table.read_text().replace("\n", "\r\n").encode(encoding))
    captions, frequency = read_idf(table, BAG)
    assert (captions, frequency.sum()) == (3, 4)
    assert frequency[tokenizer.encode(["dog cat cow"])[0]].tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("form", "flag"),
    [
        (TextForm("bag", None), "--context-length"),
        (TextForm("bag", markers=True), "--markers"),
        (TextForm("bag", stop_words=StopWords(frozenset("a"))), "--stop-words"),
    ],
)
def test_a_table_of_other_labels_is_refused(table, form, flag):
    with pytest.raises(InputError, match=flag):
        read_idf(table, form)


@pytest.mark.parametrize(
    "change",
    [
        {"captions": 1},
        {"captions": "3"},
        {"captions": 10**30},
        {"frequency": []},
        {"frequency": {"-1": 1}},
        {"frequency": {"49408": 1}},
        {"frequency": {"5": -1}},
        {"frequency": {"5": 1.5}},
        {"frequency": {"5": True}},
    ],
)
def test_unsound_counts_are_refused(table, change):
    write(table, json.dumps(edited(table) | change))
    with pytest.raises(InputError, match="no sound counts"):
        read_idf(table, BAG)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "each word once"),
        (7, "each word once"),
        (["dog"], "each word once"),
        ([{"word": "dog"}, {"word": "dog"}], "each word once"),
        ([{"word": ["dog"]}], "each word once"),
        ([{"word": "Dog"}], "'Dog', which no caption can give"),
        ([{"word": "dog "}], "'dog ', which no caption can give"),
    ],
)
def test_an_unsound_vocabulary_is_refused(tmp_path, words, cause):
    content = {"format": "vlp-words", "version": 1, "words": words}
    with pytest.raises(InputError, match=cause):
        tokenizers.describe(f"wordnet:{write(tmp_path / 'words.json', json.dumps(content))}")


@pytest.mark.parametrize(("version", "cause"), [(2, "Upgrade vlp"), ("1", "its version is '1'")])
def test_a_newer_table_is_told_from_a_damaged_one(table, version, cause):
    write(table, json.dumps(json.loads(table.read_text()) | {"version": version}))
    with pytest.raises(InputError, match=cause):
        read_idf(table, BAG)


def test_one_kind_of_table_is_not_taken_for_the_other(table):
    with pytest.raises(InputError, match="not a vlp-words file"):
        tokenizers.describe(f"wordnet:{table}")
