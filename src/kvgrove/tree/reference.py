"""Tree attention in plain PyTorch, a chunk of queries at a time, in at least float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvgrove.tree.arguments import TreeArgs
from kvgrove.tree.layout import ENDS, POSITIONS

_CHUNK = 128


def forward(args: TreeArgs, out: Tensor, lse: Tensor) -> None:
    """Fill `out` [T, heads, value dim] and `lse` [heads, T or more]."""
    for queries, keys, visible in _chunks(args):
        q, k, v = _operands(args, queries, keys, lse.dtype)
        logits = _logits(args, q, k).masked_fill_(~visible, -torch.inf)
        total = logits.logsumexp(3)
        if args.sinks is not None:
            total = total.logaddexp(args.sinks.to(total.dtype).view(len(k), -1, 1))
        probs = logits.sub_(total[..., None]).exp_()
        out[queries] = torch.einsum("hgqk,hkd->qhgd", probs, v).flatten(1, 2)
        lse[:, queries] = total.flatten(0, 1)


def backward(
    args: TreeArgs, out: Tensor, lse: Tensor, d_out: Tensor, delta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. Fills `delta`, like `lse`, with each `out` dot `d_out`."""
    dq = args.q.new_empty(args.q.shape)
    dk, dv = (lse.new_zeros(each.shape) for each in (args.k, args.v))
    for queries, keys, visible in _chunks(args):
        q, k, v = _operands(args, queries, keys, lse.dtype)
        logits, d_o = _logits(args, q, k), _by_kv_head(d_out[queries].to(q.dtype), len(k))
        probs = (logits - lse[:, queries].view(*q.shape[:3], 1)).exp_().masked_fill_(~visible, 0)
        d_probs = torch.einsum("hgqd,hkd->hgqk", d_o, v)
        mean = (probs * d_probs).sum(3, keepdim=True)  # as `out` gives it, before its rounding
        d_scores = d_probs.sub_(mean).mul_(probs).mul_(args.scale)
        if args.softcap is not None:
            d_scores *= 1 - (logits / args.softcap).square()
        delta[:, queries] = mean.flatten(0, 1)[..., 0]
        dq[queries] = torch.einsum("hgqk,hkd->qhgd", d_scores, k).flatten(1, 2)
        dk.index_add_(0, keys, torch.einsum("hgqk,hgqd->khd", d_scores, q))
        dv.index_add_(0, keys, torch.einsum("hgqk,hgqd->khd", probs, d_o))
    return dq, dk.to(dq.dtype), dv.to(dq.dtype)


def _chunks(args: TreeArgs) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some queries, the keys that any of them sees, and which sees which: [queries, keys]."""
    ends, positions = args.links[ENDS], args.links[POSITIONS]
    for start in range(0, len(ends), _CHUNK):
        queries = slice(start, min(start + _CHUNK, len(ends)))
        is_seen = ends[: queries.stop] > start
        if args.window is not None:
            is_seen &= positions[queries].min() - positions[: queries.stop] < args.window
        keys = is_seen.nonzero()[:, 0]
        query = torch.arange(start, queries.stop, device=keys.device)[:, None]
        visible = (keys <= query) & (query < ends[keys])
        if args.window is not None:
            visible &= positions[query] - positions[keys] < args.window
        yield queries, keys, visible


def _operands(
    args: TreeArgs, queries: slice, keys: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """q [KV heads, group, queries, dim], and k and v [KV heads, keys, dim]."""
    k, v = (each[keys].to(dtype).transpose(0, 1) for each in (args.k, args.v))
    return _by_kv_head(args.q[queries].to(dtype), len(k)), k, v


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    return torch.unflatten(x.transpose(0, 1), 0, (kv_heads, -1))


def _logits(args: TreeArgs, q: Tensor, k: Tensor) -> Tensor:
    scores = torch.einsum("hgqd,hkd->hgqk", q, k).mul_(args.scale)
    return scores if args.softcap is None else scores.div_(args.softcap).tanh_().mul_(args.softcap)
