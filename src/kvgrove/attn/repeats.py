"""Skips the checks of an attention call just like an earlier one with the same plan.

Checking takes longer than a small batch runs, and every layer after the first passes the same
shapes, strides, dtypes and settings. So the same launches are made on the new addresses.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgrove.runtime.environment import backend_choice

MAX_REMEMBERED = 16  # for one plan
_PLAIN = (float, int, bool, type(None))


class Addresses(NamedTuple):
    """Of a call's tensors. A missing LSE or scale has some other address, which is never used."""

    q: int
    k: int
    v: int | None
    q_pe: int | None
    k_pe: int | None
    out: int
    lse: int
    partial: int
    sinks: int | None
    k_scales: int
    v_scales: int
    plan: int


class Repeat(NamedTuple):
    start: Callable[[Addresses, int], None]  # which makes the launches, on a stream
    partial_floats: int
    out_shape: tuple[int, ...]

    def run(
        self, arguments: Sequence[Any], buffer: Tensor, stream: int, return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`arguments` are as for `describe`."""
        start, floats, shape = self
        q, *others, _, _, sinks, k_scales, v_scales, out = arguments
        if out is None:
            out = q.new_empty(shape)
        partial = q.new_empty(floats, dtype=torch.float32) if floats else buffer
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else buffer

        plan = buffer.data_ptr()
        if len(others) == 2:
            k, v, q_pe, k_pe = others[0].data_ptr(), others[1].data_ptr(), None, None
        else:
            v, (q_pe, k, k_pe) = None, map(Tensor.data_ptr, others)
        addresses = Addresses(
            *(q.data_ptr(), k, v, q_pe, k_pe, out.data_ptr(), lse.data_ptr(), partial.data_ptr()),
            None if sinks is None else sinks.data_ptr(),
            plan if type(k_scales) in _PLAIN else k_scales.data_ptr(),
            plan if type(v_scales) in _PLAIN else v_scales.data_ptr(),
            plan,
        )
        start(addresses, stream)
        return (out, lse) if return_lse else out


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
