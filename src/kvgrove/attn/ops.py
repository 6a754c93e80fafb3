"""`attention` and `merge_states`: check the arguments, then hand over to a backend."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Literal, overload

import torch

from kvgrove.attn.plans import Plan
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import FLOAT_DTYPES, check_float, check_tensor, check_writable


@overload
def attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    plan: Plan,
    scale: float | None = None,
    *,
    out: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    plan: Plan,
    scale: float | None = None,
    *,
    out: torch.Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    plan: Plan,
    scale: float | None = None,
    *,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attend from each row's query to all of its tokens in the cache.

    Args:
        q: [rows, q_heads, head_dim], in the order of the block table; float16, bfloat16 or float32.
        k_cache, v_cache: [blocks, block_size, kv_heads, head_dim], of q's dtype, with any strides.
        plan: from `kvgrove.plan`.
        scale: multiplies the logits. By default 1 / sqrt(head_dim).
        out: where to write the output. Like q, with any strides.
        return_lse: also return the logits' log-sum-exp: float32 [rows, q_heads], natural log.

    A row of length 0 gives an output of 0 and an LSE of -inf. No gradient is recorded.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from kvgrove.plan, got {type(plan).__name__}")
    q_heads, kv_heads, head_dim, block_size = plan._geometry
    check_tensor("q", q, (plan._rows, q_heads, head_dim), FLOAT_DTYPES)
    device, dtypes = q.device, (q.dtype,)
    if device not in plan._devices:
        raise ValueError(f"q must be on the plan's device, {plan._devices[0]}, got {device}")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, ("blocks", block_size, kv_heads, head_dim), dtypes, device)
        if plan._max_block >= cache.shape[0]:
            raise ValueError(
                f"the plan's block_table uses block id {plan._max_block}, "
                f"but {name} has only {cache.shape[0]} blocks"
            )
    scale = head_dim**-0.5 if scale is None else check_float("scale", scale)
    if scale and not 1e-30 <= abs(scale) <= 1e30:
        raise ValueError(f"scale must be 0, or between 1e-30 and 1e30 in size, got {scale}")
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    else:
        check_tensor("out", out, q.shape, dtypes, device)
        check_writable("out", out)

    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    _backend(uses_triton(device)).attend(q, k_cache, v_cache, plan, scale, out, lse)
    return out if lse is None else (out, lse)


def merge_states(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combine attention over two separate sets of keys into attention over both.

    Args:
        out_a, out_b: [rows, heads, head_dim], of one dtype.
        lse_a, lse_b: float32 [rows, heads], natural log. Where one is infinite, of either sign,
            that result is taken as empty, whatever its output holds.

    Returns a new output and LSE. Two empty results give 0 and -inf.
    """
    check_tensor("out_a", out_a, ("rows", "heads", "head_dim"), FLOAT_DTYPES)
    device = out_a.device
    check_tensor("out_b", out_b, out_a.shape, (out_a.dtype,), device)
    check_tensor("lse_a", lse_a, out_a.shape[:2], (torch.float32,), device)
    check_tensor("lse_b", lse_b, out_a.shape[:2], (torch.float32,), device)

    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    _backend(uses_triton(device)).merge(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


@functools.cache
def _backend(triton: bool) -> ModuleType:
    """Imported on first use, so that the twin works where Triton is not installed."""
    return import_module("kvgrove.attn.launch" if triton else "kvgrove.attn.twin")
