"""Which blocks of a pool hold which hash."""

import numpy as np


class HashIndex:
    """Several blocks may have one hash; the earliest that survives is the one that is found."""

    def __init__(self, num_blocks: int) -> None:
        self.first: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.hashed = np.zeros(num_blocks, np.bool_)  # `hash_of`'s keys, for whole batches
        self._later: dict[bytes, dict[int, None]] = {}  # ordered sets, and rare

    def __len__(self) -> int:
        return len(self.first)

    def add(self, blocks: list[int], hashes: list[bytes]) -> None:
        self.hashed[blocks] = True
        self.hash_of.update(zip(blocks, hashes, strict=True))
        for block, block_hash in zip(blocks, hashes, strict=True):
            if self.first.setdefault(block_hash, block) != block:
                self._later.setdefault(block_hash, {})[block] = None

    def remove(self, blocks: list[int]) -> list[bytes]:
        """Take the hashes from `blocks`, which all have one, and return them."""
        self.hashed[blocks] = False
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
        self.hashed[:] = False
        for table in (self.first, self.hash_of, self._later):
            table.clear()
