"""Which blocks of a pool hold which hash."""

import numpy as np

from kvgrove.blocks.arrays import NO_IDS, Ids


class HashIndex:
    """Several blocks may have one hash; the earliest that survives is the one that is found."""

    def __init__(self, num_blocks: int) -> None:
        self.first: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self._hashed = np.zeros(num_blocks, np.bool_)  # `hash_of`'s keys, for whole batches
        self._later: dict[bytes, dict[int, None]] = {}  # ordered sets, and rare

    def __len__(self) -> int:
        return len(self.first)

    def add(self, blocks: list[int], hashes: list[bytes]) -> None:
        self._hashed[blocks] = True
        self.hash_of.update(zip(blocks, hashes, strict=True))
        for block, block_hash in zip(blocks, hashes, strict=True):
            if self.first.setdefault(block_hash, block) != block:
                self._later.setdefault(block_hash, {})[block] = None

    def split(self, ids: Ids) -> tuple[Ids, Ids]:
        """The blocks that have a hash, and those that have none."""
        hashed = self._hashed[ids]
        flags = hashed.tobytes()  # much quicker to search than the array
        if True not in flags:
            return NO_IDS, ids
        return (ids[hashed], ids[~hashed]) if False in flags else (ids, NO_IDS)

    def remove(self, ids: Ids) -> list[bytes]:
        """Take the hashes from blocks that all have one, and return them."""
        self._hashed[ids] = False
        blocks = ids.tolist()
        hashes = list(map(self.hash_of.pop, blocks))
        for block, block_hash in zip(blocks, hashes, strict=True):
            later = self._later.get(block_hash)
            if later is None:
                del self.first[block_hash]
                continue
            if block in later:
                del later[block]
            else:
                heir = self.first[block_hash] = next(iter(later))
                del later[heir]
            if not later:
                del self._later[block_hash]
        return hashes

    def clear(self) -> None:
        self._hashed[:] = False
        for table in (self.first, self.hash_of, self._later):
            table.clear()
