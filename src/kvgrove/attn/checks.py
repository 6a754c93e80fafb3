"""Checks the arguments of `attention` and `mla_attention`."""

from typing import Any

import torch
from torch import Tensor

from kvgrove.attn.backends.base import AttentionArgs
from kvgrove.attn.plan.limits import MAX_HEAD_DIM, MAX_LATENT_DIM, MAX_ROPE_DIM, widest_values
from kvgrove.attn.plan.plan import PlanData
from kvgrove.cache import fp8
from kvgrove.runtime.checks import (
    FLOAT_DTYPES,
    check_float,
    check_tensor,
    check_writable,
    shares_memory,
)

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_args(args: AttentionArgs, plan: PlanData) -> AttentionArgs:
    """The same call as backends take it: with no defaults left open, and no odd cases."""
    (_check_mla_tensors if args.mla else _check_tensors)(args, plan)
    q, q_pe, k_pe, sinks = args.q, args.q_pe, args.k_pe, args.sinks
    (tokens, heads, head_dim), device = q.shape, q.device
    scale = head_dim**-0.5 if args.scale is None else check_float("scale", args.scale)
    if scale and not 1e-30 <= abs(scale) <= 1e30:
        raise ValueError(f"scale must be 0, or between 1e-30 and 1e30 in size, got {scale}")
    softcap = 0.0 if args.softcap is None else check_float("softcap", args.softcap)
    if softcap and not 1e-6 <= softcap <= 1e12:
        raise ValueError(f"softcap must be between 1e-6 and 1e12, or 0 for none, got {softcap}")
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), FLOAT_DTYPES, device)
        sinks = sinks.contiguous()
    k_scale = _check_scale("k_scale", args.k_scale, args.k, plan)
    v_scale = _check_scale("v_scale", args.v_scale, args.k, plan)
    if args.out is not None:
        check_tensor("out", args.out, (tokens, heads, args.v_dim), (q.dtype,), device)
        check_writable("out", args.out)

    if args.mla and not q_pe.shape[2]:
        q_pe = k_pe = None
    if scale <= 0:  # the kernels scale a query's maximum after finding it
        sign, scale = (-1, -scale) if scale else (0, 1.0)
        q, q_pe = q * sign, None if q_pe is None else q_pe * sign
    numbers = {"scale": scale, "softcap": softcap, "k_scale": k_scale, "v_scale": v_scale}
    return args._replace(q=q, q_pe=q_pe, k_pe=k_pe, sinks=sinks, **numbers)


def check_out_is_apart(out: Tensor, args: AttentionArgs) -> None:
    if any(shares_memory(out, cache) for cache in args.caches):
        raise ValueError("out must not overlap the caches, which are read while it is written")


def _check_tensors(args: AttentionArgs, plan: PlanData) -> None:
    _, kv_heads, head_dim, block_size = plan.spec.heads
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"the plan's head_dim is {head_dim}, but attention takes at most {MAX_HEAD_DIM}; "
            "mla_attention takes a latent cache"
        )
    _check_queries("q", args.q, plan, head_dim)
    _check_cache("k_cache", args.k, plan, (block_size, kv_heads, head_dim), args.q)
    _check_cache("v_cache", args.v, plan, (block_size, kv_heads, "v_dim"), args.q, args.k)
    if not 1 <= args.v_dim <= (widest := widest_values(head_dim)):
        raise ValueError(
            f"v_cache's heads must be 1 to {widest} wide beside keys of {head_dim}, "
            f"got {args.v_dim}"
        )


def _check_mla_tensors(args: AttentionArgs, plan: PlanData) -> None:
    (q_heads, kv_heads, head_dim, block_size), q = plan.spec.heads, args.q
    if kv_heads != 1:
        raise ValueError(f"mla_attention needs a plan with num_kv_heads=1, got {kv_heads}")
    _check_queries("q_nope", q, plan, "latent")
    check_tensor("q_pe", args.q_pe, (len(q), q_heads, "rope"), (q.dtype,), q.device)
    latent, rope = q.shape[2], args.q_pe.shape[2]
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
    _check_cache("ckv_cache", args.k, plan, (block_size, latent), q)
    _check_cache("kpe_cache", args.k_pe, plan, (block_size, rope), q, args.k)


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


def _check_scale(name: str, scale: fp8.Fp8Scale, cache: Tensor, plan: PlanData) -> Any:
    if scale is None:
        return 1.0
    if cache.itemsize > 1 and (isinstance(scale, Tensor) or scale != 1):
        raise ValueError(f"{name} is for FP8 caches, but this one is {cache.dtype}")
    tensor, number = fp8.check_scale(name, scale, plan.spec.heads.kv_heads, cache.device)
    return number if tensor is None else tensor
