"""Plain numbers, kept apart from `checks` so that host-side code need not import torch."""

import math
import operator
from typing import Any


def check_int(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return `value` as an int, which must lie between `low` and `high`, both included."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < low or (high is not None and number > high):
        bounds = f"at least {low:,}" if high is None else f"between {low:,} and {high:,}"
        raise ValueError(f"{name} must be {bounds}, got {number:,}")
    return number


def check_float(name: str, value: Any) -> float:
    """Return `value` as a finite float."""
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    except (TypeError, ValueError, RuntimeError):
        number = None
    if number is None or isinstance(value, bool | str | bytes):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def padded(size: int) -> int:
    """The least power of two that holds `size`, as tiles need."""
    return 1 << (size - 1).bit_length() if size else 1
