import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.caption_formulas import largest_tensor, with_gradients
from vlp.losses.bag_softmax import SparseTargets, bag_softmax_loss


def problem(batch, width, vocabulary, seed=0, dtype=torch.float64, device="cpu"):
    """Some rows are empty, and the others have any total weight."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, width), (vocabulary, width), (vocabulary,)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    dense = torch.rand(batch, vocabulary, generator=generator).to(device, dtype)
    dense *= (torch.rand(batch, vocabulary, generator=generator) < 2 / vocabulary).to(device)
    rows, columns = dense.nonzero().T
    return inputs, dense, SparseTargets(rows, columns, dense[rows, columns])


def dense_loss(features, weight, bias, targets):
    logits = features @ weight.T + bias
    return -(targets * (logits - logits.exp().sum(1, keepdim=True).log())).sum()


@given(
    st.integers(0, 20),
    st.integers(1, 9),
    st.integers(2, 40),
    st.integers(1, 25),
    st.integers(0, 99),
)
def test_loss_and_gradients_are_the_dense_formulas(batch, width, vocabulary, chunk, seed):
    inputs, dense, sparse = problem(batch, width, vocabulary, seed)
    found = with_gradients(lambda *x: bag_softmax_loss(*x, sparse, chunk), inputs)
    expected = with_gradients(lambda *x: dense_loss(*x, dense), inputs)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2), (torch.float16, 5e-3)]
)
def test_each_precision_stays_near_float64_at_the_real_vocabulary(device, dtype, tolerance):
    inputs, dense, sparse = problem(12, 8, 49_408, dtype=torch.float32, device=device)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        found = with_gradients(lambda *x: bag_softmax_loss(*x, sparse, 5), inputs)
    expected = with_gradients(
        lambda *x: dense_loss(*x, dense.double()), [t.double() for t in inputs]
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_large_logits_do_not_overflow():
    features, weight = torch.tensor([[1000.0]]), torch.tensor([[1.0], [-1.0]])
    targets = SparseTargets(torch.tensor([0]), torch.tensor([1]), torch.tensor([1.0]))
    assert bag_softmax_loss(features, weight, torch.zeros(2), targets).item() == 2000


def test_no_tensor_of_batch_by_vocabulary_is_made():
    inputs, _, sparse = problem(64, 4, 500)
    assert largest_tensor(lambda *x: bag_softmax_loss(*x, sparse, 8), inputs) == 8 * 500
