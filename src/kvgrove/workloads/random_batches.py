"""Seeded random batches, each with a forest, a head shape and a block size of its own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from kvgrove.attn.plan.spec import HeadShape
from kvgrove.runtime.scalars import check_int
from kvgrove.workloads.batches import Batch, trace_batch
from kvgrove.workloads.traces import Request

# Few, since each compiles kernels of its own.
HEAD_SHAPES = (
    HeadShape(32, 8, 128, 16),  # Llama 3 8B
    HeadShape(32, 8, 128, 8),
    HeadShape(32, 8, 128, 64),
    HeadShape(64, 8, 128, 32),  # Llama 3 70B
    HeadShape(8, 1, 128, 16),  # an eighth of it
    HeadShape(32, 32, 128, 16),  # Llama 2 7B
    HeadShape(16, 8, 128, 128),  # Qwen3 1.7B
    HeadShape(40, 8, 128, 32),  # Qwen2.5 14B
    HeadShape(12, 2, 128, 64),  # Qwen2.5 1.5B
    HeadShape(28, 4, 128, 16),  # Qwen2.5 7B
    HeadShape(32, 2, 128, 32),  # GLM-4 9B
    HeadShape(64, 4, 128, 128),  # Qwen3 235B
    HeadShape(12, 12, 64, 8),  # GPT-2
    HeadShape(32, 8, 64, 16),  # Llama 3.2 1B
    HeadShape(14, 2, 64, 32),  # Qwen2.5 0.5B
    HeadShape(64, 8, 64, 64),  # gpt-oss
    HeadShape(16, 8, 256, 16),  # Gemma 2 9B
    HeadShape(8, 1, 256, 64),  # Gemma 2B
)

_MAX_ROWS = 1024
_MAX_ROW_TOKENS = 65536
_MAX_PREFILLS = 32
_PREFILL_TOKENS = 8192  # in one batch
_LEAST_CACHE_BYTES = 2**25  # in which some forest of each kind fits, in each head shape
_MAX_READS = 16  # of the largest cache, by attention without sharing
_LEAST_TOKEN_BYTES = 4096  # counted in those reads, since narrow tokens take time too


class _Kind(NamedTuple):
    """The ranges from which a forest's numbers are drawn, evenly on a log scale."""

    name: str
    least_rows: int
    levels: tuple[int, int] | None  # above the rows' own tails
    node_tokens: tuple[int, int]
    tail_tokens: tuple[int, int]


_KINDS = (
    _Kind("unshared", 1, None, (1, 1), (16, 32768)),
    _Kind("light", 2, (1, 2), (16, 1024), (256, 16384)),
    _Kind("wide", 16, (1, 2), (128, 32768), (4, 2048)),
    _Kind("deep", 8, (3, 10), (16, 4096), (4, 1024)),
)


class _Level(NamedTuple):
    nodes: NDArray[np.int64]  # [rows]: the node that each passes through
    tokens: NDArray[np.int64]  # [nodes]


def random_batches(
    count: int, seed: int = 0, cache_bytes: int = 2**30, mixed: bool = False
) -> Iterator[tuple[Batch, HeadShape]]:
    """Unshared, lightly shared, wide and deep forests in turn. A larger count only adds more.

    Each fits in `cache_bytes` of 16-bit values: a forest that is too large is drawn again. If the
    batches are `mixed`, some of their rows are prefills or chunks.
    """
    check_int("cache_bytes", cache_bytes, _LEAST_CACHE_BYTES, 2**40)
    for index in range(count):
        random = np.random.default_rng([seed, index])
        kind, heads = _KINDS[index % len(_KINDS)], HEAD_SHAPES[random.integers(len(HEAD_SHAPES))]
        while not _fits(levels := _draw_forest(random, kind), heads, cache_bytes):
            pass
        name = "#{} {} {}/{}x{} b{}".format(index, kind.name, *heads)
        shuffle = int(random.integers(2**32))
        batch = trace_batch(name, _requests(levels), heads.block_size, shuffle)
        yield _with_prefills(random, batch) if mixed else batch, heads


def _with_prefills(random: Generator, batch: Batch) -> Batch:
    """As a scheduler would, it gives each of a few rows a chunk, until the budget is spent."""
    query_lens, left = np.ones_like(batch.lengths), _PREFILL_TOKENS
    for row in range(_log_uniform(random, 1, min(len(query_lens), _MAX_PREFILLS))):
        chunk = min(_log_uniform(random, 16, _PREFILL_TOKENS), batch.lengths[row], left)
        query_lens[row], left = max(chunk, 1), left - chunk
    return replace(batch, query_lens=query_lens)


def _draw_forest(random: Generator, kind: _Kind) -> list[_Level]:
    """Each level cuts the runs of rows of the last one further, at random places."""
    rows = _log_uniform(random, kind.least_rows, _MAX_ROWS)
    depth = _log_uniform(random, *kind.levels) if kind.levels else 0
    widths = sorted(_log_uniform(random, 1, rows // 2) for _ in range(depth))
    cuts = np.append(0, 1 + random.permutation(rows - 1))
    levels = []
    for width in (*widths, rows):
        typical = _log_uniform(random, *(kind.node_tokens if width < rows else kind.tail_tokens))
        tokens = typical * random.lognormal(0, random.choice([0, 0.3, 0.6, 1.2]), width)
        levels.append(_Level((cuts < width).cumsum() - 1, np.ceil(tokens).astype(np.int64)))
    return levels


def _log_uniform(random: Generator, least: int, most: int) -> int:
    return int(least * math.exp(random.uniform(0, math.log((most + 1) / least))))


def _fits(levels: list[_Level], heads: HeadShape, cache_bytes: int) -> bool:
    lengths = np.sum([tokens[nodes] for nodes, tokens in levels], axis=0)
    # A node can fill a block that its parent began, and a row can end in one that it only begins.
    blocks = sum((-(-tokens // heads.block_size)).sum() for _, tokens in levels) + len(lengths)
    return bool(
        lengths.max() <= _MAX_ROW_TOKENS
        and blocks * heads.block_size * heads.token_bytes <= cache_bytes
        and lengths.sum() * max(heads.token_bytes, _LEAST_TOKEN_BYTES) <= _MAX_READS * cache_bytes
    )


def _requests(levels: list[_Level]) -> list[Request]:
    chunks = [[(("node", node), int(tokens[node])) for node in nodes] for nodes, tokens in levels]
    return [Request(0, path, 0) for path in zip(*chunks, strict=True)]
