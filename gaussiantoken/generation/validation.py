"""Validation of the numeric arguments of training and sampling."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from gaussiantoken.errors import InputError


def check_number(name: str, value: Any, expected: str, is_valid: Callable[[Any], bool]) -> None:
    """Raise unless `value` is a real number that satisfies `is_valid`, which `expected` describes."""
    if isinstance(value, bool) or not isinstance(value, Real) or not is_valid(value):
        raise InputError(f"{name} must be {expected}, not {value!r:.80}")
