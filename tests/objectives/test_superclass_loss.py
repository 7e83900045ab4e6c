"""`SuperClassLoss` in a plain PyTorch loop, against dense formulas in float64."""

import copy
import io
import sys
from pathlib import Path

import open_clip
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.support import caption_formulas as formulas
from tests.support.data import shard_of, squares
from tests.support.running import run, standing_still, torchrun, weights
from vlp import InputError, load
from vlp.objectives import SuperClassLoss

PEER = open_clip.SimpleTokenizer()
CAPTIONS = ["a dog", "a dog and a cat", "a red cube!", "a cat cat", "", "two red dogs"]
LATER = ["a zebra", "the dog", "red"]
WIDTH = 5


def labels_of(captions):
    labels = torch.zeros(len(captions), PEER.vocab_size, dtype=torch.float64)
    for row, caption in zip(labels, captions, strict=True):
        row[PEER.encode(caption)] = 1
    return labels


def padded_ids(captions):
    """The ids in the order of the text, with their repeats."""
    rows = [torch.tensor(PEER.encode(caption), dtype=torch.int32) for caption in captions]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


def features_of(count):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, WIDTH, dtype=torch.float64, generator=generator).requires_grad_()


def logits_of(criterion, features):
    head = criterion.head
    normed = F.layer_norm(features, (WIDTH,), head.norm.weight, head.norm.bias)
    return normed @ head.weight.T + head.bias


def idf_of(captions):
    return ((len(captions) + 1) / (labels_of(captions).sum(0) + 1)).log()


def assert_same_loss_and_gradients(loss, expected, inputs):
    # The IDF weights are float32 in any module.
    pairs = [(each, torch.autograd.grad(each, inputs)) for each in (loss, expected)]
    torch.testing.assert_close(*pairs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("form", [list, padded_ids])
@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, formulas.idf_softmax),
        ({"idf": "off"}, formulas.softmax),
        ({"loss": "bce"}, formulas.bce),
        ({"loss": "soft_margin"}, formulas.soft_margin),
        ({"loss": "asl", "asl": (1, 2, 0.1)}, lambda *x: formulas.asl(*x, 1, 2, 0.1)),
        ({"loss": "two_way", "vocabulary": "seen", "corpus": CAPTIONS}, formulas.two_way),
    ],
)
def test_the_loss_and_its_gradients_are_the_formulas(options, formula, form):
    criterion = SuperClassLoss(WIDTH, **options).double()
    features = features_of(6)
    labels = labels_of(CAPTIONS)
    if "vocabulary" in options:
        labels = labels[:, labels.any(0)]
    assert_same_loss_and_gradients(
        criterion(features, form(CAPTIONS)),
        formula(logits_of(criterion, features), labels),
        [features, *criterion.parameters()],
    )


def test_the_idf_counts_every_training_batch_and_no_other():
    criterion = SuperClassLoss(WIDTH).double()
    features = features_of(3)
    criterion(features_of(6), CAPTIONS)
    for training, counted in ((False, CAPTIONS), (True, CAPTIONS + LATER)):
        loss = criterion.train(training)(features, LATER)
        logits = logits_of(criterion, features)
        expected = formulas.softmax(logits, labels_of(LATER), idf_of(counted))
        assert_same_loss_and_gradients(loss, expected, [features])


def test_an_offline_idf_is_the_corpus_and_stays():
    criterion = SuperClassLoss(WIDTH, idf="offline", corpus=iter(CAPTIONS)).double()
    features = features_of(3)
    expected = formulas.softmax(logits_of(criterion, features), labels_of(LATER), idf_of(CAPTIONS))
    assert_same_loss_and_gradients(criterion(features, LATER), expected, [features])


def test_a_state_dict_a_pickle_and_a_copy_carry_on_with_the_counts():
    criterion = SuperClassLoss(WIDTH)
    criterion(features_of(6), CAPTIONS)
    loaded = SuperClassLoss(WIDTH)
    loaded.load_state_dict(criterion.state_dict())
    torch.save(criterion, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copies = [loaded, unpickled, copy.deepcopy(criterion)]
    expected = criterion(features_of(3), LATER)
    for each in copies:
        assert each(features_of(3), LATER) == expected
        assert each.state_dict()["head.idf.captions"] == 9


def test_a_score_is_the_weighted_log_probability_over_the_prior():
    criterion = SuperClassLoss(WIDTH).double()
    features = features_of(6)
    with pytest.raises(InputError, match="No caption has been counted"):
        criterion.score(features, LATER)
    criterion(features, CAPTIONS)
    seen = labels_of(CAPTIONS).any(0)
    mass = (labels_of(CAPTIONS).sum(0) * idf_of(CAPTIONS))[seen]
    targets = F.normalize((labels_of(LATER) * idf_of(CAPTIONS))[:, seen], p=1)
    gains = logits_of(criterion, features).log_softmax(1)[:, seen] - (mass / mass.sum()).log()
    scores = criterion.score(features, LATER)
    torch.testing.assert_close(scores, gains @ targets.T, rtol=1e-5, atol=1e-5)


def test_it_gives_the_objectives_loss_with_a_runs_head(tmp_path):
    shard = shard_of(tmp_path / "a.tar", texts := [text for text in CAPTIONS if text])
    line = standing_still("tiny/superclass", shard, tmp_path / "run", len(texts))
    features = load(tmp_path / "run", "cpu").image_features(squares(len(texts)))
    criterion = SuperClassLoss(features.shape[1]).eval()
    stored = weights(tmp_path / "run")
    criterion.load_state_dict({k: v for k, v in stored.items() if k.startswith("head.")})
    assert criterion(features.clone(), texts).item() == pytest.approx(line["loss"], rel=1e-4)


def test_under_autocast_it_stays_close_to_float32():
    criterion = SuperClassLoss(WIDTH)
    features = features_of(6).float()
    with torch.autocast("cpu", torch.bfloat16):
        loss = criterion(features.bfloat16(), CAPTIONS)
    loss.backward()
    assert loss.dtype == criterion.head.weight.grad.dtype == torch.float32
    assert loss.item() == pytest.approx(criterion.eval()(features, CAPTIONS).item(), rel=1e-2)


def test_cut_captions_are_counted_and_named_once(capsys):
    criterion = SuperClassLoss(WIDTH, context_length=5)
    for _ in range(2):
        criterion(features_of(2), ["a dog and a cat", "a dog"])
    assert criterion.captions_cut == 2
    assert capsys.readouterr().err.count("being cut") == 1


@pytest.mark.parametrize(
    ("features", "captions", "message"),
    [
        (torch.zeros(2, 7), ["a", "b"], r"takes \(batch, 5\)"),
        (torch.zeros(2, 3, WIDTH), ["a", "b"], "pooled output"),
        (torch.zeros(2, WIDTH), ["a"], "one caption for each row"),
        (torch.zeros(2, WIDTH), "ab", "list of strings"),
        (torch.zeros(2, WIDTH), [[1], [2]], "list of strings"),
        (torch.zeros(2, WIDTH), torch.zeros(2, 3), "tensor of integers"),
        (torch.zeros(2, WIDTH), torch.tensor([[1], [50_000]]), "same tokenizer"),
        (torch.zeros(2, WIDTH), torch.tensor([[1], [-100]]), "pad them with -1"),
    ],
)
def test_a_bad_batch_is_refused_and_not_counted(features, captions, message):
    criterion = SuperClassLoss(WIDTH)
    with pytest.raises(InputError, match=message):
        criterion(features, captions)
    assert criterion.head.idf.captions == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "positive whole number"),
        ({"loss": "focal"}, "loss=focal"),
        ({"loss": "bce", "idf": "online"}, "take no IDF"),
        ({"prior_bias": True}, "corpus="),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        SuperClassLoss(**{"width": WIDTH} | options)


def three_steps(rows, wrap):
    """Train a linear tower and the head on these rows of each batch, and return their state."""
    torch.manual_seed(0)
    modules = nn.Sequential(nn.Linear(WIDTH, WIDTH), SuperClassLoss(WIDTH)).double()
    tower, criterion = map(wrap, modules)
    optimizer = torch.optim.SGD(modules.parameters(), lr=0.5)
    for captions in (CAPTIONS, LATER * 2, CAPTIONS[::-1]):
        optimizer.zero_grad()
        criterion(tower(features_of(6)[rows]), captions[rows]).backward()
        optimizer.step()
    return modules.state_dict()


@pytest.mark.slow
def test_two_ranks_under_ddp_train_as_one_process_on_the_whole_batch(tmp_path):
    run([*torchrun(2, "tests.objectives.test_superclass_loss"), tmp_path])
    expected = three_steps(slice(None), wrap=lambda module: module)
    assert expected["1.head.idf.captions"] == 18
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    state = three_steps(slice(rank, None, 2), nn.parallel.DistributedDataParallel)
    torch.save(state, Path(sys.argv[-1], f"{rank}.pt"))
    dist.destroy_process_group()
