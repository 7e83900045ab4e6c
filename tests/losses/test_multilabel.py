from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import caption_formulas as formulas
from tests.support.caption_formulas import chunks_of, largest_tensor, with_gradients
from vlp.losses.bag_softmax import SparseTargets
from vlp.losses.multilabel import asymmetric_loss, asymmetric_prior, bce_loss, two_way_loss

LOSSES = [
    (bce_loss, formulas.bce),
    (asymmetric_loss, formulas.asl),
    (two_way_loss, formulas.two_way),
]
SIZES = st.tuples(st.integers(1, 12), st.integers(1, 5), st.integers(2, 15), st.integers(0, 99))
CHUNKS = st.integers(1, 40)


def problem(batch, width, vocabulary, seed=0, dtype=torch.float64, device="cpu"):
    """Some rows and columns have no label, and some targets have weight 0."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, width), (vocabulary, width), (vocabulary,)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    draws = torch.rand(batch, vocabulary, generator=generator).to(device)
    labels = (draws < 0.25).double()
    rows, columns = (draws < 0.35).nonzero().T
    return inputs, labels, SparseTargets(rows, columns, labels[rows, columns].float())


def assert_formula(loss_of, formula, sizes, chunk):
    inputs, labels, sparse = problem(*sizes)
    with chunks_of(chunk):
        found = with_gradients(lambda *x: loss_of(*x, sparse) / len(labels), inputs)
    expected = with_gradients(lambda x, w, b: formula(x @ w.T + b, labels), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("loss_of", "formula"), LOSSES)
@given(SIZES, CHUNKS)
def test_loss_and_gradients_are_the_dense_formulas(loss_of, formula, sizes, chunk):
    assert_formula(loss_of, formula, sizes, chunk)


@given(SIZES, CHUNKS, st.tuples(*map(st.sampled_from, ([0, 0.5, 1], [0, 0.5, 2], [0, 0.2]))))
def test_asl_with_other_exponents_and_margins(sizes, chunk, constants):
    assert_formula(
        lambda *x: asymmetric_loss(*x, *constants),
        lambda *x: formulas.asl(*x, *constants),
        sizes,
        chunk,
    )


@given(SIZES, CHUNKS, st.lists(st.integers(1, 11), max_size=3))
def test_the_ranks_parts_of_two_way_add_up_at_other_temperatures(sizes, chunk, cuts):
    edges = sorted({0, sizes[0], *(cut % sizes[0] for cut in cuts)})
    assert_formula(
        lambda *x: sum(two_way_loss(*x, slice(*ends), 2.0, 3.0) for ends in pairwise(edges)),
        lambda *x: formulas.two_way(*x, 2.0, 3.0),
        sizes,
        chunk,
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("loss_of", "formula"), LOSSES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 1e-4)])
def test_autocast_stays_near_float64(device, loss_of, formula, dtype, tolerance):
    inputs, labels, sparse = problem(12, 4, 200, dtype=torch.float32, device=device)
    with chunks_of(1000), torch.autocast(device, dtype):
        found = with_gradients(lambda *x: loss_of(*x, sparse) / 12, inputs)
    exact = [tensor.double() for tensor in inputs]
    expected = with_gradients(lambda x, w, b: formula(x @ w.T + b, labels), exact)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("loss_of", [bce_loss, asymmetric_loss, two_way_loss])
def test_large_logits_give_finite_gradients(loss_of):
    (features, *layer), _, sparse = problem(6, 3, 9, dtype=torch.float32)
    found = with_gradients(lambda *x: loss_of(*x, sparse), [300 * features, *layer])
    assert all(tensor.isfinite().all() for tensor in found)


@pytest.mark.parametrize("loss_of", [bce_loss, asymmetric_loss, two_way_loss])
def test_no_tensor_of_batch_by_vocabulary_is_made(loss_of):
    inputs, _, sparse = problem(64, 4, 500)
    sparse = SparseTargets(*(each[::10] for each in sparse))
    with chunks_of(4000):
        assert largest_tensor(lambda *x: loss_of(*x, sparse), inputs) == 4000


def test_the_prior_of_asl_is_its_best_constant():
    odds = torch.tensor([-9.0, -4, 0])
    found = asymmetric_prior(odds, 0, 0, 0)  # with these it is BCE
    torch.testing.assert_close(found, odds, atol=0.051, rtol=0)
    p = torch.stack(
        [asymmetric_prior(odds, 0, 4, 0.05) + step for step in (0, -0.2, 0.2)]
    ).sigmoid()
    losses = -odds.sigmoid() * p.log() - (-odds).sigmoid() * (p - 0.05) ** 4 * (1.05 - p).log()
    assert not losses.argmin(0).any()
