"""SuperClass as its formulas read, on open_clip's tower, with batch x vocabulary targets."""

from typing import Any

import torch
import torch.nn.functional as F
from open_clip.model import _build_vision_tower
from torch import Tensor, nn

VOCABULARY = 49_408


class DenseSuperClass(nn.Module):
    frequency: Tensor
    batches: Tensor

    def __init__(self, vision_cfg: dict[str, Any]) -> None:
        super().__init__()
        width = vision_cfg["width"]
        self.visual = _build_vision_tower(width, vision_cfg | {"pool_type": "avg"})
        self.visual.proj = None
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        nn.init.normal_(self.head.weight, std=width**-0.5)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("frequency", torch.zeros(VOCABULARY, dtype=torch.float64))
        self.register_buffer("batches", torch.zeros((), dtype=torch.float64))

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        logits, share = self.head(self.norm(self.visual(images))).float(), 1 / len(images)
        present = torch.zeros_like(logits).scatter_(1, tokens, 1.0)
        self.frequency += present.sum(0).double() * share
        self.batches += 1
        weights = ((self.batches + share) / (self.frequency + share)).log().float()
        targets = F.normalize(present * weights, p=1, dim=1)
        return -(targets * logits.log_softmax(1)).sum(1).mean()


def adamw(model: nn.Module, weight_decay: float, **options: Any) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True, **options)
