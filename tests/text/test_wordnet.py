"""CatLIP's labels, from the real WordNet."""

import json
import sys

import pytest

import vlp as library
from tests.support.data import shard_of, squares
from tests.support.running import quick, quick_words, refused, run, vlp, weights
from vlp.text.tokenizers import wordnet

pytestmark = pytest.mark.usefixtures("real_wordnet")
CAPTIONS = ["Two dogs and a dog", "the dog with geese", "geese, dogs, zebra", "slowly"]


@pytest.fixture
def shard(tmp_path):
    return shard_of(tmp_path / "a.tar", CAPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "nouns"),
    [
        ("Dogs chased the geese", ["dog", "goose"]),
        ("the automobile and the car", ["car"]),  # a synonym is dropped, and not merged
        ("<table>zebra</table>", ["zebra"]),
        ("dog+zebra%20goose", ["dog", "zebra", "goose"]),
        ("slowly", []),
    ],
)
def test_words_become_nouns(text, nouns):
    assert [word for _, word in wordnet.synsets(text)] == nouns


def test_a_class_has_imagenets_id():
    assert wordnet.synsets("tench") == [("n01440764", "tench")]


def test_the_vocabulary_ranks_nouns_by_their_captions(shard, tmp_path):
    def words(*flags):
        found = vlp("shards", "words", shard, "--out", tmp_path / "words.json", *flags)
        listed = json.loads((tmp_path / "words.json").read_text())["words"]
        return found, [(each["word"], each["captions"]) for each in listed]

    found, listed = words()
    assert listed == [("dog", 3), ("goose", 2), ("zebra", 1), ("two", 1)]
    assert (found["captions"], found["without_a_noun"]) == (4, 1)
    assert words("--min-count", 2)[1] == listed[:2]
    found, first = words("--size", 1)
    assert (first, found["left_out"]) == (listed[:1], 3)
    assert "No WordNet noun" in refused("shards", "words", shard, "--out", "x", "--min-count", 4)


def test_a_run_trains_on_a_vocabulary_and_its_model_holds_it(shard, tmp_path):
    path = tmp_path / "words.json"
    vlp("shards", "words", shard, "--out", path, "--size", 3)
    switches = [f"objective.tokenizer=wordnet:{path}", "objective.loss=bce", "data.workers=2"]
    quick("tiny/superclass", shard, tmp_path / "run", *switches)
    assert weights(tmp_path / "run")["head.idf.frequency"].tolist() == [12, 8, 4]
    path.unlink()
    texts = ["goose", "the geese", "zebra", "cat"]
    goose, geese, zebra, cat = library.load(tmp_path / "run").score(squares(1), texts)[0]
    assert goose == geese != zebra != cat == 0


def test_without_a_file_the_captions_nouns_are_counted(shard, tmp_path):
    quick("tiny/superclass", shard, tmp_path, "objective.tokenizer=wordnet")
    assert weights(tmp_path)["head.idf.frequency"].tolist() == [12, 8, 4, 4]


@pytest.mark.slow
def test_missing_data_exits_2_and_says_how_to_get_it(shard, tmp_path):
    """In a new process, because nltk keeps a corpus that it has once loaded."""
    commands = [
        ["shards", "words", str(shard), "--out", str(tmp_path / "words.json")],
        ["train", *quick_words("tiny/superclass", shard, tmp_path / "run")],
    ]
    commands[1].append("objective.tokenizer=wordnet")
    script = (
        f"import nltk, vlp.cli; nltk.data.path.clear(); print([*map(vlp.cli.main, {commands})])"
    )
    done = run([sys.executable, "-c", script])
    assert done.stdout == "[2, 2]\n"
    assert done.stderr.count("Run: python -m nltk.downloader wordnet") == 2
    assert "Traceback" not in done.stderr
