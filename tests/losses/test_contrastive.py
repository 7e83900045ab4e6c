from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss

from tests.support import caption_formulas as formulas
from tests.support.caption_formulas import chunks_of, largest_tensor, with_gradients
from vlp.losses.contrastive import clip_loss, siglip_loss


def problem(loss_of, batch, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    vectors = F.normalize(torch.randn(2, batch, width, generator=generator).double(), dim=2)
    scale, bias = torch.rand(2, 1, generator=generator).double()
    return [*vectors, 1 + 30 * scale, *([-12 * bias] if loss_of is siglip_loss else [])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_of", "peer"),
    [
        (clip_loss, formulas.clip),
        (clip_loss, ClipLoss()),
        (siglip_loss, formulas.siglip),
        (siglip_loss, SigLipLoss()),
    ],
)
@given(
    st.tuples(st.integers(1, 14), st.integers(1, 6), st.integers(0, 99)),
    st.integers(1, 60),
    st.lists(st.integers(1, 13), max_size=3),
)
def test_the_ranks_parts_add_up_to_the_formula_and_to_open_clips(loss_of, peer, sizes, chunk, cuts):
    inputs, batch = problem(loss_of, *sizes), sizes[0]
    parts = [slice(*ends) for ends in pairwise(sorted({0, batch, *(c % batch for c in cuts)}))]
    with chunks_of(chunk):
        found = with_gradients(lambda *x: sum(loss_of(*x, own) for own in parts) / batch, inputs)
    tolerance = 1e-5 if isinstance(peer, SigLipLoss) else 1e-7  # it sums in float32
    torch.testing.assert_close(found, with_gradients(peer, inputs), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("loss_of", [clip_loss, siglip_loss])
def test_no_tensor_of_batch_by_batch_is_made(loss_of):
    with chunks_of(2000):
        assert largest_tensor(loss_of, problem(loss_of, 200, 4)) == 2000


@pytest.mark.parametrize("loss_of", [clip_loss, siglip_loss])
def test_a_locked_side_changes_neither_the_loss_nor_the_other_gradients(loss_of):
    images, *rest = problem(loss_of, 9, 4)
    with chunks_of(20):
        loss, _, *gradients = with_gradients(loss_of, [images, *rest])
        found = with_gradients(lambda *x: loss_of(images, *x), rest)
        with torch.no_grad():
            assert loss_of(images, *rest) == loss
    torch.testing.assert_close(found, [loss, *gradients])
