"""Checks the arguments of `attention` and `mla_attention`, and puts both in one form."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgrove.attn.plan.limits import MAX_HEAD_DIM, MAX_LATENT_DIM, MAX_ROPE_DIM
from kvgrove.attn.plan.plan import PlanData
from kvgrove.cache import fp8
from kvgrove.runtime.checks import FLOAT_DTYPES, check_float, check_tensor, check_writable

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Scale(NamedTuple):
    """Of an FP8 cache: one number, or a tensor with one for all heads or for each."""

    tensor: Tensor | None = None
    number: float = 1.0
    stride: int = -1  # from one head's to the next, if there is a tensor


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor | None  # None for MLA, whose keys are its values
    q_pe: Tensor | None  # MLA's rotary parts
    k_pe: Tensor | None


class Call(NamedTuple):
    """`Operands`, then the rest."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    q_pe: Tensor | None
    k_pe: Tensor | None
    scale: float
    softcap: float  # 0 for none
    sinks: Tensor | None
    k_scale: Scale
    v_scale: Scale
    out: Tensor
    lse: Tensor | None


_UNSCALED = Scale()


def check_operands(plan: PlanData, q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Operands:
    _, kv_heads, head_dim, block_size = plan.spec.heads
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"the plan's head_dim is {head_dim}, but attention takes at most {MAX_HEAD_DIM}; "
            "mla_attention takes a latent cache"
        )
    _check_queries("q", q, plan, head_dim)
    _check_cache("k_cache", k_cache, plan, (block_size, kv_heads, head_dim), q)
    _check_cache("v_cache", v_cache, plan, (block_size, kv_heads, "v_dim"), q, k_cache)
    if not 1 <= v_cache.shape[3] <= MAX_HEAD_DIM:
        raise ValueError(
            f"v_cache's heads must be 1 to {MAX_HEAD_DIM} wide, got {v_cache.shape[3]}"
        )
    return Operands(q, k_cache, v_cache, None, None)


def check_mla_operands(
    plan: PlanData, q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor
) -> Operands:
    q_heads, kv_heads, head_dim, block_size = plan.spec.heads
    if kv_heads != 1:
        raise ValueError(f"mla_attention needs a plan with num_kv_heads=1, got {kv_heads}")
    _check_queries("q_nope", q_nope, plan, "latent")
    check_tensor("q_pe", q_pe, (len(q_nope), q_heads, "rope"), (q_nope.dtype,), q_nope.device)
    latent, rope = q_nope.shape[2], q_pe.shape[2]
    if not 1 <= latent <= MAX_LATENT_DIM or rope > MAX_ROPE_DIM:
        raise ValueError(
            f"q_nope must be 1 to {MAX_LATENT_DIM} wide and q_pe at most {MAX_ROPE_DIM}, "
            f"got {latent} and {rope}"
        )
    if latent + rope != head_dim:
        raise ValueError(
            f"the plan's head_dim must be that of q_nope and q_pe together, {latent + rope}, "
            f"got {head_dim}"
        )
    _check_cache("ckv_cache", ckv_cache, plan, (block_size, latent), q_nope)
    _check_cache("kpe_cache", kpe_cache, plan, (block_size, rope), q_nope, ckv_cache)
    rotary = (q_pe, kpe_cache.unsqueeze(2)) if rope else (None, None)
    return Operands(q_nope, ckv_cache.unsqueeze(2), None, *rotary)


def check_call(
    operands: Operands,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: fp8.Scale,
    v_scale: fp8.Scale,
    out: Tensor | None,
    lse: Tensor | None,
) -> Call:
    """Check the options, and make room for the output if none is given."""
    q, k, v, _, _ = operands
    (tokens, heads, head_dim), device = q.shape, q.device
    scale = head_dim**-0.5 if scale is None else check_float("scale", scale)
    if scale and not 1e-30 <= abs(scale) <= 1e30:
        raise ValueError(f"scale must be 0, or between 1e-30 and 1e30 in size, got {scale}")
    softcap = 0.0 if softcap is None else check_float("softcap", softcap)
    if softcap and not 1e-6 <= softcap <= 1e12:
        raise ValueError(f"softcap must be between 1e-6 and 1e12, or 0 for none, got {softcap}")
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), FLOAT_DTYPES, device)
        sinks = sinks.contiguous()
    scales = _check_scale("k_scale", k_scale, k), _check_scale("v_scale", v_scale, k)

    shape = (tokens, heads, head_dim if v is None else v.shape[3])
    if out is None:
        out = q.new_empty(shape)
    else:
        check_tensor("out", out, shape, (q.dtype,), device)
        check_writable("out", out)
    return Call(*operands, scale, softcap, sinks, *scales, out, lse)


def _check_queries(name: str, q: Tensor, plan: PlanData, width: int | str) -> None:
    least, most = plan.layout.least_tokens, plan.layout.most_tokens
    shape = (least if least == most else "tokens", plan.spec.heads.q_heads, width)
    check_tensor(name, q, shape, FLOAT_DTYPES)
    if not least <= q.shape[0] <= most:
        raise ValueError(f"{name} must have {least:,} to {most:,} tokens, got {q.shape[0]:,}")
    if q.device not in plan.devices:
        raise ValueError(f"{name} must be on the plan's device, {plan.devices[0]}, got {q.device}")


def _check_cache(
    name: str,
    cache: Tensor,
    plan: PlanData,
    block: tuple[int | str, ...],
    q: Tensor,
    like: Tensor | None = None,
) -> None:
    if getattr(cache, "dtype", None) == torch.uint8:
        raise TypeError(
            f"{name} holds bytes, which do not say their FP8 format; "
            f"pass {name}.view(torch.float8_e4m3fn), or float8_e5m2"
        )
    dtypes = (q.dtype, *FP8_DTYPES) if like is None else (like.dtype,)
    check_tensor(name, cache, ("blocks", *block), dtypes, q.device)
    if plan.layout.max_block >= cache.shape[0]:
        raise ValueError(
            f"the plan's block_table uses block id {plan.layout.max_block}, "
            f"but {name} has only {cache.shape[0]} blocks"
        )


def _check_scale(name: str, scale: fp8.Scale, cache: Tensor) -> Scale:
    if scale is None:
        return _UNSCALED
    if cache.itemsize > 1 and (isinstance(scale, Tensor) or scale != 1):
        raise ValueError(f"{name} is for FP8 caches, but this one is {cache.dtype}")
    tensor, number = fp8.check_scale(name, scale, cache.shape[2], cache.device)
    if tensor is None:
        return Scale(None, number)
    return Scale(tensor, number, tensor.stride(0) if tensor.numel() > 1 else 0)
