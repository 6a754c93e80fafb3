"""The prefix forest of a batch, found from its block table alone."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np

from kvgrove.attn.plan.limits import MAX_BLOCK_ID
from kvgrove.attn.plan.spec import NO_WINDOW, PlanOptions
from kvgrove.attn.planning.host.sorting import compare_rows, sort_rows
from kvgrove.runtime.numba_jit import Ints, divide, numba_entry, numba_jit, numba_leaf, unsigned


class Forest(NamedTuple):
    """A batch's rows in dictionary order of their blocks: its prefix forest, depth first.

    The rows under any node are neighbours, and two rows have as many tokens in common as the
    least `shared` between them. So these arrays, all [rows], describe the whole forest.

    Under a sliding window, tokens before a row's start count as unknown, and are never looked at.
    """

    rows: Ints  # the caller's index of each row
    starts: Ints  # the first token that any of its queries sees
    lengths: Ints  # its tokens
    shared: Ints  # up to where they equal those of the row before it, from the later start on
    valid: bool  # whether every entry in use is a block id
    max_block: int  # the largest block id in use, or -1
    attended: int  # tokens, counted once for each row that has them
    distinct: int  # tokens, counted once


def find_forest(table: Ints, lengths: Ints, block_size: int) -> Forest:
    """The forest of whole rows."""
    ones = np.ones_like(lengths)
    forest = _sort_whole_rows(table, lengths, ones, block_size)
    if not forest.valid:
        refuse_block_ids(table, lengths, block_size, ones, PlanOptions())
    return forest


@numba_jit
def sort_forest(
    table: Ints,
    lengths: Ints,
    query_lens: Ints,
    block_size: int,
    anchor_tokens: int,
    options: PlanOptions,
) -> Forest:
    """Sort the rows of `table`, reading each about once. What no query sees is not read."""
    count, windowed = len(lengths), options.window != NO_WINDOW
    starts, anchors = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for row in range(count if windowed else 0):
        starts[row] = max(lengths[row] - query_lens[row] + 1 - options.window, 0)
        anchors[row] = -(-starts[row] // anchor_tokens) * anchor_tokens
    rows, shared = sort_rows(table, anchors, lengths, block_size)
    if windowed:
        _compare_windows(shared, table, rows, starts, lengths, block_size)
    low, high, attended, distinct = _batch_stats(table, rows, starts, lengths, shared, block_size)
    sorted_starts, sorted_lengths = np.empty(count, np.int64), np.empty(count, np.int64)
    for index, row in enumerate(rows):
        sorted_starts[index], sorted_lengths[index] = starts[row], lengths[row]
    if not options.share:
        shared[:] = 0
    valid = low >= 0 and high <= MAX_BLOCK_ID
    return Forest(rows, sorted_starts, sorted_lengths, shared, valid, high, attended, distinct)


def refuse_block_ids(
    table: Ints, lengths: Ints, block_size: int, query_lens: Ints, options: PlanOptions
) -> NoReturn:
    """Name the first entry that makes the batch's forest invalid."""
    starts = np.maximum(lengths - query_lens + 1 - options.window, 0)
    edges = np.arange(table.shape[1] + 1) * block_size
    used = (edges[1:] > starts[:, None]) & (edges[:-1] < lengths[:, None])
    row, column = np.argwhere(used & ((table < 0) | (table > MAX_BLOCK_ID)))[0]
    raise ValueError(
        f"block_table[{row}, {column}] must be a block id from 0 to {MAX_BLOCK_ID:,}, "
        f"got {table[row, column]}"
    )


@dataclass(eq=False)
class Node:
    """Tokens start:stop of the sorted rows first_row:last_row, which no other row has."""

    first_row: int
    last_row: int
    start: int
    stop: int
    children: list["Node"] = field(default_factory=list)


def grow_nodes(lengths: Ints, shared: Ints) -> list[Node]:
    """A forest's roots as explicit trees, for showing to people. Planning has no need of them."""
    root = Node(0, 0, 0, 0)
    path = [root]
    for row, (length, common) in enumerate(zip(lengths.tolist(), shared.tolist(), strict=True)):
        while len(path) > 1 and path[-1].start >= common:
            path.pop().last_row = row
        if (fork := path[-1]).stop > common:
            fork.children = [Node(fork.first_row, row, common, fork.stop, fork.children)]
            fork.stop = common
        if length > common:
            path.append(Node(row, row, common, length))
            fork.children.append(path[-1])
    for node in path:
        node.last_row = len(lengths)
    return root.children


@numba_entry
def _sort_whole_rows(table: Ints, lengths: Ints, query_lens: Ints, block_size: int) -> Forest:
    options = PlanOptions(NO_WINDOW, True, False, True)
    return sort_forest(table, lengths, query_lens, block_size, block_size, options)


@numba_leaf
def _compare_windows(
    shared: Ints, table: Ints, rows: Ints, starts: Ints, lengths: Ints, block_size: int
) -> None:
    """Fill `shared` anew, from the later of two rows' starts and not from their anchors."""
    for index in range(1, len(rows)):
        a, b = rows[index - 1], rows[index]
        start = max(starts[a], starts[b])
        common, _ = compare_rows(table, lengths, a, b, start, block_size)
        shared[index] = common if common > start else 0


@numba_leaf
def _batch_stats(
    table: Ints, rows: Ints, starts: Ints, lengths: Ints, shared: Ints, block_size: int
) -> tuple[int, int, int, int]:
    """The least and greatest block ids in use, and the tokens attended and distinct."""
    low, high, attended, repeated = 0, -1, 0, 0
    for index, row in enumerate(rows):
        start = starts[row]
        attended += lengths[row] - start
        if shared[index]:
            repeated += shared[index] - max(start, starts[rows[index - 1]])
            if starts[rows[index - 1]] <= start:
                start = shared[index]
        end = divide(lengths[row] + block_size - 1, block_size)
        for column in range(divide(start, block_size), end):
            block = table[row, unsigned(column)]
            low, high = min(low, block), max(high, block)
    return low, high, attended, attended - repeated
