import math

import nltk
import pytest
import torch

from tests.support.data import write
from tests.support.running import refused, train, train_words, weights
from vlp.data import ShardDataset
from vlp.text import tokenizer
from vlp.text.idf import Idf
from vlp.text.stop_words import StopWords
from vlp.text.tokens import Tokens


def test_the_worked_example():
    bags, idf = Tokens.pack([[1, 2], [1, 3], [1, 2, 4]]), Idf(6)
    idf.count([bags])
    assert idf.weights()[1:5].tolist() == pytest.approx([0, 0.28768, 0.69315, 0.69315], abs=1e-5)
    expected = [0, 1, 0, 1, 0, 0.29330, 0.70670]
    assert idf.targets(bags).tolist() == pytest.approx(expected, abs=1e-5)


def test_a_bag_with_no_weight_has_an_all_zero_target():
    bags, idf = Tokens.pack([[1, 2]]), Idf(4)
    idf.count([bags])
    assert idf.targets(bags).tolist() == [0, 0]
    assert idf.targets(Tokens.pack([[3], []])).tolist() == [0]  # a token that was never counted


def test_counts_stay_exact_far_beyond_float32():
    idf = Idf(3)
    idf.captions += 12_800_000_000
    idf.frequency[1] = 12_799_999_000
    idf.count([Tokens.pack([[1], [2]]), Tokens.pack([[1, 2]])])
    assert (idf.captions.item(), idf.frequency.tolist()) == (12_800_000_003, [0, 12_799_999_002, 2])
    assert idf.weights()[1].item() == pytest.approx(math.log(12_800_000_004 / 12_799_999_003), 1e-5)


def test_the_prior_goes_as_frequency_times_weight():
    idf = Idf(4)
    idf.count([Tokens.pack([[1, 2], [1, 3], [2], [1]])])
    mass = torch.tensor([3 * math.log(5 / 4), 2 * math.log(5 / 3), math.log(5 / 2)])
    torch.testing.assert_close(idf.log_prior()[1:].exp(), mass / mass.sum(), atol=1e-3, rtol=0)


def test_stop_words_come_from_nltk_and_are_not_labels(shards, tmp_path, monkeypatch):
    words = train_words("tiny/superclass", shards, tmp_path / "run", "objective.stop_words=english")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    assert "nltk.downloader stopwords" in refused("train", *words)

    write(tmp_path / "corpora/stopwords/english", "a\nof\non\ndon't\n")
    assert StopWords.from_nltk("english").remove("Don't sit on a `mat`, Ann!") == "sit ` mat ` ann"
    train(
        "tiny/superclass", shards, tmp_path / "run", "objective.stop_words=english", "train.steps=2"
    )
    counted = weights(tmp_path / "run")["head.idf.frequency"]
    assert counted[tokenizer.encode(["a of on"])[0]].sum() == 0
    dataset = ShardDataset(shards, lambda image: 0, batch_size=32, steps=2)
    expected = sum("picture" in caption for _, captions in dataset for caption in captions)
    assert counted[tokenizer.encode(["picture"])[0]] == expected > 0
