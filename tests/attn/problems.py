"""Small attention problems, in which everything that must not be read is poisoned."""

import random
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.attn import planner
from kvgrove.attn.planning import cost
from kvgrove.attn.planning.host import build
from kvgrove.bench.reference import exact_attention, gather_and_sdpa, relative_error
from kvgrove.workloads.batches import tree_batch


@dataclass
class Problem:
    table: np.ndarray
    lengths: np.ndarray
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def plan(self, **options):
        _, block_size, kv_heads, head_dim = self.k.shape
        arguments = {
            "block_table": self.table,
            "seq_lens": self.lengths,
            "num_q_heads": self.q.shape[1],
            "num_kv_heads": kv_heads,
            "head_dim": head_dim,
            "block_size": block_size,
            "device": self.q.device,
        }
        return kg.plan(**arguments | options)

    def run(self, plan=None, **options):
        return kg.attention(self.q, self.k, self.v, plan or self.plan(), return_lse=True, **options)

    def check(self, plan=None):
        """The error against float64 must be within twice that of PyTorch's own attention."""
        out, lse = self.run(plan)
        tensors = (self.q, self.k, self.v, self.table, self.lengths)
        exact, exact_lse = exact_attention(*tensors)
        assert relative_error(out, exact) <= 2 * relative_error(gather_and_sdpa(*tensors), exact)
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-5, rtol=1e-6)
        return out, lse


def make_problem(rows, lengths, device, heads=(8, 2), dim=64, block_size=16, dtype=torch.float16):
    """Table entries past a length are wild, and cache slots that no row uses are NaN."""
    table = np.full((len(rows), max(map(len, rows), default=0) + 1), -7, np.int32)
    table[::2] = 2**31 - 1
    used = torch.zeros(max((max(row, default=0) for row in rows), default=0) + 2, block_size)
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        blocks, tokens = -(-length // block_size), np.arange(length)
        table[index, :blocks] = row[:blocks]
        used[table[index, tokens // block_size], tokens % block_size] = 1

    generator = torch.Generator().manual_seed(0)
    q = torch.randn(len(rows), heads[0], dim, generator=generator)
    cache = torch.randn(2, *used.shape, heads[1], dim, generator=generator)
    cache[:, used == 0] = torch.nan
    return Problem(
        table, np.array(lengths, np.int32), q.to(device, dtype), *cache.to(device, dtype)
    )


def tree_problem(tree, device, block_size=16, **options):
    batch = tree_batch(tree, block_size)
    rows, lengths = batch.table.tolist(), batch.lengths.tolist()
    return make_problem(rows, lengths, device, block_size=block_size, **options)


@st.composite
def forests(draw, block_size, max_rows=12, max_growth=200):
    """Rows that each copy some of an earlier row's blocks, and end before, at or past that fork."""
    rows, lengths, fresh = [], [], 0
    for _ in range(draw(st.integers(1, max_rows))):
        parent = draw(st.sampled_from([*reversed(rows), []]))
        row = parent[: len(parent) - draw(st.integers(0, len(parent)))]
        length = max(len(row) * block_size + draw(st.integers(-max_growth // 4, max_growth)), 0)
        own = max(-(-length // block_size) - len(row), 0)
        rows.append(row + list(range(fresh, fresh + own)))
        lengths.append(length)
        fresh += own
    ids = np.random.default_rng(fresh).permutation(fresh).tolist()
    order = draw(st.permutations(range(len(rows))))
    return [[ids[block] for block in rows[i]] for i in order], [lengths[i] for i in order]


@st.composite
def tangles(draw, block_size, max_rows=10, max_tokens=200):
    """Tables that are no tree: rows part and meet again, and repeat their own blocks."""
    lengths = draw(st.lists(st.integers(0, max_tokens), min_size=1, max_size=max_rows))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    width = -(-max_tokens // block_size)
    common = rng.integers(0, 5, width)
    rows = [
        np.where(rng.random(width) < 2 / width, rng.integers(0, 5, width), common).tolist()
        for _ in lengths
    ]
    return rows, lengths


def batches(block_size, **options):
    return forests(block_size, **options) | tangles(block_size)


@contextmanager
def any_candidate(seed):
    """Plans take any tiling that is on offer, and split it as far as they can, or not at all."""
    pick = random.Random(seed).choice
    field = pick(["kv_tile_us", "kv_tile_us", "partial_us"])

    config_table = planner.config_table

    def whimsical_table(*all):
        specs, records = config_table(*all)
        records = records.copy()
        records[field] = 1e6
        return cost.ConfigTable(specs, records)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "config_table", whimsical_table)
        patch.setattr(planner, "build_plan", lambda *all: pick(build.every_plan(*all)))
        yield
