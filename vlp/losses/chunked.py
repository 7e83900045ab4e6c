"""Sum any loss over the rows of a large matrix of logits, without ever holding that matrix.

Each chunk is differentiated while its logits are in memory, so nothing is computed twice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}

RowLoss = Callable[[Tensor, slice], Tensor]
"""A function from the logits of some rows, and which rows they are, to their summed loss."""


def sum_over_rows(
    loss_of: RowLoss,
    rows: Tensor,  # (count, width)
    columns: Tensor,  # (classes, width)
    bias: Tensor | None = None,  # (classes,) or (1,)
    chunk_rows: int | None = None,
) -> Tensor:
    """Return the sum of `loss_of` over chunks of the logits rows @ columns.T + bias."""
    device = rows.device.type
    exact = torch.promote_types(columns.dtype, torch.float32)
    # fp16 would lose the small gradients of rare classes, which no loss scale has reached yet.
    in_bf16 = (
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    )
    chunk_rows = chunk_rows or max(1, _CHUNK_LOGITS.get(device, 2**21) // max(1, len(columns)))
    with torch.autocast(device, enabled=False):
        return _SumOverRows.apply(
            rows.to(exact),
            columns.to(exact),
            bias,
            loss_of,
            chunk_rows,
            torch.bfloat16 if in_bf16 else exact,
            torch.is_grad_enabled(),
        )


class _SumOverRows(torch.autograd.Function):
    """The chunked loss. `forward` computes the gradients too, and `backward` only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        columns: Tensor,
        bias: Tensor | None,
        loss_of: RowLoss,
        chunk_rows: int,
        matmul: torch.dtype,
        wants_gradient: bool,
    ) -> Tensor:
        d_rows, d_columns, d_bias = ctx.gradients = [
            torch.zeros_like(tensor) if tensor is not None and wanted and wants_gradient else None
            for tensor, wanted in zip((rows, columns, bias), ctx.needs_input_grad, strict=False)
        ]
        table = columns.to(matmul)
        total = rows.new_zeros((), dtype=torch.float64 if rows.is_cpu else None)
        for start in range(0, len(rows), chunk_rows):
            part = slice(start, min(start + chunk_rows, len(rows)))
            inputs = rows[part].to(matmul)
            logits = (inputs @ table.T).to(rows.dtype)
            if bias is not None:
                logits += bias
            with torch.set_grad_enabled(wants_gradient):
                loss = loss_of(logits.requires_grad_(wants_gradient), part)
            total += loss
            if not wants_gradient:
                continue
            (errors,) = torch.autograd.grad(loss, logits)
            if d_bias is not None:
                d_bias += errors.sum_to_size(d_bias.shape)
            errors = errors.to(matmul)
            if d_rows is not None:
                d_rows[part] = errors @ table
            if d_columns is not None and matmul == rows.dtype:
                d_columns.addmm_(errors.T, inputs)
            elif d_columns is not None:
                d_columns += errors.T @ inputs
        return total.to(rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("A chunked loss hands over its gradients, so it goes backward once.")
        gradients, ctx.gradients = ctx.gradients, None
        return *(g if g is None else g.mul_(upstream) for g in gradients), None, None, None, None
