"""The prefix forest of a batch, found from its block table alone."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvgrove.attn.limits import MAX_BLOCK_ID
from kvgrove.attn.native import Ints, native


class Forest(NamedTuple):
    """A batch's rows in dictionary order of their blocks, which is a walk of its prefix forest.

    The rows under any node are neighbours, and two rows have as many tokens in common as the
    least `shared` between them. So these three arrays, all [rows], describe the whole forest.
    """

    rows: Ints  # the caller's index of each row
    lengths: Ints  # its tokens
    shared: Ints  # how many of them it has in common with the row before it
    max_block: int  # the largest block id in use, or -1
    attended: int  # tokens, counted once for each row that has them
    distinct: int  # tokens, counted once


def find_forest(table: Ints, lengths: Ints, block_size: int) -> Forest:
    """Sort the rows of `table`, reading each about once. Entries past a length are not read."""
    rows, shared = _sort_rows(table, lengths, block_size)
    lengths = lengths[rows]
    low, high, attended, distinct = _survey(table, rows, lengths, shared, block_size)
    if low < 0 or high > MAX_BLOCK_ID:
        used = np.arange(table.shape[1]) * block_size < lengths[np.argsort(rows), None]
        row, column = np.argwhere(used & ((table < 0) | (table > MAX_BLOCK_ID)))[0]
        raise ValueError(
            f"block_table[{row}, {column}] must be a block id from 0 to {MAX_BLOCK_ID:,}, "
            f"got {table[row, column]}"
        )
    return Forest(rows, lengths, shared, high, attended, distinct)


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
def _sort_rows(table: Ints, lengths: Ints, block_size: int) -> tuple[Ints, Ints]:
    """A merge sort that remembers common prefixes, and so never compares a block twice."""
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
                else:
                    a, b = rows[left], rows[right]
                    common, take_left = _compare(table, lengths, a, b, left_shared, block_size)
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


@native
def _compare(
    table: Ints, lengths: Ints, a: int, b: int, known: int, block_size: int
) -> tuple[int, bool]:
    """The tokens that two rows share, `known` at least, and whether `a` sorts first."""
    shorter = min(lengths[a], lengths[b])
    # Unsigned indices spare Numba its test for negative ones, which would block vector code.
    column, end = np.uint32(known) // np.uint32(block_size), np.uint32(-(-shorter // block_size))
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
def _survey(
    table: Ints, rows: Ints, lengths: Ints, shared: Ints, block_size: int
) -> tuple[int, int, int, int]:
    """The least and greatest block ids in use, and the tokens attended and distinct."""
    low, high = 0, -1
    for index, row in enumerate(rows):
        for block in table[row, shared[index] // block_size : -(-lengths[index] // block_size)]:
            low, high = min(low, block), max(high, block)
    return low, high, lengths.sum(), lengths.sum() - shared.sum()
