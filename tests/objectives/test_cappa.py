import pytest
import torch

import vlp
from tests.support.data import shard_of, squares
from tests.support.running import quick, quick_words, refused, standing_still
from tests.support.running import vlp as command

CAPTIONS = ["a dog over a cat", "a cat over a dog", "red", "a red cat"]


@pytest.fixture
def shard(tmp_path):
    return shard_of(tmp_path / "a.tar", CAPTIONS)


def test_plain_captionings_loss_is_the_likelihood_of_a_token(shard, tmp_path):
    switches = ["objective.parallel_share=0", "train.micro_batch_size=3"]
    plain = standing_still("tiny/cappa", shard, tmp_path / "plain", 4, *switches)["loss"]
    scores = vlp.load(tmp_path / "plain", "cpu").score(squares(4), CAPTIONS)
    tokens = sum(len(caption.split()) + 1 for caption in CAPTIONS)
    assert plain == pytest.approx(-scores.trace().item() / tokens, rel=1e-5)
    masked = standing_still(
        "tiny/cappa", shard, tmp_path / "masked", 4, "objective.parallel_share=1"
    )
    assert masked["loss"] != pytest.approx(plain, rel=1e-4)


@pytest.mark.slow
def test_it_learns_word_order_and_retrieves_by_likelihood(shard, tmp_path):
    run = tmp_path / "run"
    quick("tiny/cappa", shard, run, "train.steps=80", "data.crop_area=[1,1]", "optimizer.lr=3e-3")
    scores = vlp.load(run).score(squares(4), [*CAPTIONS, "zebra"])
    assert torch.equal(scores.argmax(1), torch.arange(4))
    found = command("eval", "retrieval", run, shard)
    assert (found["protocol"], found["metrics"]["text_to_image_r1"]) == ("retrieval/likelihood", 1)


def test_a_head_width_that_does_not_divide_the_tower_is_refused(shard, tmp_path):
    words = quick_words("tiny/cappa", shard, tmp_path / "run", "objective.head_width=48")
    assert "no multiple of objective.head_width" in refused("train", *words)
