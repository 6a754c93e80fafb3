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
_PLAIN = frozenset((float, int, bool, type(None)))


# Of q, K, V, MLA's two rotary parts, out, the LSE, the scratch space, the sinks, the two FP8 scales
# and the plan. A missing LSE, scratch space or scale has some other address, which is never used.
Addresses = tuple[int | None, ...]


class Repeat(NamedTuple):
    start: Callable[[Addresses, int], None]  # which makes the launches, on a stream
    scratch_bytes: int
    out_shape: tuple[int, ...]
    like_q: bool  # whether a new output can have q's shape and strides

    @classmethod
    def of(
        cls, start: Callable[[Addresses, int], None], q: Tensor, out: Tensor, scratch: Tensor
    ) -> "Repeat":
        like_q = q.shape == out.shape and q.stride() == out.stride() and q.is_contiguous()
        return cls(start, scratch.nbytes, tuple(out.shape), like_q)

    def run(
        self, arguments: Sequence[Any], plan: int, stream: int, return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`arguments` are as for `describe`, and `plan` is the address of its buffer."""
        start, scratch_bytes, shape, like_q = self
        q, *others, _, _, sinks, k_scales, v_scales, out = arguments
        if out is None:
            out = torch.empty_like(q) if like_q else q.new_empty(shape)
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
        if len(others) == 2:
            k, v, q_pe, k_pe = others[0].data_ptr(), others[1].data_ptr(), None, None
        else:
            v, (q_pe, k, k_pe) = None, map(Tensor.data_ptr, others)

        scratch = plan
        if scratch_bytes:  # from PyTorch's allocator, without the cost of a tensor
            scratch = torch._C._cuda_cudaCachingAllocator_raw_alloc(scratch_bytes, stream)
        try:
            addresses = (
                q.data_ptr(),
                k,
                v,
                q_pe,
                k_pe,
                out.data_ptr(),
                plan if lse is None else lse.data_ptr(),
                scratch,
                None if sinks is None else sinks.data_ptr(),
                plan if type(k_scales) in _PLAIN else k_scales.data_ptr(),
                plan if type(v_scales) in _PLAIN else v_scales.data_ptr(),
                plan,
            )
            start(addresses, stream)
        finally:
            if scratch_bytes:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        return out if lse is None else (out, lse)


def describe(arguments: Sequence[object], return_lse: bool) -> Hashable | None:
    """All that the checks and the choice of binaries look at, or None if they read a value.

    `arguments` are the queries and caches, scale, softcap, sinks, the two FP8 scales, and out.
    """
    traits: list[object] = [backend_choice(), bool(return_lse)]
    for each in arguments:
        if each is None:
            traits.append(None)
        elif isinstance(each, Tensor) and each.is_cuda:
            traits += each.shape, each.stride(), each.dtype, each.get_device(), each.data_ptr() % 16
        elif type(each) in _PLAIN:
            traits += type(each), each
        else:
            return None
    scale, softcap = arguments[-6], arguments[-5]
    return tuple(traits) if type(scale) in _PLAIN and type(softcap) in _PLAIN else None
