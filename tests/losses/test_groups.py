"""The contrastive losses with groups and hard negatives, against their formulas in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vlp.losses import chunked
from vlp.losses.contrastive import HardNegatives, clip_loss, siglip_loss
from vlp.text.tokens import Tokens

SCALE, BIAS = torch.tensor([7.0]).double(), torch.tensor([-3.0]).double()


def by_the_formula(images, texts, wrong, captions, groups, wrong_ids, sigmoid):
    count, total = len(images), 0
    for i in range(count):
        matches = [j for j in range(count) if captions[j] == captions[i] or groups[j] == groups[i]]
        used = [j for j in range(count) if wrong_ids[j] not in (0, captions[i])]
        to_texts, to_wrong = SCALE * (texts @ images[i]), SCALE * (wrong[used] @ images[i])
        if sigmoid:
            signs = torch.tensor([1.0 if j in matches else -1.0 for j in range(count)])
            total -= F.logsigmoid(signs * (to_texts + BIAS)).sum()
            total -= F.logsigmoid(-(to_wrong + BIAS)).sum()
        else:
            total -= torch.cat([to_texts, to_wrong]).log_softmax(0)[matches].mean() / 2
            total -= (SCALE * (images @ texts[i])).log_softmax(0)[matches].mean() / 2
    return total


@pytest.mark.parametrize("sigmoid", [False, True])
@given(st.integers(2, 9), st.integers(0, 1000), st.integers(1, 8))
def test_any_split_and_chunk_gives_the_formula_and_its_gradient(sigmoid, count, seed, split):
    torch.manual_seed(seed)
    vectors = [F.normalize(torch.randn(count, 5)).double().requires_grad_() for _ in range(3)]
    captions, groups, wrong_ids = (torch.randint(low, 5, (count,)) for low in (1, 0, 0))
    related = [captions, groups], HardNegatives(vectors[2], wrong_ids, captions)
    loss, factors = (siglip_loss, (SCALE, BIAS)) if sigmoid else (clip_loss, (SCALE,))
    split = min(split, count - 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(chunked._CHUNK_LOGITS, "cpu", 4 * count)
        ranks = slice(0, split), slice(split, count)
        ours = sum(loss(*vectors[:2], *factors, own, *related) for own in ranks)
    expected = by_the_formula(*vectors, captions, groups, wrong_ids, sigmoid)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, vectors) for each in (ours, expected)))


def test_under_the_softmax_equal_captions_need_no_group():
    torch.manual_seed(0)
    images, distinct = (F.normalize(torch.randn(n, 5)).double().requires_grad_() for n in (7, 3))
    captions = torch.tensor([0, 1, 1, 2, 1, 0, 2])
    plain, grouped = (
        torch.autograd.grad(
            clip_loss(images, distinct[captions], SCALE, groups=groups), [images, distinct]
        )
        for groups in ([], [captions])
    )
    torch.testing.assert_close(plain, grouped)


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=2, max_size=40))
def test_fingerprints_are_equal_just_where_captions_are(rows):
    prints = Tokens.pack(rows).fingerprints().tolist()
    assert len(set(prints)) == len(set(map(tuple, rows))) == len({*zip(prints, map(tuple, rows))})  # noqa: B905
    assert 0 not in prints
