"""WordPiece and SentencePiece, from the hub."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

import vlp
from tests.support import pretrained
from tests.support.data import shard_of, squares
from tests.support.many_runs import train_until
from tests.support.running import assert_identical, quick, quick_words, refused, weights
from tests.support.running import vlp as command
from vlp.text import tokenizers
from vlp.text.tokens import TextForm

TEXTS = ["A Dog's naïve façade!", "", "草 🐶  twice twice", "so long " * 20]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_ids_are_the_librarys(name, tmp_path):
    peer, spec = AutoTokenizer.from_pretrained(name), tokenizers.describe(f"hf:{name}")
    rows = TextForm("sequence", 16, tokenizer=spec)(TEXTS)
    expected = peer(TEXTS, truncation=True, max_length=16)["input_ids"]
    assert ([row.tolist() for row in rows.ids.split(rows.sizes)], rows.cut) == (expected, 1)
    assert len(TextForm("bag", tokenizer=spec)(["half a pair: \ud83d"]).ids) >= 4

    texts = list(filter(None, TEXTS))
    shard = shard_of(tmp_path / "a.tar", texts)
    switches = [f"objective.tokenizer=hf:{name}", "train.batch_size=3", "train.steps=1"]
    quick("tiny/superclass", shard, tmp_path / "run", *switches)
    counts = torch.zeros(len(peer), dtype=torch.int64)
    for row in peer(texts, add_special_tokens=False)["input_ids"]:
        counts[list(set(row))] += 1
    assert torch.equal(weights(tmp_path / "run")["head.idf.frequency"], counts)

    stored = vlp.load(tmp_path / "run").network.head.spec.tokenizer
    assert tokenizers.TransformersTokenizer(stored).encode(texts) == peer(
        texts, add_special_tokens=False
    ).get("input_ids")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        ("tiny/superclass", "objective.tokenizer"),
        ("tiny/clip", "model.text.tokenizer"),
        ("tiny/cappa", "objective.tokenizer"),
    ],
)
def test_a_checkpoint_and_a_model_hold_their_tokenizer(recipe, key, shards, tmp_path):
    pretrained.wordpiece().save_pretrained(source := tmp_path / "tokenizer")
    switches = [f"{key}=hf:{source}", "train.steps=3"]
    quick(recipe, shards, tmp_path / "whole", *switches)
    expected = vlp.load(tmp_path / "whole").score(squares(2), ["red", "blue"])
    train_until([*quick_words(recipe, shards, tmp_path / "run", *switches), "stop_at=2"])
    shutil.rmtree(source)
    tokenizers.open_tokenizer.cache_clear()
    quick(recipe, shards, tmp_path / "run", *switches)
    assert_identical(tmp_path / "run", tmp_path / "whole")

    moved = shutil.move(tmp_path / "run/model", tmp_path / "moved")
    tokenizers.open_tokenizer.cache_clear()
    assert torch.equal(vlp.load(moved).score(squares(2), ["red", "blue"]), expected)
    assert expected[0, 0] != expected[0, 1]
    next(moved.glob("*-tokenizer/tokenizer.json")).unlink()
    with pytest.raises(vlp.InputError, match="is damaged"):
        vlp.load(moved)


def test_an_idf_table_belongs_to_a_vocabulary_under_any_name(shards, tmp_path):
    for name in ("one", "two"):
        pretrained.wordpiece().save_pretrained(tmp_path / name)
    table = tmp_path / "idf.json"
    command("shards", "idf", shards, "--out", table, "--tokenizer", f"hf:{tmp_path / 'one'}")
    offline = ["objective.idf=offline", f"objective.idf_table={table}"]
    words = quick_words("tiny/superclass", shards, tmp_path / "run", *offline)
    assert "another tokenizer" in refused("train", *words)
    command("train", *words, f"objective.tokenizer=hf:{tmp_path / 'two'}")
    assert weights(tmp_path / "run")["head.idf.captions"] == 270
