"""Skips the checks of an attention call just like an earlier one with the same plan.

Checking takes longer than a small batch runs, and every layer after the first passes the same
shapes, strides, dtypes and settings. So the same launches are made on the new addresses.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kvgrove.runtime.environment import backend_choice

if TYPE_CHECKING:
    from kvgrove.runtime.launch import Grid, Start

MAX_REMEMBERED = 16  # for one plan
_PLAIN = (float, int, bool, type(None))


class Started(NamedTuple):
    """A launch that was made, less its tensors."""

    start: "Start | None"  # None if the grid was empty
    grid: "Grid"
    rest: tuple[Hashable, ...]


class Repeat(NamedTuple):
    attend: Started
    merge: Started
    partial_floats: int
    out_shape: tuple[int, ...]

    def run(
        self, arguments: Sequence[Any], buffer: Tensor, stream: int, return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`arguments` are as for `describe`. The pointers go in the order of `launch.attend`."""
        *operands, _, _, sinks, k_scales, v_scales, out = arguments
        first: Tensor = operands[0]
        result = out if isinstance(out, Tensor) else first.new_empty(self.out_shape)
        partial = first.new_empty(self.partial_floats, dtype=torch.float32)
        lse = partial.new_empty(self.out_shape[:2]) if return_lse else partial

        given = [each.data_ptr() for each in operands]
        inputs = (*given, None, None) if len(given) == 3 else (*given[::2], None, *given[1::2])
        scratch, out_at, lse_at, plan = (t.data_ptr() for t in (partial, result, lse, buffer))
        sinks_at = sinks.data_ptr() if isinstance(sinks, Tensor) else None
        k_at = k_scales.data_ptr() if isinstance(k_scales, Tensor) else scratch
        v_at = v_scales.data_ptr() if isinstance(v_scales, Tensor) else scratch
        for (start, grid, rest), pointers in (
            (self.attend, (*inputs, out_at, lse_at, scratch, sinks_at, k_at, v_at, plan)),
            (self.merge, (scratch, out_at, lse_at, sinks_at, v_at, plan)),
        ):
            if start is not None:
                start(grid, stream, pointers + rest)
        return (result, lse) if return_lse else result


def describe(arguments: Sequence[object], return_lse: bool) -> Hashable | None:
    """All that the checks and the choice of binaries look at, or None if they read a value.

    `arguments` are the queries and caches, scale, softcap, sinks, the two FP8 scales, and out.
    """
    traits: list[object] = [backend_choice(), bool(return_lse)]
    for each in arguments:
        if type(each) in _PLAIN:
            traits += type(each), each
        elif isinstance(each, Tensor) and each.is_cuda:
            traits += each.shape, each.stride(), each.dtype, each.get_device(), each.data_ptr() % 16
        else:
            return None
    scale, softcap = arguments[-6:-4]
    return tuple(traits) if type(scale) in _PLAIN and type(softcap) in _PLAIN else None
