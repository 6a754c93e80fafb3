"""The prefix forest of a batch, found from its block table alone."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvgrove.attn.limits import MAX_BLOCK_ID
from kvgrove.attn.native import Ints, native, native_leaf
from kvgrove.attn.shapes import NO_WINDOW, Rules


class Forest(NamedTuple):
    """A batch's rows in dictionary order of their blocks, which is a walk of its prefix forest.

    The rows under any node are neighbours, and two rows have as many tokens in common as the
    least `shared` between them. So these arrays, all [rows], describe the whole forest.

    Under a sliding window, tokens before a row's start count as unknown, and are never looked at.
    """

    rows: Ints  # the caller's index of each row
    starts: Ints  # the first token that any of its queries sees
    lengths: Ints  # its tokens
    shared: Ints  # up to where they equal those of the row before it, from the later start on
    max_block: int  # the largest block id in use, or -1
    attended: int  # tokens, counted once for each row that has them
    distinct: int  # tokens, counted once


def find_forest(
    table: Ints,
    lengths: Ints,
    block_size: int,
    query_lens: Ints | int = 1,
    rules: Rules = Rules(),  # noqa: B008
) -> Forest:
    """Sort the rows of `table`, reading each about once. What no query sees is not read."""
    if rules.window == NO_WINDOW:
        starts = np.zeros(len(lengths), np.int64)
        rows, shared = _sort_rows(table, starts, lengths, block_size)
    else:
        starts = np.maximum(lengths - query_lens + 1 - rules.window, 0)
        unit = rules.anchor_tokens(block_size)
        rows, _ = _sort_rows(table, -(-starts // unit) * unit, lengths, block_size)
        shared = _compare_windows(table, rows, starts, lengths, block_size)
    low, high, attended, distinct = _survey(table, rows, starts, lengths, shared, block_size)
    if low < 0 or high > MAX_BLOCK_ID:
        edges = np.arange(table.shape[1] + 1) * block_size
        used = (edges[1:] > starts[:, None]) & (edges[:-1] < lengths[:, None])
        row, column = np.argwhere(used & ((table < 0) | (table > MAX_BLOCK_ID)))[0]
        raise ValueError(
            f"block_table[{row}, {column}] must be a block id from 0 to {MAX_BLOCK_ID:,}, "
            f"got {table[row, column]}"
        )
    if not rules.share:
        shared[:] = 0
    return Forest(rows, starts[rows], lengths[rows], shared, high, attended, distinct)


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
    ground = Node(0, 0, 0, 0)
    path = [ground]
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
    return ground.children


@native
def _sort_rows(table: Ints, anchors: Ints, lengths: Ints, block_size: int) -> tuple[Ints, Ints]:
    """Sort by anchor, then by the blocks from there on.

    This merge sort remembers common prefixes, and so never compares a block twice.
    """
    count = len(lengths)
    rows, shared = np.arange(count), np.zeros(count, np.int64)
    next_rows, next_shared = np.empty_like(rows), np.empty_like(shared)
    width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, end = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            # What the head of each run shares with the row last taken. Both follow that row in
            # order, so the one that shares more comes first. Only a tie needs the table.
            left_shared = right_shared = 0
            for place in range(start, end):
                if left == middle or right == end:
                    take_left = right == end
                elif left_shared != right_shared:
                    take_left = left_shared > right_shared
                elif anchors[rows[left]] != anchors[rows[right]]:
                    take_left = anchors[rows[left]] < anchors[rows[right]]
                else:
                    a, b = rows[left], rows[right]
                    known = max(left_shared, anchors[a])
                    common, take_left = _compare(table, lengths, a, b, known, block_size)
                    if take_left:
                        right_shared = common
                    else:
                        left_shared = common
                if take_left:
                    next_rows[place], next_shared[place] = rows[left], left_shared
                    left += 1
                    left_shared = shared[min(left, count - 1)]
                else:
                    next_rows[place], next_shared[place] = rows[right], right_shared
                    right += 1
                    right_shared = shared[min(right, count - 1)]
        rows, next_rows, shared, next_shared = next_rows, rows, next_shared, shared
        width *= 2
    return rows, shared


@native_leaf
def _compare(
    table: Ints, lengths: Ints, a: int, b: int, known: int, block_size: int
) -> tuple[int, bool]:
    """The tokens that two rows share, `known` at least, and whether `a` sorts first."""
    shorter = min(lengths[a], lengths[b])
    # Unsigned indices spare Numba its test for negative ones, which would block vector code.
    size = np.uint32(block_size)
    column, end = np.uint32(known) // size, np.uint32(shorter + block_size - 1) // size
    while column + np.uint32(16) <= end:
        differences = 0
        for lane in range(16):
            differences |= table[a, column + np.uint32(lane)] ^ table[b, column + np.uint32(lane)]
        if differences:
            break
        column += np.uint32(16)
    for differing in range(np.int64(column), np.int64(end)):
        if table[a, differing] != table[b, differing]:
            return differing * block_size, table[a, differing] < table[b, differing]
    return shorter, lengths[a] <= lengths[b]


@native
def _compare_windows(table: Ints, rows: Ints, starts: Ints, lengths: Ints, block_size: int) -> Ints:
    shared = np.zeros(len(rows), np.int64)
    for index in range(1, len(rows)):
        a, b = rows[index - 1], rows[index]
        start = max(starts[a], starts[b])
        common, _ = _compare(table, lengths, a, b, start, block_size)
        shared[index] = common if common > start else 0
    return shared


@native_leaf
def _survey(
    table: Ints, rows: Ints, starts: Ints, lengths: Ints, shared: Ints, block_size: int
) -> tuple[int, int, int, int]:
    """The least and greatest block ids in use, and the tokens attended and distinct."""
    low, high, repeated = 0, -1, 0
    for index, row in enumerate(rows):
        start = starts[row]
        if shared[index]:
            repeated += shared[index] - max(start, starts[rows[index - 1]])
            if starts[rows[index - 1]] <= start:
                start = shared[index]
        for block in table[row, start // block_size : -(-lengths[row] // block_size)]:
            low, high = min(low, block), max(high, block)
    attended = lengths.sum() - starts.sum()
    return low, high, attended, attended - repeated
