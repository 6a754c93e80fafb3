"""Sorts the rows of a block table, with a merge sort that never compares a block twice."""

import numpy as np

from kvgrove.runtime.numba_jit import Ints, divide, numba_inline, numba_jit, numba_leaf, unsigned

_UNROLL = 8  # blocks that are compared at once

Run = tuple[Ints, Ints]  # rows, and the tokens that each shares with the one before


@numba_jit
def sort_rows(table: Ints, anchors: Ints, lengths: Ints, block_size: int) -> Run:
    """Sort by anchor (see `PlanOptions.anchor_tokens`), then by the blocks from there on."""
    count = len(lengths)
    # A merge peeks at what the row after the last one shares.
    given = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    merged = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    for row in range(count):
        given[0][row] = row
    width = 1
    while width < count:
        _merge_pairs(merged, given, width, table, anchors, lengths, block_size)
        given, merged, width = merged, given, 2 * width
    return given[0], given[1][:count]


@numba_leaf
def _merge_pairs(
    merged: Run, given: Run, width: int, table: Ints, anchors: Ints, lengths: Ints, block_size: int
) -> None:
    """Merge sorted runs of `width` rows, two by two."""
    (rows, shared), (merged_rows, merged_shared), one = given, merged, unsigned(1)
    for start in range(0, len(rows), 2 * width):
        to = left = unsigned(start)
        middle = right = unsigned(min(start + width, len(rows)))
        end = unsigned(min(start + 2 * width, len(rows)))
        # What the head of each run shares with the row last taken. Both follow that row in
        # order, so the one that shares more comes first. Only a tie needs the table.
        left_shared = right_shared = 0
        while left < middle and right < end:
            a, b = unsigned(rows[left]), unsigned(rows[right])
            if left_shared != right_shared:
                take_left = left_shared > right_shared
            elif anchors[a] != anchors[b]:
                take_left = anchors[a] < anchors[b]
            else:
                known = max(left_shared, anchors[a])
                common, take_left = compare_rows(table, lengths, a, b, known, block_size)
                left_shared = left_shared if take_left else common
                right_shared = common if take_left else right_shared
            # No branch from here on, as the processor would guess it wrong half the time.
            merged_rows[to] = a if take_left else b
            merged_shared[to] = left_shared if take_left else right_shared
            taken = unsigned(take_left)
            to, left, right = to + one, left + taken, right + one - taken
            following = shared[left if take_left else right]
            left_shared = following if take_left else left_shared
            right_shared = right_shared if take_left else following

        rest, rest_shared = (left, left_shared) if left < middle else (right, right_shared)
        while to < end:
            merged_rows[to], merged_shared[to] = rows[rest], rest_shared
            to, rest, rest_shared = to + one, rest + one, shared[rest + one]


@numba_inline
def compare_rows(
    table: Ints, lengths: Ints, a: int, b: int, known: int, block_size: int
) -> tuple[int, bool]:
    """The tokens that two rows share, `known` at least, and whether `a` sorts first."""
    shorter = min(lengths[a], lengths[b])
    column, end = divide(known, block_size), divide(shorter + block_size - 1, block_size)
    while column + _UNROLL <= end:
        differ = False
        for offset in range(_UNROLL):
            differ |= table[a, unsigned(column + offset)] != table[b, unsigned(column + offset)]
        if differ:
            break
        column += _UNROLL
    while column < end:
        ours, theirs = table[a, unsigned(column)], table[b, unsigned(column)]
        if ours != theirs:
            return column * block_size, ours < theirs
        column += 1
    return shorter, lengths[a] <= lengths[b]
