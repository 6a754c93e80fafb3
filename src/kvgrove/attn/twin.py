"""Attention and merging in plain PyTorch. The arguments are already checked.

It follows the same plan as the kernels, but masks nothing: each run of steps that the same rows
see is one dense product for just those rows.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from kvgrove.attn import schedule, tiles
from kvgrove.attn.native import Ints
from kvgrove.attn.plans import Plan

_RUN_ELEMENTS = 2**18  # of keys in one product, so that its operands stay in the processor's cache


@torch.no_grad()
def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    plan: Plan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    geometry, tables = plan._geometry, plan._tables
    host = tables.buffer.cpu()
    order = host[tables.rows_at : tables.merges_at].to(q.device, torch.int64)

    # Everything is [kv_heads, sorted rows x group, ...], so a run's rows are one slice.
    grouped = (len(q), geometry.kv_heads, geometry.group)
    queries = q[order].float().unflatten(1, grouped[1:]).transpose(0, 1).flatten(1, 2)
    acc = torch.zeros_like(queries)
    total = torch.zeros_like(queries[..., :1])
    peak = torch.full_like(total, torch.finfo(torch.float32).min)

    for start, stop, places in _runs(plan, host.numpy()):
        lanes = np.s_[:, start * geometry.group : stop * geometry.group]
        blocks, offsets = torch.from_numpy(places).to(q.device)
        keys = k_cache[blocks, offsets].float().permute(1, 2, 0)  # [kv_heads, dim, tokens]
        values = v_cache[blocks, offsets].float().transpose(0, 1)  # [kv_heads, tokens, dim]
        scores = (queries[lanes] @ keys).mul_(scale)
        new_peak = torch.maximum(peak[lanes], scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(new_peak).exp_(), (peak[lanes] - new_peak).exp_()
        total[lanes].mul_(decay).add_(weights.sum(-1, keepdim=True))
        acc[lanes].mul_(decay).add_(weights @ values)
        peak[lanes] = new_peak

    def by_row(lanes: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(lanes, 1, grouped[::2]).transpose(0, 1).flatten(1, 2)

    out[order] = by_row(acc / total.where(total != 0, 1)).to(out.dtype)
    if lse is not None:
        lse[order] = by_row(peak + total.log())[..., 0]


def _runs(plan: Plan, host: Ints) -> Iterator[tuple[int, int, Ints]]:
    """Sorted rows start:stop, and the (block, offset) [2, tokens] of tokens that they all see."""
    block_size, step_tokens = plan._geometry.block_size, plan._shape.step_tokens
    span_tokens = tiles.span_tokens(step_tokens, block_size)
    step_elements = step_tokens * plan._geometry.kv_heads * plan._geometry.head_dim
    most_steps = max(_RUN_ELEMENTS // step_elements, 1)
    items = host[: plan._tables.steps_at].reshape(-1, schedule.ITEM_WIDTH)
    all_steps = host[plan._tables.steps_at : plan._tables.rows_at]
    all_steps = all_steps.reshape(-1, tiles.step_width(step_tokens, block_size))
    for item in items.tolist():
        walk = np.arange(item[schedule.ITEM_STEPS]) * item[schedule.ITEM_DIRECTION]
        steps = all_steps[item[schedule.ITEM_FIRST_STEP] + walk].astype(np.int64)
        first, last, tokens = tiles.unpack_masks(steps[:, tiles.STEP_MASK])
        first, last = first + item[schedule.ITEM_TILE_ROW], last + item[schedule.ITEM_TILE_ROW]
        edges = np.flatnonzero((np.diff(first) != 0) | (np.diff(last) != 0)) + 1
        for run in np.split(np.arange(len(steps)), edges):
            for part in np.array_split(run, -(-len(run) // most_steps)):
                step, token = np.nonzero(np.arange(step_tokens) < tokens[part, None])
                step = part[step]
                blocks = steps[step, tiles.STEP_BLOCKS + token // span_tokens]
                offsets = (steps[step, tiles.STEP_POSITION] + token) % block_size
                yield first[run[0]], last[run[0]], np.stack([blocks, offsets])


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
