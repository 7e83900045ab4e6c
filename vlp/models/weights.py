"""Weights by name: each tensor once, loaded exactly, and written as safetensors."""

import errno
import hashlib
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from vlp.errors import InputError, first_line, some


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. One that has several names keeps the one below `network`."""
    state = module.state_dict(keep_vars=True)
    preferred = sorted(state, key=lambda name: not name.startswith("network."))
    kept = {id(state[name]): name for name in reversed(preferred)}
    return {name: tensor for name, tensor in state.items() if kept[id(tensor)] == name}


def load_exactly(module: nn.Module, weights: dict[str, Tensor], what: str) -> None:
    own, aliases = named_tensors(module), module.state_dict()
    problems = {
        "missing": [name for name in own if name not in weights],
        "left over": [name for name in weights if name not in aliases],
        "of another shape": [n for n in own if n in weights and weights[n].shape != own[n].shape],
    }
    if found := [f"{kind}: {some(names)}" for kind, names in problems.items() if names]:
        raise InputError(f"The weights do not fit {what}. Tensors {'; '.join(found)}.")
    module.load_state_dict(weights, strict=False)


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path)
    except SafetensorError as error:
        code = errno.ENOSPC if "No space" in str(error) else errno.EIO
        raise OSError(code, first_line(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner


def weights_digest(module: nn.Module, described: str) -> str:
    digest = hashlib.sha256(described.encode())
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()[:24]
