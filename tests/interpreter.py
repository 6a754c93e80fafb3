"""Spares Triton's interpreter the work that changes no result."""

import gc
from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    patch_once_a_launch()

    # It tests every integer operation for overflow, and discards the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It builds its table of dtypes for every lookup.
    numpy_dtype = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: numpy_dtype(
        tl.uint64 if kind.scalar.is_ptr() else kind.scalar
    )

    # Each operation makes dozens of objects, so the collector would hardly rest.
    gc.set_threshold(50_000)


def patch_once_a_launch():
    """It patches its language anew for every call within a kernel. Once a module is enough."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
