"""Attention and merging in plain PyTorch. The arguments are already checked.

It follows the same plan as the kernels, but masks nothing: each run of steps that the same rows
see is one dense attention for just those rows.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from kvgrove.attn import schedule, tiles
from kvgrove.attn.native import Ints
from kvgrove.attn.plans import Plan

_RUN_ELEMENTS = 2**19  # of keys in one run, so that they stay in the processor's cache
_NO_KEYS = -1e300  # an LSE that can be subtracted from -inf, and that is -inf as float32
# What is behind scaled_dot_product_attention. Unlike that, it also returns the LSE.
_fused_on_cpu = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


class Run(NamedTuple):
    """Consecutive tokens that the sorted rows start:stop all see."""

    start: int
    stop: int
    blocks: Ints
    offset: int  # of the first token, in the first block
    tokens: int

    def gather(self, cache: torch.Tensor) -> torch.Tensor:
        """Its keys or values, as float32 [1, kv_heads, tokens, dim]."""
        if len(self.blocks) == 1:
            held = cache[self.blocks[0]]
        else:
            held = cache.index_select(0, torch.as_tensor(self.blocks, device=cache.device))
        tokens = held.flatten(0, -3)[None, self.offset : self.offset + self.tokens]
        return tokens.float().contiguous().transpose(1, 2)


@torch.inference_mode()
def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    plan: Plan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    kv_heads, group, tables = plan._geometry.kv_heads, plan._geometry.group, plan._tables
    host = tables.buffer.cpu()
    order = host[tables.rows_at : tables.merges_at].to(q.device, torch.int64)

    # These are [1, kv_heads, sorted rows x group, ...], so that a run's rows are one slice.
    by_head = q.index_select(0, order).unflatten(1, (kv_heads, group)).transpose(0, 1)
    queries = by_head.contiguous().flatten(1, 2)[None].float()
    outs = torch.zeros_like(queries)
    lses = torch.full_like(queries[..., 0], _NO_KEYS, dtype=torch.float64)
    for run in runs(plan, host.numpy()):
        lanes = (2, run.start * group, (run.stop - run.start) * group)
        keys, values, so_far = run.gather(k_cache), run.gather(v_cache), lses.narrow(*lanes)
        run_out, run_lse = _dense(queries.narrow(*lanes), keys, values, scale)
        outs.narrow(*lanes).lerp_(run_out, (run_lse - so_far).sigmoid_().float().unsqueeze_(3))
        so_far.copy_(torch.logaddexp(so_far, run_lse))

    for target, result in ((out, outs), (lse, lses)):
        if target is not None:
            by_row = result[0].to(target.dtype).unflatten(1, (len(q), group)).transpose(0, 1)
            target.index_copy_(0, order, by_row.flatten(1, 2))


def _dense(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> tuple[torch.Tensor, ...]:
    """The output [1, heads, n, dim] and LSE [1, heads, n] of attention with no mask."""
    if queries.is_cpu and _fused_on_cpu is not None and scale > 0:
        out, lse = _fused_on_cpu(queries, keys, values, scale=scale)
        if lse.all():  # it answers 0 where the logits are all -inf, or all NaN
            return out, lse
    with torch.autocast(queries.device.type, enabled=False):
        scores = queries @ keys.mT * scale
        lse = scores.logsumexp(-1)
        return scores.softmax(-1).masked_fill_(lse[..., None] == -math.inf, 0) @ values, lse


def runs(plan: Plan, host: Ints) -> Iterator[Run]:
    """The work of `plan`, whose buffer is `host`."""
    (_, kv_heads, head_dim, block_size), step_tokens = plan._geometry, plan._shape.step_tokens
    most_steps = max(_RUN_ELEMENTS // (step_tokens * kv_heads * head_dim), 1)
    span_tokens = tiles.span_tokens(step_tokens, block_size)
    all_steps = host[plan._tables.steps_at : plan._tables.rows_at]
    all_steps = all_steps.reshape(-1, tiles.step_width(step_tokens, block_size))

    for item in host[: plan._tables.steps_at].reshape(-1, schedule.ITEM_WIDTH).tolist():
        walk = np.arange(item[schedule.ITEM_STEPS]) * item[schedule.ITEM_DIRECTION]
        steps = all_steps[np.sort(item[schedule.ITEM_FIRST_STEP] + walk)]
        first, last, tokens = tiles.unpack_masks(steps[:, tiles.STEP_MASK])
        start, stop = first + item[schedule.ITEM_TILE_ROW], last + item[schedule.ITEM_TILE_ROW]
        changes = np.flatnonzero(np.diff(start) | np.diff(stop)) + 1
        for begin, end in pairwise([0, *changes.tolist(), len(steps)]):
            for at in range(begin, end, most_steps):
                part = slice(at, min(at + most_steps, end))
                offset, count = steps[at, tiles.STEP_POSITION] % block_size, tokens[part].sum()
                block_starts = np.arange(-offset, count, block_size).clip(0)
                blocks = steps[part, tiles.STEP_BLOCKS :].ravel()[block_starts // span_tokens]
                yield Run(int(start[at]), int(stop[at]), blocks, int(offset), int(count))


@torch.no_grad()
def merge(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    lses = torch.stack([lse_a, lse_b])
    empty = lses.isinf()
    lses.masked_fill_(empty, -math.inf)
    torch.logsumexp(lses, 0, out=lse)
    weighted = lses.softmax(0)[..., None] * torch.stack([out_a, out_b])
    out.copy_(weighted.masked_fill_(empty[..., None], 0).sum(0))
