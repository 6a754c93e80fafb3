"""How long released blocks wait until they are asked for again: a life table for each kind."""

from dataclasses import dataclass

import numpy as np

from kvgrove.blocks.arrays import NO_IDS, Floats, Ids

BINS_PER_DOUBLING = 4
_SHORTEST, _LONGEST = -10, 2  # ages, as powers of two of the history's size
_MAX_WATCHED = 2**14  # slots are hashes, so the first are a fair sample, and the cost is bounded
_NOT_WAITING = -1


@dataclass(frozen=True)
class LifeTable:
    """For K kinds and A bins of age."""

    ages: Floats  # [A + 1], the edges of the bins
    reuses: Floats  # [K, A], waits that ended in a request at that age
    waited: Floats  # [K, A], time spent waiting at that age, however the wait ended
    shares: Floats  # [K], of all blocks released
    room: float  # for idle blocks, on average


class ReuseStats:
    """Watches the slots of a history. Old evidence fades over the length of that history.

    Waits that are still running, or were cut short when their slot was taken, count for the time
    that they lasted. Leaving them out would make every kind look quick to return.
    """

    def __init__(self, num_kinds: int, history_size: int) -> None:
        steps = np.arange(_SHORTEST * BINS_PER_DOUBLING, _LONGEST * BINS_PER_DOUBLING + 1)
        self._ages = np.append(0, history_size * 2 ** (steps / BINS_PER_DOUBLING))
        self._memory = history_size
        watched = min(history_size, _MAX_WATCHED)
        self._since = np.full(watched, _NOT_WAITING, np.int64)
        self._kinds = np.zeros(watched, np.int64)
        self._weights = np.zeros(watched)
        self._ended = [self._waits(NO_IDS, 0, reused=False)]
        self._totals = np.zeros((2, num_kinds, len(steps)))  # reuses and waited, of ended waits
        self._released = np.zeros(num_kinds)
        self._room = 0.0  # summed over the blocks in `_released`
        self._summarized_at = 0

    def begin_waits(self, slots: Ids, kinds: Ids, now: int, room: int) -> None:
        self._released += np.bincount(kinds, minlength=len(self._released))
        self._room += room * len(kinds)
        watched = slots < len(self._since)
        slots, kinds = slots[watched], kinds[watched]
        self._since[slots], self._kinds[slots] = now, kinds
        # Neighbours in a chain return together, so between them they are one observation.
        self._weights[slots] = 1 / np.bincount(kinds)[kinds]

    def end_waits(self, slots: Ids, now: int, reused: bool) -> None:
        slots = slots[slots < len(self._since)]
        slots = slots[self._since[slots] != _NOT_WAITING]
        if len(slots):
            self._ended.append(self._waits(slots, now, reused))
            self._since[slots] = _NOT_WAITING

    def summarize(self, now: int) -> LifeTable:
        fade = float(np.exp((self._summarized_at - now) / self._memory))
        self._totals = fade * self._totals + self._tabulate(np.hstack(self._ended), now)
        running = self._waits((self._since != _NOT_WAITING).nonzero()[0], now, reused=False)
        reuses, waited = self._totals + self._tabulate(running, now)
        released = self._released.sum()
        table = LifeTable(
            self._ages, reuses, waited, self._released / released, self._room / released
        )
        del self._ended[1:]
        self._released *= fade
        self._room *= fade
        self._summarized_at = now
        return table

    def _waits(self, slots: Ids, now: int, reused: bool) -> Floats:
        """[5, n]: the kind, start, length, weight and outcome of each wait."""
        since, outcomes = self._since[slots], np.full(len(slots), reused)
        return np.array([self._kinds[slots], since, now - since, self._weights[slots], outcomes])

    def _tabulate(self, waits: Floats, now: int) -> Floats:
        kinds, since, ages, weights, reused = waits
        weights = weights * np.exp((since - now) / self._memory)
        reused = reused * (ages <= self._ages[-1])
        ages = np.minimum(ages, self._ages[-1])
        bins = np.searchsorted(self._ages[1:], ages)
        shape = self._totals.shape[1:]
        cells = kinds.astype(np.int64) * shape[1] + bins
        reuses, last_seen, partly = (
            np.bincount(cells, values, self._totals[0].size).reshape(shape)
            for values in (weights * reused, weights, weights * (ages - self._ages[bins]))
        )
        outlived = last_seen[:, ::-1].cumsum(1)[:, ::-1] - last_seen
        return np.array([reuses, outlived * np.diff(self._ages) + partly])
