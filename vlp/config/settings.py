"""The base of every typed setting, and validation whose errors name the key."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer

from vlp.errors import FLAGS, InputError, did_you_mean, option

Model = TypeVar("Model", bound=BaseModel)


class Settings(BaseModel):
    """The base of all settings. It refuses unknown keys, and documents a key by its docstring."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Stored(Settings):
    """Settings whose digest is stored in files.

    A key in `later_keys` is left out of the dump while it has its default, so that the digests
    of older files stay valid.
    """

    later_keys: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _without_idle_keys(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        fields = type(self).model_fields
        idle = [key for key in self.later_keys if getattr(self, key) == fields[key].default]
        return {key: value for key, value in dump(self).items() if key not in idle}


def documented_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every key below `model` with its pydantic field. A section comes before its keys."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        # Below a dict come names of the user's own, and not keys.
        inner = () if get_origin(field.annotation) is dict else get_args(field.annotation)
        for kind in (field.annotation, *inner):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from documented_keys(kind, f"{prefix}{name}.")


def _keys_of_named_section(model: type[BaseModel], prefix: str, place: tuple) -> list[str]:
    """List the keys of any section that the user has named here, as in `eval.sets.NAME`."""
    path = prefix + ".".join(map(str, place))
    for key, field in documented_keys(model, prefix):
        if get_origin(field.annotation) is dict and path.startswith(f"{key}."):
            kind, name = get_args(field.annotation)[1], path[len(key) + 1 :].partition(".")[0]
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                return [each for each, _ in documented_keys(kind, f"{key}.{name}.")]
    return []


def validated(model: type[Model], tree: dict[str, Any], prefix: str) -> Model:
    """Build settings from their keys, or raise an `InputError` that names the wrong one.

    `prefix` is the keys' section in a recipe, or `FLAGS` where they are the options of a command
    or of its function.
    """
    try:
        return model.model_validate(tree)
    except ValidationError as invalid:
        errors = invalid.errors()
    error = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    known = [key for key, _ in documented_keys(model, prefix)]
    known = _keys_of_named_section(model, prefix, error["loc"]) or known
    if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        raise cause
    key = prefix + ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        value = error["input"]
        while isinstance(value, dict) and len(value) == 1:
            key, value = f"{key}.{next(iter(value))}", next(iter(value.values()))
        elsewhere = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = (
            f"Did you mean '{elsewhere[0]}'?" if len(elsewhere) == 1 else did_you_mean(key, known)
        )
        raise InputError(f"Unknown recipe key '{key}'. {hint}")
    # pydantic adds the branch of a union, or a list's index, to the key.
    key = max((k for k in known if f"{key}.".startswith(f"{k}.")), key=len, default=key)
    key = key.rstrip(".")
    key = option(key.removeprefix(FLAGS)) if prefix == FLAGS else key
    if error["type"] == "missing":
        raise InputError(f"The recipe needs a whole value for '{key}'. Add {key}=VALUE.")
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    given = "" if isinstance(error["input"], dict) else f"={error['input']}"
    raise InputError(f"Bad value {key}{given}: {message}.")
