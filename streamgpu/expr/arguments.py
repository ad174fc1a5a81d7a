"""Checks of the plain arguments of expressions, made at the call so that the error points at it."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

from streamgpu.core.location import mistake

_Value = TypeVar("_Value")


def check(name: str, value: _Value, expected: type) -> _Value:
    if not isinstance(value, numbers.Integral if expected is int else expected):
        raise mistake(f"{name} must be a plain {expected.__name__}, not {type(value).__name__} {value!r}.")
    return value


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise mistake(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")
    return value
