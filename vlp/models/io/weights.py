"""Name, check, load, save and hash the weights of a module."""

import errno
import hashlib
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from vlp.errors import InputError, abbreviated, first_line


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return each parameter and buffer once. Of several names, one under `network` is kept."""
    state = module.state_dict(keep_vars=True)
    preferred = sorted(state, key=lambda name: not name.startswith("network."))
    kept = {id(state[name]): name for name in reversed(preferred)}
    return {name: tensor for name, tensor in state.items() if kept[id(tensor)] == name}


def check_names(
    shapes: Mapping[str, Sequence[int]],
    weights: dict[str, Tensor],
    what: str,
    aliases: Container[str] = (),
    shown: Callable[[str], str] = str,
) -> None:
    """Refuse weights that lack a tensor of `shapes`, have another, or differ in a shape.

    `aliases` are further names that may occur, and `shown` gives a name as the user's file has it.
    """
    problems = {
        "missing": [name for name in shapes if name not in weights],
        "left over": [name for name in weights if name not in shapes and name not in aliases],
        "of another shape": [n for n in shapes if n in weights and weights[n].shape != shapes[n]],
    }
    if listed := [
        f"{kind}: {abbreviated(map(shown, names))}" for kind, names in problems.items() if names
    ]:
        raise InputError(f"The weights do not fit {what}. Tensors {'; '.join(listed)}.")


def load_exactly(
    module: nn.Module, weights: dict[str, Tensor], what: str, shown: Callable[[str], str] = str
) -> None:
    """Load weights into a module, or raise an error that names each tensor that does not fit."""
    shapes = {name: tensor.shape for name, tensor in named_tensors(module).items()}
    check_names(shapes, weights, what, module.state_dict(), shown)
    module.load_state_dict(weights, strict=False)


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Write tensors as a safetensors file. A failed write raises `OSError`."""
    try:
        save_file(weights, path)
    except SafetensorError as error:
        code = errno.ENOSPC if "No space" in str(error) else errno.EIO
        raise OSError(code, first_line(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner.


def weights_digest(module: nn.Module, described: str) -> str:
    """Return a hash of a module's state and of a text that describes it."""
    return tensors_digest(module.state_dict(), described)


def tensors_digest(tensors: Mapping[str, Tensor], described: str) -> str:
    """Return a hash of tensors in their order, of their names, and of a text."""
    digest = hashlib.sha256(described.encode())
    for name, tensor in tensors.items():
        values = tensor.detach().cpu().contiguous()
        if values.dtype == torch.bfloat16:  # numpy has no such type.
            values = values.view(torch.int16)
        digest.update(name.encode())
        digest.update(values.numpy().reshape(-1).data)
    return digest.hexdigest()[:24]
