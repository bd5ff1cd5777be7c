"""Checks of settings. Each names the setting, the value and what would do."""

import inspect
import math
import numbers
import types
import typing
from collections.abc import Collection
from typing import Any, Self

from .errors import PruningError, suggest


class Settings:
    """A base for dataclasses. Python's own error for a misspelt keyword would not suggest the right one."""

    def __new__(cls, *_: object, **given: object) -> Self:
        known = inspect.signature(cls.__init__).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            check_keys(cls.__name__, given, list(known)[1:])
        return super().__new__(cls)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PruningError(f"{name} must be one of {sorted(choices)}, not {value!r}.{suggest(value, choices)}")


def check_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise PruningError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise PruningError(f"{name} must be a fraction in [0, 1), such as 0.25 for 25%, not {value!r}.")
    return float(value)


def check_number(name: str, value: object, minimum: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not minimum <= float(value) < math.inf:
        bound = f" of at least {minimum:g}" if minimum > -math.inf else ""
        raise PruningError(f"{name} must be a number{bound}, not {value!r}.")
    return float(value)


def check_keys(what: str, given: Collection[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise PruningError(f"{what} has no setting {key!r}.{suggest(key, known)}")


def check_type(name: str, value: object, annotation: Any) -> None:
    """Check plain data against the outer classes of an annotation. A whole number does for a float."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = [typing.get_origin(kind) or kind for kind in (typing.get_args(annotation) if is_union else [annotation])]
    is_whole_for_float = float in kinds and isinstance(value, int)
    if not (Any in kinds or is_whole_for_float or isinstance(value, tuple(kinds))):
        words = {str: "text", bool: "true or false", int: "a whole number", float: "a number", list: "a list"}
        raise PruningError(f"{name} must be {words.get(kinds[0], 'a mapping')}, not {value!r:.80}.")
