"""Checks of an API function's arguments, which match those that the command's parser makes."""

import os
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, cast

from vlp.errors import InputError, option


def check_share(name: str, value: object) -> None:
    """Refuse anything but a number above 0 and up to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f"{option(name, repr(value))} is not a share above 0 and up to 1.")


def check_count(name: str, value: object) -> None:
    """Refuse anything but a whole number from 1."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{option(name, repr(value))} is not a whole number from 1.")


def as_strings(name: str, value: object) -> list[str]:
    """Return one string or path, or any number of them, as a list of strings."""
    are_several = isinstance(value, Iterable) and not isinstance(value, str)
    items: list[Any] = list(cast(Iterable[object], value)) if are_several else [value]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise InputError(f"{option(name)} takes text, not a {type(item).__name__}.")
    return [os.fspath(item) for item in items]
