"""The reference backend: attention and merging in plain PyTorch, on any device.

It follows the same plan as the kernels: each run of KV tiles that the same queries see is one
dense attention for just those queries, masked only where a window or causality cuts through it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgrove.attn.backends.base import AttentionArgs, Launch, State
from kvgrove.attn.plan import tables
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, TileConfig
from kvgrove.cache.fp8 import as_bytes
from kvgrove.runtime.gpu import Gpu
from kvgrove.runtime.internals import flash_attention_on_cpu
from kvgrove.runtime.numba_jit import Ints

_RUN_ELEMENTS = 2**19  # of keys in one run, so that they stay in the processor's cache
_NO_KEYS = -1e300  # an LSE that can be subtracted from -inf, and that is -inf as float32


class Run(NamedTuple):
    """Consecutive tokens that the rows of the sorted queries start:stop all have."""

    start: int
    stop: int
    blocks: Ints
    position: int  # of the first token
    tokens: int

    def gather(self, cache: Tensor, scale: Tensor | float | None) -> Tensor:
        """Its keys or values, as float32 [1, kv_heads, tokens, dim]."""
        if len(self.blocks) == 1:
            held = cache[self.blocks[0]]
        else:
            ids = torch.as_tensor(self.blocks, device=cache.device)
            held = as_bytes(cache).index_select(0, ids).view(cache.dtype)
        offset = self.position % cache.shape[1]
        tokens = held.flatten(0, -3)[None, offset : offset + self.tokens].float().contiguous()
        if cache.itemsize == 1 and scale is not None:
            tokens *= scale.reshape(-1, 1) if isinstance(scale, Tensor) else scale
        return tokens.transpose(1, 2)


def tile_configs(heads: HeadShape, options: PlanOptions, gpu: Gpu | None) -> tuple[TileConfig, ...]:
    """Short KV tiles share the most. In deterministic mode, each is a product of its own."""
    return (TileConfig(block_m=1024, block_n=64 if options.deterministic else 16),)


def supports(args: AttentionArgs, plan: PlanData) -> bool:
    return True


def prepare(args: AttentionArgs, plan: PlanData) -> Launch:
    scale, softcap = args.scale, args.softcap
    return lambda args, *rest: _attend(args._replace(scale=scale, softcap=softcap), *rest)


@torch.no_grad()
def _attend(args: AttentionArgs, plan: PlanData, out: Tensor, lse: Tensor | None) -> None:
    heads, options, _ = plan.spec
    kv_heads, group, device = heads.kv_heads, heads.group, args.q.device
    host = tables.view_tables(plan.buffer.cpu().numpy(), plan.layout, plan.spec.kv_tile_width)
    listed = host.queries[: host.header[tables.HEADER_TOKENS]]
    order = torch.as_tensor(listed[:, tables.QUERY_TOKEN], dtype=torch.int64, device=device)
    q = args.q if args.q_pe is None else torch.cat([args.q, args.q_pe], 2)

    # These are [1, kv_heads, sorted queries x group, ...], so that a run's queries are one slice.
    by_head = q.index_select(0, order).unflatten(1, (kv_heads, group)).transpose(0, 1)
    queries = by_head.contiguous().flatten(1, 2)[None].float()
    outs = queries.new_zeros(*queries.shape[:3], args.v_dim)
    lses = torch.full_like(queries[..., 0], _NO_KEYS, dtype=torch.float64)
    if args.sinks is not None:
        sinks = args.sinks.double().clamp(min=_NO_KEYS).view(kv_heads, group)
        lses[0] = sinks.repeat(1, len(order))

    def add(start: int, stop: int, result: tuple[Tensor, ...]) -> None:
        (out, lse), vectors = result, (2, start * group, (stop - start) * group)
        so_far = lses.narrow(*vectors)
        outs.narrow(*vectors).lerp_(out, (lse - so_far).sigmoid_().float().unsqueeze_(3))
        so_far.copy_(torch.logaddexp(so_far, lse))

    caches = args.caches
    for run in runs(plan, host):
        held = [*map(run.gather, caches, (args.k_scale, args.v_scale))]
        keys, values = held[0], held[0 if args.mla else 1]
        if args.k_pe is not None:
            keys = torch.cat(held, 3)
        seen = (listed[run.start : run.stop, tables.QUERY_START :] - run.position).clip(
            0, run.tokens
        )
        if not options.deterministic:
            hidden = _hidden_keys(seen, run.tokens, group, device)
            vectors = queries[:, :, run.start * group : run.stop * group]
            result = _dense(vectors, keys, values, hidden, args)
            if hidden is None or result[0].sum().isfinite():
                add(run.start, run.stop, result)
                continue
        # Alone, a query meets no NaN that it should not, and no product whose shape others chose.
        for query, (first, last) in enumerate(seen.tolist(), run.start):
            if first < last:
                own = queries[:, :, query * group : (query + 1) * group]
                k, v = (_fresh(each[:, :, first:last]) for each in (keys, values))
                add(query, query + 1, _dense(_fresh(own), k, v, None, args))

    no_keys = -math.inf if args.sinks is None else args.sinks
    for target, sorted_, spare in ((out, outs, 0), (lse, lses, no_keys)):
        if target is not None:
            by_token = sorted_[0].to(target.dtype).unflatten(1, (len(order), group)).transpose(0, 1)
            target.index_copy_(0, order, by_token.flatten(1, 2))
            target[len(order) :] = spare


def _fresh(tensor: Tensor) -> Tensor:
    """A dense copy, whose alignment and strides say nothing of where it came from."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _hidden_keys(seen: Ints, tokens: int, group: int, device: torch.device) -> Tensor | None:
    """Which keys each query vector does not see, given each query's range. None if all see all."""
    if (seen == (0, tokens)).all():
        return None
    token = np.arange(tokens)
    hidden = (token < seen[:, :1]) | (token >= seen[:, 1:])
    return torch.as_tensor(hidden.repeat(group, 0), device=device)


def _dense(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    hidden: Tensor | None,
    args: AttentionArgs,
) -> tuple[Tensor, ...]:
    """The output [1, heads, n, dim] and LSE [1, heads, n] of attention over contiguous keys."""
    plain = not args.softcap and keys.shape == values.shape
    if plain and queries.is_cpu and flash_attention_on_cpu is not None:
        bias = None if hidden is None else torch.where(hidden, -math.inf, 0.0).float()
        out, lse = flash_attention_on_cpu(queries, keys, values, attn_mask=bias, scale=args.scale)
        if lse.all():  # it answers 0 where the logits are all -inf, or all NaN
            return out, lse
    with torch.autocast(queries.device.type, enabled=False):
        scores = queries @ keys.mT * args.scale
        if args.softcap:
            scores.div_(args.softcap).tanh_().mul_(args.softcap)
        if hidden is not None:
            scores.masked_fill_(hidden, -math.inf)
        lse = scores.logsumexp(-1)
        return scores.softmax(-1).masked_fill_(lse[..., None] == -math.inf, 0) @ values, lse


def runs(plan: PlanData, host: tables.Tables) -> Iterator[Run]:
    """The work of `plan`, whose tables are `host`, in the order of its KV tiles."""
    (_, kv_heads, head_dim, block_size), options, config = plan.spec
    block_n, fragment_tokens = config.block_n, tables.fragment_tokens(config.block_n, block_size)
    most_kv_tiles = max(_RUN_ELEMENTS // (block_n * kv_heads * head_dim), 1)
    most_kv_tiles = 1 if options.deterministic else most_kv_tiles
    items = host.items[: plan.layout.workers].tolist()
    for item in items:
        if item[tables.ITEM_NEXT] >= 0:
            items.append(host.items[item[tables.ITEM_NEXT]].tolist())

    for item in sorted(item for item in items if item[tables.ITEM_KV_TILES]):
        walk = np.arange(item[tables.ITEM_KV_TILES]) * item[tables.ITEM_DIRECTION]
        kv_tiles = host.kv_tiles[np.sort(item[tables.ITEM_FIRST_KV_TILE] + walk)]
        first, last, tokens, skip = tables.unpack_masks(kv_tiles[:, tables.KV_TILE_MASK])
        positions, query = kv_tiles[:, tables.KV_TILE_POSITION], item[tables.ITEM_QUERY]
        start, stop = query + first, query + last.clip(0, item[tables.ITEM_STOP])
        changes = np.diff(start) | np.diff(stop) | (np.diff(positions) - block_n)
        for begin, end in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(kv_tiles)]):
            for at in range(begin, end, most_kv_tiles):
                part = slice(at, min(at + most_kv_tiles, end))
                position, count = int(positions[at] + skip[at]), int(tokens[part].sum() - skip[at])
                entries = skip[at] + np.arange(-(position % block_size), count, block_size).clip(0)
                blocks = kv_tiles[part, tables.KV_TILE_BLOCKS :].ravel()[entries // fragment_tokens]
                yield Run(int(start[at]), int(stop[at]), blocks, position, count)


@torch.no_grad()
def merge_states(a: State, b: State, merged: State) -> None:
    (out_a, lse_a), (out_b, lse_b), (out, lse) = a, b, merged
    lses = torch.stack([lse_a, lse_b])
    empty = lses.isinf()
    lses.masked_fill_(empty, -math.inf)
    torch.logsumexp(lses, 0, out=lse)
    weighted = lses.softmax(0)[..., None] * torch.stack([out_a, out_b])
    out.copy_(weighted.masked_fill_(empty[..., None], 0).sum(0))
