"""LoRA: train W + (alpha / rank) B A in the place of a block's attention projections.

Paper: LoRA: Low-Rank Adaptation of Large Language Models, https://arxiv.org/abs/2106.09685.

Only a run and its checkpoints hold A and B. A model holds the merged weights.
"""

import math
import re

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from vlp.models.image import locking
from vlp.utils.extras import imported

_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_SCALE = "lora_scale"
_OWN_NAMES = re.compile(r"(.+)\.parametrizations\.(\w+)\.0")


class _LowRank(nn.Module):
    def __init__(self, weight: Tensor, rank: int, alpha: float) -> None:
        super().__init__()
        self.down = nn.Parameter(weight.new_empty(rank, weight.shape[1]))
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank))
        self.scale = alpha / rank
        self.register_buffer(_SCALE, torch.tensor(self.scale))
        nn.init.kaiming_uniform_(self.down, math.sqrt(5))

    def forward(self, weight: Tensor) -> Tensor:
        # In bf16, the sum would round the small update away.
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight, self.up, self.down, alpha=self.scale)


def projections(tower: nn.Module) -> list[str]:
    """Name the attention's matrices in those of a tower's blocks that are not locked."""
    matrices = [
        f"{name}.{'weight' if isinstance(module, nn.Linear) else 'in_proj_weight'}"
        for name, module in tower.named_modules()
        if locking.is_in_block(name) and _ATTENTION.search(name)
        if isinstance(module, nn.Linear) or getattr(module, "in_proj_weight", None) is not None
    ]
    return [name for name in matrices if tower.get_parameter(name).requires_grad]


def add(tower: nn.Module, rank: int, alpha: float, with_peft: bool) -> None:
    """Give the tower's `projections` an update that starts at zero, and freeze all else.

    peft never forms a whole matrix's gradient, but works only where a layer is called, as in
    transformers. Other libraries' blocks may read the weights directly, so those are parametrised.
    """
    places = [name.rpartition(".")[::2] for name in projections(tower)]
    tower.requires_grad_(False)
    if with_peft:
        peft = imported("peft", "LoRA on a tower of transformers", "lora")
        layers = [layer for layer, _ in places]
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers)
        peft.inject_adapter_in_model(config, tower)
        for layer in layers:
            tower.get_submodule(layer).register_buffer(_SCALE, torch.tensor(alpha / rank))
        return
    for layer, name in places:
        module = tower.get_submodule(layer)
        update = _LowRank(getattr(module, name), rank, alpha)
        parametrize.register_parametrization(module, name, update)


def is_in(module: nn.Module) -> bool:
    """Whether any layer of a module has a low-rank update."""
    return any(name.endswith(_SCALE) for name, _ in module.named_buffers())


def merged(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights with each update added to its matrix, under that matrix's usual name."""
    weights = dict(weights)
    for at in [name.removesuffix(f".{_SCALE}") for name in weights if name.endswith(f".{_SCALE}")]:
        if own := _OWN_NAMES.fullmatch(at):
            usual = f"{own[1]}.{own[2]}"
            names = f"{at.removesuffix('.0')}.original", f"{at}.up", f"{at}.down"
        else:
            usual = f"{at}.weight"
            parts = "base_layer", "lora_B.default", "lora_A.default"
            names = tuple(f"{at}.{part}.weight" for part in parts)  # type: ignore[assignment]
            if (bias := weights.pop(f"{at}.base_layer.bias", None)) is not None:
                weights[f"{at}.bias"] = bias
        # In float64, the result rounds to the same float32 on any number of threads.
        matrix, up, down = (weights.pop(name).detach().double() for name in names)
        weights[usual] = (matrix + weights.pop(f"{at}.{_SCALE}") * up @ down).float()
    return weights
