"""The fused SuperClass head beside a dense one: forward and backward, in fp32, on a GPU if any."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from measure import Row, Settings, in_new_process, matmul_rate, megabytes, race, reset_peak
from torch import Tensor

from vlp.losses.bag_softmax import SparseTargets, bag_softmax_loss, chunk_softmax
from vlp.text.idf import Idf
from vlp.text.tokenizer import VOCABULARY_SIZE
from vlp.text.tokens import Tokens

TOKENS_IN_A_CAPTION = 12


def dense_loss(features: Tensor, weight: Tensor, bias: Tensor, sparse: SparseTargets) -> Tensor:
    """Full logits against a batch x vocabulary target. Its weights come ready, as ours do."""
    targets = features.new_zeros(len(features), len(weight))
    targets[sparse.rows, sparse.columns] = sparse.weights
    return F.cross_entropy(F.linear(features, weight, bias), targets, reduction="sum")


def problem(batch: int, width: int) -> tuple[list[Tensor], SparseTargets]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weight = torch.randn(VOCABULARY_SIZE, width).mul_(width**-0.5)
    inputs = [torch.randn(batch, width), weight, torch.zeros(VOCABULARY_SIZE)]
    rows = torch.arange(batch).repeat_interleave(TOKENS_IN_A_CAPTION)
    columns = torch.cat(
        [torch.randperm(VOCABULARY_SIZE)[:TOKENS_IN_A_CAPTION].clone() for _ in range(batch)]
    )
    shares = torch.rand(batch, TOKENS_IN_A_CAPTION).softmax(1).flatten()
    targets = SparseTargets(*(tensor.to(device) for tensor in (rows, columns, shares)))
    return [tensor.to(device).requires_grad_() for tensor in inputs], targets


def step(
    loss_of: Callable[..., Tensor], inputs: list[Tensor], targets: SparseTargets
) -> list[Tensor]:
    loss = loss_of(*inputs, targets) / len(inputs[0])
    gradients = torch.autograd.grad(loss, inputs)
    loss.item()  # waits for a GPU
    return [loss.detach(), *gradients]


def speed(settings: Settings) -> list[Row]:
    inputs, targets = problem(256, 128)
    ours, peer = (partial(step, each, inputs, targets) for each in (bag_softmax_loss, dense_loss))
    torch.testing.assert_close(ours(), peer(), rtol=1e-3, atol=1e-6)
    return [race("head_small", "a dense head", 256, ours, peer, 5 if settings.quick else 25)]


def beside_matmuls(settings: Settings) -> list[Row]:
    """The peer writes into memory that it has already, and on a GPU both are in bf16."""
    inputs, targets = problem(*((64, 64) if settings.rehearse else (2048, 768)))
    on_gpu = inputs[0].is_cuda
    x, weight = (each.detach().bfloat16() if on_gpu else each.detach() for each in inputs[:2])
    logits, d_x, d_weight = x.new_zeros(len(x), len(weight)), x.clone(), weight.clone()
    softmax = torch.compile(chunk_softmax) if on_gpu else chunk_softmax

    def ours() -> None:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=on_gpu):
            step(partial(bag_softmax_loss, softmax=softmax), inputs, targets)

    def matmuls() -> None:
        torch.mm(x, weight.T, out=logits)
        torch.mm(logits, weight, out=d_x)
        torch.mm(logits.T, x, out=d_weight)[0, 0].item()

    turns = 50 if on_gpu else 1 if settings.quick else 5
    row = race("head", "its three matmuls", len(x), ours, matmuls, turns)
    return [replace(row, matmul_share=6 * weight.numel() * row.ours / matmul_rate())]


def speed_with_idf(settings: Settings) -> list[Row]:
    """From bags of tokens onwards, beside the method's formulas written out on dense tensors."""
    inputs, sparse = problem(256, 128)
    bags = Tokens.pack(sparse.columns.view(256, -1).tolist()).to(sparse.rows.device)
    idf = Idf(VOCABULARY_SIZE).to(sparse.rows.device)
    frequency, batches = (idf.frequency.new_zeros(size).double() for size in (VOCABULARY_SIZE, 1))

    def fused(features: Tensor, weight: Tensor, bias: Tensor, _: SparseTargets) -> Tensor:
        idf.count([bags])
        targets = SparseTargets(bags.rows, bags.ids, idf.targets(bags))
        return bag_softmax_loss(features, weight, bias, targets)

    def formulas(features: Tensor, weight: Tensor, bias: Tensor, _: SparseTargets) -> Tensor:
        present = features.new_zeros(256, VOCABULARY_SIZE).scatter_(1, bags.ids.view(256, -1), 1.0)
        frequency.add_(present.mean(0))
        batches.add_(1)
        weights = ((batches + 1 / 256) / (frequency + 1 / 256)).log().float()
        targets = F.normalize(present * weights, p=1, dim=1)
        return -(targets * F.linear(features, weight, bias).log_softmax(1)).sum()

    ours, peer = (partial(step, loss_of, inputs, sparse) for loss_of in (fused, formulas))
    torch.testing.assert_close(ours(), peer(), rtol=1e-3, atol=1e-6)
    return [
        race("head_small_idf", "the dense formulas", 256, ours, peer, 5 if settings.quick else 25)
    ]


def _extra_megabytes(loss_of: Callable[..., Tensor]) -> float:
    """The peak beyond inputs, weights and their gradients."""
    step(loss_of, *problem(8, 8))  # the libraries' own buffers are not the head's
    inputs, targets = problem(2048, 768)
    gradients = sum(tensor.nbytes for tensor in inputs) / 1e6
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 1e6
        step(loss_of, inputs, targets)
        return torch.cuda.max_memory_allocated() / 1e6 - before - gradients
    before = reset_peak()
    step(loss_of, inputs, targets)
    return megabytes("VmHWM") - before - gradients


def memory(_: Settings) -> list[Row]:
    ours, peer = (in_new_process(_extra_megabytes, each) for each in (bag_softmax_loss, dense_loss))
    return [Row("head_memory", "a dense head", "MB", ours, peer)]


ROWS = {
    "head": beside_matmuls,
    "head_small": speed,
    "head_small_idf": speed_with_idf,
    "head_memory": memory,
}
