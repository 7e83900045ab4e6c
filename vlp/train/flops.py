"""Count the floating-point operations of matrix products, convolutions and attention."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

_aten = torch.ops.aten


def _attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]


def _attention_backward(_: Any, query: Any, key: Any, *__: Any, **___: Any) -> int:
    return _attention(query, key) * 5 // 2


def _product_added(_: Any, left: Any, right: Any, *__: Any, **___: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def counter() -> FlopCounterMode:
    """torch's own, which by itself passes over a CPU's attention and products made in place."""
    unknown = {
        _aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        _aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
        _aten.addmm_: _product_added,
    }
    return FlopCounterMode(display=False, custom_mapping=unknown)
