"""Batches to measure: trees, made-up rollouts, and requests from a trace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from kvgrove.attn.plan.limits import MAX_ROW_TOKENS, MAX_ROWS
from kvgrove.workloads.traces import BlockNamer, Request

# PAT's test shapes, which are run with 64 query heads, 8 KV heads and blocks of 32.
REFERENCE_TREES = (
    "1,2,4,16,32,64,128,256,512_3072,1024,32,32,32,32,32,32,32",
    "1,2,4,16,32,64,256_4096,32,128,128,32,256,512",
    "1,2,4,16,32,64,128,256,512_3072,1024,512,256,128,32,256,512,32",
    "1,2,4,16,32,64,128,256,1024_512,32,128,128,32,256,512,32,32",
    "1,2,4,16,32,64,128,512_512,32,128,128,32,256,512,256",
    "1,2,4,16,32,64,128_512,32,128,128,32,256,512",
    "4_4096",
    "4,16_4096,256",
    "1,8_640,32",
    "1,4,16_32,256,32",
    "1,2,4,8,16,32,64_32,512,32,256,32,32,32",
    "1,4,256_32,256,32",
    "1,16,32_2048,1024,256",
    "1,10_4096,416",
)

_MAX_ENTRIES = 2**26  # of a table, which is built as lists


@dataclass(frozen=True)
class Batch:
    """A block table and its lengths. Rows and block ids are shuffled, as a live server's are."""

    name: str
    table: NDArray[np.int32]  # [rows, blocks], padded with 0
    lengths: NDArray[np.int32]  # [rows]
    block_size: int
    num_blocks: int
    query_lens: NDArray[np.int32] | None = None  # [rows], if the batch has its own


def parse_tree(text: str) -> list[tuple[int, int]]:
    """The levels of `n1,n2_t1,t2`: how many nodes each has, and how many tokens each node."""
    numbers = r"\s*[0-9]+\s*(?:,\s*[0-9]+\s*)*"
    if not re.fullmatch(f"{numbers}_{numbers}", text):
        raise ValueError(
            f"a tree is node counts and token counts, such as 1,64_4096,256; got {text!r}"
        )
    nodes, tokens = ([int(number) for number in half.split(",")] for half in text.split("_"))
    if len(nodes) != len(tokens):
        raise ValueError(f"tree {text} has {len(nodes)} node counts but {len(tokens)} token counts")
    if 0 in nodes or 0 in tokens:
        raise ValueError(f"tree {text} has a count of 0; every level needs nodes and tokens")
    if uneven := [count for count in nodes if nodes[-1] % count]:
        raise ValueError(f"tree {text}: {uneven[0]} nodes cannot share {nodes[-1]} rows equally")
    return list(zip(nodes, tokens, strict=True))


def tree_rows(levels: Sequence[tuple[int, int]], block_size: int) -> tuple[NDArray[np.int64], int]:
    """Each leaf's blocks, numbered level by level and node by node, and how many there are.

    A block that a level leaves partly filled belongs to the next, as after copy-on-write.
    """
    leaves = levels[-1][0]
    ends = np.cumsum([tokens for _, tokens in levels], dtype=object) // block_size
    ends[-1] = -(-sum(tokens for _, tokens in levels) // block_size)
    _check_size(leaves, sum(tokens for _, tokens in levels), block_size)
    columns, num_blocks = [], 0
    for (nodes, _), width in zip(levels, np.diff(ends, prepend=0), strict=True):
        blocks = num_blocks + np.arange(nodes * width).reshape(nodes, width)
        columns.append(blocks.repeat(leaves // nodes, axis=0))
        num_blocks += blocks.size
    return np.hstack(columns), num_blocks


def tree_batch(text: str, block_size: int, seed: int = 0) -> Batch:
    levels = parse_tree(text)
    rows, _ = tree_rows(levels, block_size)
    lengths = [sum(tokens for _, tokens in levels)] * len(rows)
    return _shuffled(text, rows.tolist(), lengths, block_size, seed)


def rollout_batch(prompts: int, samples: int, block_size: int, seed: int = 0) -> Batch:
    """A 500-token system prompt, prompts of 1,000 to 5,000 tokens, and samples of 1 to 511."""
    _check_size(prompts * samples, 6011, block_size)
    random = np.random.default_rng(seed)
    requests = [
        Request(0, ((("system", 0), 500), (("prompt", index), tokens)), int(sampled))
        for index, tokens in enumerate(random.integers(1000, 5001, prompts).tolist())
        for sampled in random.integers(1, 512, samples)
    ]
    generated = [request.output_tokens for request in requests]
    return _in_flight(f"rollouts {prompts}x{samples}", requests, generated, block_size, seed)


def trace_batch(name: str, requests: Sequence[Request], block_size: int, seed: int = 0) -> Batch:
    """`requests` running together, each halfway through its output."""
    generated = [request.output_tokens // 2 for request in requests]
    return _in_flight(name, requests, generated, block_size, seed)


def _in_flight(
    name: str, requests: Sequence[Request], generated: Sequence[int], block_size: int, seed: int
) -> Batch:
    """Full prompt blocks with the same history are shared. The rest of a row is its own."""
    lengths = [
        request.prompt_tokens + new for request, new in zip(requests, generated, strict=True)
    ]
    _check_size(len(lengths), max(lengths), block_size)
    namer = BlockNamer(block_size)
    rows = [namer(request) for request in requests]
    num_blocks = namer.num_blocks
    for row, length in zip(rows, lengths, strict=True):
        own = -(-length // block_size) - len(row)
        row += range(num_blocks, num_blocks + own)
        num_blocks += own
    return _shuffled(name, rows, lengths, block_size, seed)


def _shuffled(
    name: str, rows: Sequence[list[int]], lengths: Sequence[int], block_size: int, seed: int
) -> Batch:
    random = np.random.default_rng(seed)
    ids = random.permutation(max(chain.from_iterable(rows), default=0) + 1)
    order = random.permutation(len(rows))
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for place, row in enumerate(order):
        table[place, : len(rows[row])] = ids[rows[row]]
    return Batch(name, table, np.array(lengths, np.int32)[order], block_size, len(ids))


def _check_size(rows: int, tokens: int, block_size: int) -> None:
    if rows > MAX_ROWS or tokens > MAX_ROW_TOKENS or rows * tokens > _MAX_ENTRIES * block_size:
        raise ValueError(f"a batch of {rows:,} rows of {tokens:,} tokens is too large")
