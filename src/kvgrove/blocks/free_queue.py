"""A pool's free blocks, in the order in which they will be handed out."""

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.handles import NULL_ID, Blocks, Handles, PackedBlocks


class FreeQueue:
    """A double-ended queue in one array, so that a batch comes and goes as a slice.

    A block that leaves from the middle is overwritten by the null block, which is never queued.
    When an end runs out of room the queue moves back to the middle third and closes its holes.
    That leaves a pool's worth of room on both sides, so the move costs O(1) for each block pushed.
    """

    def __init__(self, num_blocks: int, handles: Handles) -> None:
        self._handles = handles
        self._order = np.empty(3 * num_blocks, np.int64)
        self._place = np.empty(num_blocks, np.int64)  # where a free block lies in `_order`
        self._head, self._tail = num_blocks + 1, 2 * num_blocks
        self._order[num_blocks : self._tail] = np.arange(num_blocks)
        np.add(self._order[num_blocks : self._tail], num_blocks, out=self._place)
        # Only `remove` reads `_place`, so pushes leave it stale outside these bounds.
        self._placed_from, self._placed_to = self._head, self._tail
        self.num_free_blocks = num_blocks - 1

    def get_all_free_blocks(self) -> Blocks:
        return PackedBlocks(self._handles, self._ids(), distinct=True)

    def pop_front(self, count: int) -> Ids:
        head = self._head
        ids = self._order[head : head + count].copy()
        span = count
        if self._tail - head != self.num_free_blocks and np.count_nonzero(ids) < count:
            ids, span = self._front_past_holes(count)
        self._head = head + span
        self.num_free_blocks -= count
        return ids

    def push_front(self, ids: Ids) -> None:
        if not (count := len(ids)):
            return
        if count > self._head:
            self._recentre()
        stop = self._head
        if stop > self._placed_from:
            self._placed_from = stop
        self._head = start = stop - count
        self._order[start:stop] = ids
        self.num_free_blocks += count

    def push_back(self, ids: Ids) -> None:
        if not (count := len(ids)):
            return
        if self._tail + count > len(self._order):
            self._recentre()
        start = self._tail
        self._tail = stop = start + count
        self._order[start:stop] = ids
        self.num_free_blocks += count

    def remove(self, ids: Ids) -> None:
        if not len(ids):
            return
        head, tail = self._head, self._tail
        for start, stop in ((head, self._placed_from), (max(head, self._placed_to), tail)):
            if start < stop:
                self._place[self._order[start:stop]] = np.arange(start, stop)
        self._placed_from, self._placed_to = head, tail
        self._order[self._place[ids]] = NULL_ID
        self.num_free_blocks -= len(ids)

    def _front_past_holes(self, count: int) -> tuple[Ids, int]:
        """The first `count` blocks, and the length of the stretch that they lie in."""
        queue, span = self._order[self._head : self._tail], 2 * count
        while len(places := queue[:span].nonzero()[0]) < count:
            span *= 2
        return queue[places[:count]], int(places[count - 1]) + 1

    def _ids(self) -> Ids:
        queue = self._order[self._head : self._tail]
        ids: Ids = queue[queue != NULL_ID]
        return ids

    def _recentre(self) -> None:
        ids = self._ids()
        self._head = self._tail = self._placed_from = self._placed_to = len(self._place)
        self.num_free_blocks = 0
        self.push_back(ids)
