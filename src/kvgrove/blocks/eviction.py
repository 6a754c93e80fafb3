"""The order in which cached blocks that nobody holds are given up: earliest deadline first.

A policy only sets deadlines. LRU's is the time of release; the learned policy adds a lease to it.
"""

import heapq
from itertools import pairwise

import numpy as np

from kvgrove.blocks.arrays import NO_IDS, Ids


class EvictionQueue:
    """Idle blocks by deadline. Blocks with equal deadlines leave in the order in which they came.

    Neighbours of a chain share a deadline, so the heap holds runs of blocks, not single ones.
    Removing a block only clears its ticket, and its run drops it later.
    """

    def __init__(self, num_blocks: int) -> None:
        self.size = 0
        self._runs: list[tuple[int, int, Ids]] = []  # deadline, ticket, blocks
        self._tickets = np.zeros(num_blocks, np.int64)  # the run that a block waits in, or 0
        self._last_ticket = 0
        self._removed = 0

    def push(self, blocks: Ids, deadlines: Ids) -> None:
        if not len(blocks):
            return
        cuts = (deadlines[1:] != deadlines[:-1]).nonzero()[0] + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(blocks)]):
            run = blocks[start:stop].copy()
            self._last_ticket += 1
            self._tickets[run] = self._last_ticket
            heapq.heappush(self._runs, (int(deadlines[start]), self._last_ticket, run))
        self.size += len(blocks)

    def remove(self, blocks: Ids) -> None:
        self._tickets[blocks] = 0
        self.size -= len(blocks)
        self._removed += len(blocks)
        if self._removed > len(self._tickets):
            self._sweep()

    def pop(self, count: int) -> Ids:
        taken = [NO_IDS]
        self.size -= count
        while count:
            deadline, ticket, run = self._runs[0]
            waiting = run[self._tickets[run] == ticket]
            self._removed -= len(run) - len(waiting)
            if len(waiting) > count:
                self._runs[0] = deadline, ticket, waiting[count:]
            else:
                heapq.heappop(self._runs)
            taken.append(waiting[:count])
            count -= len(taken[-1])
        return np.concatenate(taken)

    def _sweep(self) -> None:
        """Drop removed blocks, which would pile up in a cache that hits and never evicts."""
        runs = [(due, ticket, run[self._tickets[run] == ticket]) for due, ticket, run in self._runs]
        self._runs = [entry for entry in runs if len(entry[2])]
        heapq.heapify(self._runs)
        self._removed = 0
