"""Finds the prefix forest of some rows, and lays its tokens out depth first.

Token `q` then descends from token `k` where `k <= q < ends[k]`. A *chain* is a stretch of tokens in
which each is the child of the one before. A token's largest subtree comes first, so the path from
any token to its root crosses at most log2(T) + 1 chains.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.runtime.numba_jit import Ints, numba_entry, numba_jit

# The rows of `Layout.links`. A root's parent is -1.
ENDS, POSITIONS, PARENTS, CHAIN_STARTS = range(4)


class Layout(NamedTuple):
    """For rows of N tokens in all, of which T are distinct."""

    sources: Ids  # [T]: for each packed token, one of the N that it stands for
    indices: Ints  # [N]: for each token of the rows, its packed token
    links: Ints  # [4, T], int32


def find_layout(tokens: Ids, offsets: Ids) -> Layout:
    """Row `i` is `tokens[offsets[i]:offsets[i + 1]]`. The rows' order does not change the tree."""
    # Any order of tokens will do, and bytes compare fastest.
    rows = [tokens[start:stop].tobytes() for start, stop in pairwise(offsets.tolist())]
    order = np.array(sorted(range(len(rows)), key=rows.__getitem__), np.int64)
    del rows  # whose memory the layout can then use
    return Layout(*_lay_out(tokens, offsets, order))


@numba_entry
def _lay_out(tokens: Ids, offsets: Ids, order: Ids) -> tuple[Ids, Ints, Ints]:
    found, indices, parents = _merge_rows(tokens, offsets, order)
    count = len(parents)
    sizes, places = _largest_first(parents)
    sources, links = np.empty(count, np.int64), np.empty((4, count), np.int32)
    for token in range(count):
        place, parent = places[token], places[parents[token]]
        continues = parent >= 0 and parent == place - 1
        sources[place] = found[token]
        links[ENDS, place] = place + sizes[token]
        links[POSITIONS, place] = links[POSITIONS, parent] + 1 if parent >= 0 else 0
        links[PARENTS, place] = parent
        links[CHAIN_STARTS, place] = links[CHAIN_STARTS, parent] if continues else place
    for at in range(len(indices)):
        indices[at] = places[indices[at]]
    return sources, indices, links


@numba_jit
def _merge_rows(tokens: Ids, offsets: Ids, order: Ids) -> tuple[Ints, Ints, Ints]:
    """Sources, indices and parents. A sorted row shares most with the one before it."""
    sources, indices, parents = np.empty((3, len(tokens)), np.int32)
    count = before = before_stop = 0
    for row in order:
        at, stop, parent = offsets[row], offsets[row + 1], -1
        while at < stop and before < before_stop and tokens[at] == tokens[before]:
            indices[at] = parent = indices[before]
            at, before = at + 1, before + 1
        for new in range(at, stop):
            sources[count], indices[new], parents[count] = new, count, parent
            parent, count = count, count + 1
        before, before_stop = offsets[row], stop
    return sources[:count], indices, parents[:count]


@numba_jit
def _largest_first(parents: Ints) -> tuple[Ints, Ints]:
    """Each token's subtree size and its new index. Entry -1 stands for the parent of all roots."""
    count = len(parents)
    sizes, largest = np.ones(count + 1, np.int32), np.full(count + 1, -1, np.int32)
    for token in range(count - 1, -1, -1):
        parent = parents[token]
        sizes[parent] += sizes[token]
        if largest[parent] < 0 or sizes[token] >= sizes[largest[parent]]:
            largest[parent] = token
    places, taken = np.full(count + 1, -1, np.int32), np.zeros(count + 1, np.int32)
    for token in range(count):
        parent = parents[token]
        places[token] = places[parent] + 1
        if token != largest[parent]:
            places[token] += sizes[largest[parent]] + taken[parent]
            taken[parent] += sizes[token]
    return sizes, places
