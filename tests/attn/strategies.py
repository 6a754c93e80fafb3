"""Random block tables for Hypothesis, and a random choice among the plans for one."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import strategies as st

from kvgrove.attn import planner
from kvgrove.attn.planning import cost
from kvgrove.attn.planning.host import build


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


@st.composite
def ragged_batches(draw, model, most_queries=40, **options):
    """Decode, speculative tokens, chunks and whole prompts, and rows with no query at all."""
    rows, lengths = draw(batches(model.block_size, **options))
    counts = st.sampled_from([1, 1, 1, 0, 2, 3]) | st.integers(0, most_queries)
    query_lens = [draw(counts) for _ in lengths]
    if model.causal:
        query_lens = [min(n, length or n) for n, length in zip(query_lens, lengths, strict=True)]
    return rows, lengths, query_lens


@contextmanager
def any_candidate(seed):
    """Plans take any candidate's tiling, and split it as far as they can, or not at all."""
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
