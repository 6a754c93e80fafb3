"""`attention`, `mla_attention` and `merge_states`."""

from typing import Literal, overload

from torch import Tensor

from kvgrove.attn import dispatch
from kvgrove.attn.backends.base import AttentionArgs
from kvgrove.attn.plan.plan import Plan
from kvgrove.cache.fp8 import Fp8Scale


@overload
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
    out: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
    out: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each query to the tokens of its row in the cache.

    Args:
        q: [tokens, q_heads, head_dim]: each row's queries, in the order of the block table;
            float16, bfloat16 or float32.
        k_cache, v_cache: [blocks, block_size, kv_heads, dim], of q's dtype or FP8, with any
            strides. V's dim may differ from K's, and is the output's.
        plan: from `kvgrove.plan` or a `Planner`.
        scale: multiplies the logits. By default 1 / sqrt(head_dim).
        softcap: turns each logit x into softcap * tanh(x / softcap).
        sinks: [q_heads]: one more logit for each head, which takes weight and gives no value.
        k_scale, v_scale: what an FP8 cache's contents are multiplied by: a number, or a float32
            tensor with one for all KV heads or for each.
        out: where to write the output, with any strides.
        return_lse: also return the logits' log-sum-exp: float32 [tokens, q_heads], natural log.

    A query with no keys gives an output of 0 and an LSE of -inf or its sink.
    There is no gradient: a backward pass through the result raises.
    """
    args = AttentionArgs(
        q, k_cache, v_cache, scale, softcap, sinks, k_scale, v_scale, out, bool(return_lse)
    )
    return dispatch.attend(args, plan)


@overload
def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    plan: Plan,
    scale: float,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Fp8Scale = None,
    out: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    plan: Plan,
    scale: float,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Fp8Scale = None,
    out: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    plan: Plan,
    scale: float,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Fp8Scale = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Multi-head latent attention: logits are q_nope . ckv + q_pe . kpe, and values are ckv.

    Args:
        q_nope, q_pe: [tokens, heads, latent] and [tokens, heads, rope].
        ckv_cache, kpe_cache: [blocks, block_size, latent] and [blocks, block_size, rope]: two
            tensors, or two views of one.
        plan: made with num_kv_heads=1 and head_dim=latent + rope.
        scale: multiplies the logits. It follows from the model's expanded heads, so has no default.
        k_scale: of both caches, if they are FP8.

    The output is [tokens, heads, latent]. The rest is as for `attention`.
    """
    if scale is None:
        raise TypeError("scale must be a number: mla_attention has no default for it")
    options = (scale, softcap, sinks, k_scale, k_scale, out, bool(return_lse))
    args = AttentionArgs(q_nope, ckv_cache, None, *options, mla=True, q_pe=q_pe, k_pe=kpe_cache)
    return dispatch.attend(args, plan)


def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Combine attention over two separate sets of keys into attention over both.

    Args:
        out_a, out_b: [tokens, heads, head_dim], of one dtype.
        lse_a, lse_b: float32 [tokens, heads], natural log. Where one is infinite, of either sign,
            that result is taken as empty, whatever its output holds.

    Returns a new output and LSE. Two empty results give 0 and -inf.
    """
    return dispatch.merge(out_a, lse_a, out_b, lse_b)
