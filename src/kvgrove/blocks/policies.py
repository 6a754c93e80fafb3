"""Eviction policies. Each gives released blocks a deadline, and the earliest is evicted first."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.keys import KEY_BYTES
from kvgrove.blocks.leases import Leases, fit_leases
from kvgrove.blocks.reuse_stats import ReuseStats


class Policy(Protocol):
    def requested(self, keys: list[bytes]) -> None:
        """Note that a prompt asked for these blocks, cached or not."""

    def deadlines(self, keys: list[bytes], num_prompt_blocks: int, num_held: int, room: int) -> Ids:
        """A deadline for each block of a chain that is being released.

        The first `num_held` have other holders. There is `room` for that many idle blocks in all.
        """


class LeastRecentlyUsed:
    """The deadline is the time of release."""

    def __init__(self, capacity: int) -> None:
        self._now = 0

    def requested(self, keys: list[bytes]) -> None:
        pass

    def deadlines(self, keys: list[bytes], num_prompt_blocks: int, num_held: int, room: int) -> Ids:
        self._now += 1
        return np.full(len(keys), self._now, np.int64)


# A block that was asked for again is of a kind by how often: 1, 2-3, 4-7, or more. Any other is of
# a kind by what it follows, by whether it was generated, and by how many such blocks came with it.
_REUSE_LEVELS = 4
_CONTEXTS = 3  # follows a block that was reused once (a conversation), 2-3 times, or neither
_SIZES = 6  # powers of 4
_NUM_KINDS = _REUSE_LEVELS + _CONTEXTS * 2 * _SIZES

_HISTORY_PER_BLOCK = 16  # keys remembered for each block of capacity
_MIN_HISTORY = 1024
_FITS_PER_HISTORY = 64


class Learned:
    """The deadline is the time of release plus a lease, which is learned for each kind of block.

    Time counts blocks released. A history much longer than the cache shows how long blocks of each
    kind wait until they are asked for again, whether or not they were evicted meanwhile. With
    nothing learned yet, or with all kinds alike, the leases are equal and the policy is LRU.
    """

    def __init__(self, capacity: int) -> None:
        size = max(_HISTORY_PER_BLOCK * capacity, _MIN_HISTORY)
        # A key has one slot, and overwrites whatever was there. A mix-up costs only accuracy.
        self._fingerprints = np.zeros(size, np.uint32)
        self._reuses = np.zeros(size, np.uint8)
        self._reuse_stats = ReuseStats(_NUM_KINDS, size)
        self._leases = Leases.none(_NUM_KINDS)
        self._now = self._fitted_at = 0

    def requested(self, keys: list[bytes]) -> None:
        slots, fingerprints = self._locate(keys)
        known = slots[self._fingerprints[slots] == fingerprints]
        self._reuses[known] += self._reuses[known] < 2**_REUSE_LEVELS
        self._reuse_stats.end_waits(known, self._now, reused=True)

    def deadlines(self, keys: list[bytes], num_prompt_blocks: int, num_held: int, room: int) -> Ids:
        slots, fingerprints = self._locate(keys)
        reuses = self._reuses[slots] * (self._fingerprints[slots] == fingerprints)
        # A block was asked for at least as often as its children, even if its slot was taken.
        reuses = np.maximum.accumulate(reuses[::-1])[::-1]
        kinds = _kinds(reuses, num_prompt_blocks)
        self._fingerprints[slots], self._reuses[slots] = fingerprints, reuses

        self._reuse_stats.end_waits(slots, self._now, reused=False)
        self._now += len(keys) - num_held
        self._reuse_stats.begin_waits(slots[num_held:], kinds[num_held:], self._now, room)
        if self._now - self._fitted_at >= len(self._fingerprints) // _FITS_PER_HISTORY:
            self._leases = fit_leases(self._reuse_stats.summarize(self._now))
            self._fitted_at = self._now
        shorter, longer, share = self._leases
        lottery = fingerprints[-1] / 2**32  # uniform, and the same in every run
        return (longer if lottery < share else shorter)[kinds] + self._now

    def _locate(self, keys: list[bytes]) -> tuple[Ids, Ids]:
        words = np.frombuffer(b"".join(keys), "<i8").reshape(-1, KEY_BYTES // 8)
        return words[:, 0] % len(self._fingerprints), words[:, 1] & 0xFFFFFFFF


def _kinds(reuses: Ids, num_prompt_blocks: int) -> Ids:
    """The kind of each block of a chain, from counts of reuse that never rise along it."""
    kinds: Ids = np.minimum(np.frexp(reuses)[1], _REUSE_LEVELS).astype(np.int64) - 1
    reused = int(np.count_nonzero(reuses))
    context = min(int(kinds[reused - 1]), _CONTEXTS - 1) if reused else _CONTEXTS - 1
    edge = max(reused, num_prompt_blocks)
    for generated, new in enumerate((kinds[reused:edge], kinds[edge:])):
        size = min((len(new).bit_length() - 1) // 2, _SIZES - 1)
        new[:] = _REUSE_LEVELS + (2 * context + generated) * _SIZES + size
    return kinds


POLICIES: dict[str, Callable[[int], Policy]] = {"lru": LeastRecentlyUsed, "learned": Learned}
