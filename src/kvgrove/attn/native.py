"""Compiles the planner's loops, which run once a step on the critical path of a server."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
F = TypeVar("F", bound=Callable[..., Any])


def native(function: F, **options: bool) -> F:
    """Compile `function` with Numba on first use, and keep the result on disk if possible.

    Numba notices edits to the function's own file only, so it must not call into other files.
    After changing a constant that another file's loops use, delete `__pycache__`.
    """
    try:
        return cast(F, numba.njit(function, cache=True, error_model="numpy", **options))
    except RuntimeError:  # no writable folder for the cache
        return cast(F, numba.njit(function, error_model="numpy", **options))


def native_leaf(function: F) -> F:
    """`native`, for a function that makes no array. It then counts no references to any."""
    return native(function, _nrt=False)
