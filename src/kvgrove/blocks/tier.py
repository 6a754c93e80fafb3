"""The blocks of one memory, device or host, as a prefix cache uses them."""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from kvgrove.blocks.arrays import NO_IDS, Ids
from kvgrove.blocks.eviction import EvictionQueue


class Evicted(NamedTuple):
    """What blocks held before they were reused, least valuable first."""

    blocks: Ids
    keys: list[bytes]
    deadlines: Ids


_NOTHING = Evicted(NO_IDS, [], NO_IDS)


class Tier:
    """A block is held, or idle (findable until it is evicted), or empty. Empty ones go first."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.holders = np.zeros(num_blocks, np.int64)
        self.deadlines = np.zeros(num_blocks, np.int64)
        self.named = np.zeros(num_blocks, np.bool_)
        self.block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._empty = list(range(num_blocks - 1, -1, -1))  # a stack
        self._idle = EvictionQueue(num_blocks)

    @property
    def num_free(self) -> int:
        return len(self._empty) + self._idle.size

    def find(self, keys: list[bytes]) -> Ids:
        """The blocks of `keys`, up to the first that is missing."""
        found = takewhile(self.block_of.__contains__, keys)
        return np.array(list(map(self.block_of.__getitem__, found)), np.int64)

    def take(self, count: int) -> tuple[Ids, Evicted]:
        """Hold `count` free blocks, and say what had to be evicted for them."""
        empty = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        blocks, evicted = np.array(empty, np.int64), _NOTHING
        if count > len(empty):
            victims = self._idle.pop(count - len(empty))
            evicted = Evicted(victims, self.unname(victims), self.deadlines[victims])
            blocks = np.concatenate([blocks, victims])
        self.holders[blocks] = 1
        return blocks, evicted

    def hold(self, blocks: Ids, times: int = 1) -> None:
        """Add holders to blocks that are held or idle."""
        self._idle.remove(blocks[self.holders[blocks] == 0])
        self.holders[blocks] += times

    def drop(self, blocks: Ids) -> None:
        """Take a holder from each block. Of equal deadlines, the first is evicted first."""
        self.holders[blocks] -= 1
        freed = blocks[self.holders[blocks] == 0]
        named = self.named[freed]
        self._empty += freed[~named].tolist()
        self._idle.push(freed[named], self.deadlines[freed[named]])

    def name(self, blocks: Ids, keys: list[bytes], deadlines: Ids | int = 0) -> None:
        """Make held blocks findable by keys that no block of this tier has."""
        ids = blocks.tolist()
        self.named[blocks] = True
        self.deadlines[blocks] = deadlines
        self.block_of.update(zip(keys, ids, strict=True))
        self._key_of.update(zip(ids, keys, strict=True))

    def unname(self, blocks: Ids) -> list[bytes]:
        """Take the keys from blocks that are not idle, and return them."""
        self.named[blocks] = False
        keys = list(map(self._key_of.pop, blocks.tolist()))
        for key in keys:
            del self.block_of[key]
        return keys
