"""Heads of one's own, which a model stores as the path of a class, its arguments and weights."""

import json
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.errors import InputError, first_line
from vlp.models import imports

Head = TypeVar("Head", bound=nn.Module)

# The spec lies on the module, so that it follows into a teacher's copy and into another network.
_SPEC = "_vlp_head_spec"


class OwnHeadSpec(Settings):
    """The class of a head of one's own, and the keyword arguments of its constructor."""

    name: str
    args: dict[str, Any]


def own_spec(head: nn.Module) -> OwnHeadSpec | None:
    """Return the spec of a head that this module built, or None for any other."""
    return vars(head).get(_SPEC)


def new_head(kind: type[Head], args: dict[str, Any]) -> Head:
    """Build a head exactly as loading will, so that a fault shows before training."""
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(
            f"add_head takes a subclass of torch.nn.Module and its keyword arguments, and got "
            f"a {type(kind).__name__}."
        )
    if not imports.is_class_path(path := imports.path_of(kind)):
        raise InputError(f"{path} cannot be imported. Define it at the top level of its module.")
    try:
        spec = OwnHeadSpec(name=path, args=json.loads(json.dumps(args, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The arguments of {path} are stored as JSON: {first_line(error)}. Give numbers, "
            "texts, lists and dicts."
        ) from error
    return _built(kind, spec)


def stored_head(role: str, spec: OwnHeadSpec, allow_import: imports.AllowImport) -> nn.Module:
    """Rebuild a stored head, or give an `UnimportedHead` if its module is not allowed."""
    if not imports.is_allowed(spec.name, allow_import):
        return UnimportedHead(role, spec)
    return _built(imports.import_class(spec.name, allow_import, f"The head '{role}'"), spec)


def _built(kind: type[Head], spec: OwnHeadSpec) -> Head:
    try:
        head = kind(**spec.model_copy(deep=True).args)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise InputError(f"Cannot build the head {spec.name}: {first_line(error)}.") from error
    vars(head)[_SPEC] = spec
    return head


class UnimportedHead(nn.Module):
    """A stand-in that holds the tensors of a head whose class may not be imported.

    The rest of the model works, and has the same digest as it has with the real head.
    """

    def __init__(self, role: str, spec: OwnHeadSpec) -> None:
        super().__init__()
        self._role = role
        vars(self)[_SPEC] = spec

    def hold(self, weights: dict[str, Tensor]) -> None:
        """Keep the head's tensors as buffers under their own names."""
        for name, tensor in weights.items():
            *parents, leaf = name.split(".")
            owner: nn.Module = self
            for parent in parents:
                if parent not in dict(owner.named_children()):
                    owner.add_module(parent, nn.Module())
                owner = owner.get_submodule(parent)
            owner.register_buffer(leaf, tensor.clone())

    def forward(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise an error that says which module must be allowed."""
        raise imports.not_allowed(vars(self)[_SPEC].name, f"The head '{self._role}'")
