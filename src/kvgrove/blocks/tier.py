"""The blocks of one memory, device or host, as a prefix cache uses them."""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from kvgrove.blocks.arrays import NO_IDS, Ids
from kvgrove.blocks.eviction import EvictionQueue


class Content(NamedTuple):
    """What blocks held before they lost their names."""

    blocks: Ids
    keys: list[bytes]
    deadlines: Ids


_NOTHING = Content(NO_IDS, [], NO_IDS)


class Tier:
    """A block is held, or idle (findable until it is evicted), or empty. Empty ones go first."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.holders = np.zeros(num_blocks, np.int64)
        self.clear()

    def clear(self) -> None:
        """Forget what every block contains. Those that are held stay held."""
        self.deadlines = np.zeros(self.num_blocks, np.int64)
        self.named = np.zeros(self.num_blocks, np.bool_)
        self.block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._empty: list[int] = np.flatnonzero(self.holders == 0)[::-1].tolist()  # a stack
        self._idle = EvictionQueue(self.num_blocks)

    @property
    def num_free(self) -> int:
        return len(self._empty) + self._idle.size

    def find(self, keys: list[bytes]) -> Ids:
        """The blocks of `keys`, up to the first that is missing."""
        found = takewhile(self.block_of.__contains__, keys)
        return np.array(list(map(self.block_of.__getitem__, found)), np.int64)

    def take(self, count: int) -> tuple[Ids, Content]:
        """Hold `count` free blocks, and say what was evicted for them, least valuable first."""
        empty = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        blocks, evicted = np.array(empty, np.int64), _NOTHING
        if count > len(empty):
            victims = self._idle.pop(count - len(empty))
            evicted = self.unname(victims)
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

    def name(self, blocks: list[int], keys: list[bytes]) -> None:
        """Make held blocks findable by keys that no block of this tier has."""
        for block, key in zip(blocks, keys, strict=True):  # decoding names one block at a time
            self.block_of[key], self._key_of[block], self.named[block] = block, key, True

    def adopt(self, blocks: Ids, keys: list[bytes], deadlines: Ids) -> None:
        """As `name`, for content that comes from the other tier with its deadlines."""
        self.name(blocks.tolist(), keys)
        self.deadlines[blocks] = deadlines

    def unname(self, blocks: Ids) -> Content:
        """Take the keys and deadlines from blocks that are not idle, and return them."""
        deadlines = self.deadlines[blocks]
        self.named[blocks], self.deadlines[blocks] = False, 0
        keys = list(map(self._key_of.pop, blocks.tolist()))
        for key in keys:
            del self.block_of[key]
        return Content(blocks, keys, deadlines)
