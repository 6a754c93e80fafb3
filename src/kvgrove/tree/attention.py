"""`tree_attention`: its checks, and its registration with autograd and `torch.compile`."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import FLOAT_DTYPES, check_float, check_int, check_tensor
from kvgrove.runtime.gpu import describe_gpu
from kvgrove.tree import reference
from kvgrove.tree.arguments import LSE_ALIGNMENT, TreeArgs
from kvgrove.tree.packing import PrefixTree

_DTYPES = (*FLOAT_DTYPES, torch.float64)
_WIDEST_HEAD = 1024  # bytes, in the kernels


def tree_attention(
    q: Tensor,  # [T, heads, dim]
    k: Tensor,  # [T, KV heads, dim]
    v: Tensor,  # [T, KV heads, value dim]
    tree: PrefixTree,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:
    """Causal attention in which a token sees itself and its ancestors: [T, heads, value dim].

    It is differentiable in q, k, v and sinks. The options are those of `attention`: a query sees
    the last `window` tokens of its path, logits are `softcap * tanh(scale * q.k / softcap)`, and a
    sink is one more logit whose value is 0.
    """
    if not isinstance(tree, PrefixTree):
        raise TypeError(f"tree must come from pack_tree, got {type(tree).__name__}")
    device = tree.links.device
    q, k, v = (_as_autocast_would(each) for each in (q, k, v))
    check_tensor("q", q, (tree.links.shape[1], "heads", "dim"), _DTYPES, device)
    tokens, heads, dim = q.shape
    check_tensor("k", k, (tokens, "KV heads", dim), [q.dtype], device)
    check_tensor("v", v, (tokens, k.shape[1], "value dim"), [q.dtype], device)
    if not heads or not k.shape[1] or heads % k.shape[1]:
        raise ValueError(f"q's heads must be a multiple of k's, got {heads} and {k.shape[1]}")
    if not dim or not v.shape[2]:
        raise ValueError(f"heads must not be empty, got sizes of {dim} and {v.shape[2]}")
    if sinks is not None:
        check_tensor("sinks", sinks, (heads,), _DTYPES, device)
    for name, each in {"q": q, "k": k, "v": v, "sinks": sinks}.items():
        if each is not None and unpack_dual(each).tangent is not None:  # which an op would drop
            raise NotImplementedError(
                f"tree_attention has no forward-mode derivative, but {name} has a tangent"
            )
    if window is not None:
        window = min(check_int("window", window, 1), 2**30)
    if softcap is not None and (softcap := check_float("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be above 0, got {softcap}")
    scale = dim**-0.5 if scale is None else check_float("scale", scale)
    out: Tensor = _forward(q, k, v, sinks, tree.links, scale, window, softcap)[0]
    return out


def _as_autocast_would(x: Tensor) -> Tensor:
    is_cast = isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES
    if is_cast and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _backend(q: Tensor, v: Tensor) -> ModuleType:
    fits = q.dtype in FLOAT_DTYPES and max(q.shape[2], v.shape[2]) * q.itemsize <= _WIDEST_HEAD
    if len(q) and fits and uses_triton(q.device) and describe_gpu(q.device).capability >= 80:
        return import_module("kvgrove.tree.launch")
    return reference


@torch.library.custom_op("kvgrove::tree_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    links: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _empty_results(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        k, v = _move_nonfinite_to_k(k, v)
        _backend(q, v).forward(TreeArgs(q, k, v, sinks, links, scale, window, softcap), out, lse)
    return out, lse


def _move_nonfinite_to_k(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A mask stops a NaN in K. One in V would reach a whole tile of queries, as 0 x NaN is NaN."""
    largest = torch.linalg.vector_norm(v, torch.inf, dim=2, keepdim=True)
    return k + 0 * largest, v.nan_to_num(0, 0, 0)


@_forward.register_fake
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = q.shape[:2]
    aligned = (tokens + LSE_ALIGNMENT - 1) // LSE_ALIGNMENT * LSE_ALIGNMENT
    lse = q.new_zeros(heads, aligned, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(tokens, heads, v.shape[2]), lse


@torch.library.custom_op("kvgrove::tree_attention_backward", mutates_args=())
def _backward(
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    links: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    args, delta = TreeArgs(q, k, v, None, links, scale, window, softcap), torch.zeros_like(lse)
    with torch.autocast(q.device.type, enabled=False):
        dq, dk, dv = _backend(q, v).backward(args, out, lse, d_out, delta)
    return dq, dk, dv, delta


@_backward.register_fake
def _empty_gradients(out: Tensor, lse: Tensor, d_out: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return *(each.new_empty(each.shape) for each in inputs[:3]), torch.empty_like(lse)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, links, out, lse = ctx.saved_tensors
    dq, dk, dv, delta = _backward(out, lse, d_out, q, k, v, links, *ctx.options)
    d_sinks = None
    if sinks is not None:  # like any logit's, with a value of 0
        probs = (sinks[:, None] - lse[:, : q.shape[0]]).exp()
        d_sinks = -(probs * delta[:, : q.shape[0]]).sum(1).to(sinks.dtype)
    return dq, dk, dv, d_sinks, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
