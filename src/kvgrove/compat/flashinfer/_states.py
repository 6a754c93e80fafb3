"""Merging attention states. A state is an output `v` and its log-sum-exp `s`, in base 2."""

import math

import torch
from torch import Tensor

from kvgrove.attn import ops
from kvgrove.runtime.autograd import needs_grad, overwrite, refuse_backward
from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor, check_writable

LOG2_E = 1 / math.log(2)
_LN_2 = math.log(2)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """The state over both sets of keys. Each v is [tokens, heads, dim], each s [tokens, heads]."""
    return _merge(v_a=v_a, s_a=s_a, v_b=v_b, s_b=s_b)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merge the other state into `v` and `s`, but for the tokens where `mask` is False."""
    new_v, new_s = _merge(v=v, s=s, v_other=v_other, s_other=s_other)
    check_writable("v", v)
    check_writable("s", s)
    if mask is not None:
        check_tensor("mask", mask, v.shape[:1], (torch.bool,), v.device)
        new_v, new_s = new_v.where(mask[:, None, None], v), new_s.where(mask[:, None], s)
    for tensor, new in ((v, new_v), (s, new_s)):
        (overwrite if needs_grad(tensor, new) else Tensor.copy_)(tensor, new)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merge along axis 1 of `v`, [tokens, states, heads, dim], and `s`, [tokens, states, heads]."""
    check_tensor("v", v, ("tokens", "states", "heads", "dim"), FLOAT_DTYPES)
    check_tensor("s", s, v.shape[:3], FLOAT_DTYPES, v.device)
    with torch.no_grad():
        empty = s.isinf()
        natural = (s.float() * _LN_2).masked_fill_(empty, -math.inf)
        weighted = (natural.softmax(1)[..., None] * v).masked_fill_(empty[..., None], 0)
        merged = weighted.sum(1).to(v.dtype), natural.logsumexp(1).mul_(LOG2_E)
    refuse_backward("merge_states", (v, s), merged)
    return merged


def store_lse(natural: Tensor, factor: float, lse: Tensor) -> None:
    """Fill `lse` with `natural * factor`, in one launch unless autograd has to follow."""
    if needs_grad(natural, lse):
        overwrite(lse, natural * factor)
    else:
        torch.mul(natural, factor, out=lse)


def _merge(**named: Tensor) -> tuple[Tensor, Tensor]:
    names, (v_a, s_a, v_b, s_b) = list(named), named.values()
    check_tensor(names[0], v_a, ("tokens", "heads", "dim"), FLOAT_DTYPES)
    check_tensor(names[1], s_a, v_a.shape[:2], FLOAT_DTYPES, v_a.device)
    check_tensor(names[2], v_b, v_a.shape, (v_a.dtype,), v_a.device)
    check_tensor(names[3], s_b, v_a.shape[:2], FLOAT_DTYPES, v_a.device)
    v, natural = ops.merge_states(v_a, s_a.float() * _LN_2, v_b, s_b.float() * _LN_2)
    return v, natural.mul_(LOG2_E)
