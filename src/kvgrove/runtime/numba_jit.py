"""Compiles the planner's loops, which run once a step on the critical path of a server.

Passing an array in or out of compiled code takes as long as a small batch's loops do, so Python
calls a few entries, and they call the rest.
"""

import ast
import inspect
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
F = TypeVar("F", bound=Callable[..., Any])

# Numba tests every signed index for being negative, which slows a tight loop down.
unsigned: Any = np.uint64

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def numba_jit(function: F) -> F:
    """Let compiled code call `function`. Called from Python, it runs as Python."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def numba_leaf(function: F) -> F:
    """`numba_jit`, for a function that makes no array. It then counts no references to any."""
    return cast(F, register_jitable(**_OPTIONS, _nrt=False)(function))


def numba_inline(function: F) -> F:
    """`numba_leaf`, for the body of a hot loop. It is copied into its callers."""
    return cast(F, register_jitable(**_OPTIONS, _nrt=False, forceinline=True)(function))


def numba_entry(function: F) -> F:
    """Compile `function` and all that it calls on first use, and keep that on disk if possible."""
    try:
        # Numba notices edits to the function's own file only, but it files the result by name.
        function.__qualname__ += f"_{_digest(function.__module__)}"
        return cast(F, numba.njit(function, cache=True, **_OPTIONS))
    except (OSError, RuntimeError):  # no source, or no writable folder for the cache
        return cast(F, numba.njit(function, **_OPTIONS))


def _digest(module: str) -> str:
    """Changes with the source of `module`, and of all that it draws on in its top package."""
    found, root = [module], module.partition(".")[0]
    for name in found:
        ours = (each for each in _read(name)[1] if each.partition(".")[0] == root)
        found += sorted({each for each in ours if each in sys.modules} - {*found})
    return sha256("".join(_read(name)[0] for name in found).encode()).hexdigest()[:16]


@cache
def _read(module: str) -> tuple[str, list[str]]:
    """A module's source, and the full name of all that it imports, be that a module or not."""
    source, names = Path(inspect.getfile(sys.modules[module])).read_text("utf-8"), []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}", *(f"{node.module}.{each.name}" for each in node.names)]
    return source, names


@numba_leaf
def divide(tokens: int, size: int) -> int:
    """Division of 32 unsigned bits, which is several times as fast as Python's kind."""
    return int(np.int64(np.uint32(tokens) // np.uint32(size)))
