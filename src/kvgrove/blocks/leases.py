"""From how soon each kind of block returns to how long it is worth keeping.

Keeping a kind's blocks up to some age earns the share of them that return by then, and costs the
time that they sit in the cache. Given a rent for that time, each kind has a best age. The rent is
raised until all kinds together just fit.
"""

from typing import NamedTuple

import numpy as np

from kvgrove.blocks.arrays import Floats, Ids
from kvgrove.blocks.reuse_stats import BINS_PER_DOUBLING, LifeTable

# How many reuses it takes to move a kind away from the average: at all ages, and at one age.
_PRIOR_OVERALL, _PRIOR_AT_AGE = 2.0, 8.0
# The estimates are noisy, so a departure from LRU must pay even if its gains turn out this much
# smaller, and its losses this much larger.
_MARGIN = 0.25
_BISECTIONS = 20


class Leases(NamedTuple):
    """How much longer than under LRU to keep each kind. Negative means sooner gone.

    The kind at the margin does not fit whole. Keeping some of it until it returns beats evicting
    all of it just before, so a share of chains get the longer leases and the rest the shorter.
    """

    shorter: Ids  # [K]
    longer: Ids  # [K]
    share: float

    @classmethod
    def none(cls, num_kinds: int) -> "Leases":
        return cls(np.zeros(num_kinds, np.int64), np.zeros(num_kinds, np.int64), 0.0)


def fit_leases(table: LifeTable) -> Leases:
    widths = np.diff(table.ages)
    known = np.count_nonzero(table.waited.sum(0) >= widths)  # ages that some wait has outlasted
    ages, widths = table.ages[: known + 1], widths[:known]
    hazards = _hazards(table.reuses[:, :known], table.waited[:, :known])
    waiting = np.exp(-_running_total(hazards * widths))
    earned = 1 - waiting
    cost = _running_total((waiting[:, 1:] + waiting[:, :-1]) / 2 * widths)

    # One block is released in each unit of time, so by Little's law a mean cost is a block count.
    filled = table.shares @ cost
    if filled[-1] <= table.room:
        return Leases.none(len(table.shares))  # nothing that we know of has to leave
    gain = earned - earned[:, np.searchsorted(filled, table.room), None]
    gain -= _MARGIN * np.abs(gain)
    beyond_lru = (ages - np.interp(table.room, filled, ages)).astype(np.int64)
    shorter, longer, share = _fill(table.shares, gain, cost / ages[-1], table.room / ages[-1])
    return Leases(beyond_lru[shorter], beyond_lru[longer], share)


def _hazards(reuses: Floats, waited: Floats) -> Floats:
    """[K, A]: the rate of reuse, as that of all kinds times a smooth factor for each kind."""
    average = reuses.sum(0) / waited.sum(0)
    expected = waited * average
    overall = (reuses.sum(1) + _PRIOR_OVERALL) / (expected.sum(1) + _PRIOR_OVERALL)
    doublings = np.arange(len(average)) / BINS_PER_DOUBLING
    nearby = np.exp(-((doublings[:, None] - doublings) ** 2) / 2)
    factor = (reuses @ nearby + _PRIOR_AT_AGE) / (
        expected @ nearby + _PRIOR_AT_AGE / overall[:, None]
    )
    hazards: Floats = average * factor
    return hazards


def _fill(shares: Floats, gain: Floats, cost: Floats, room: float) -> tuple[Ids, Ids, float]:
    """Each kind's best bin just above and just below the rent that fills the room, and the mix."""
    kinds = np.arange(len(gain))

    def at_rent(log_rent: float) -> tuple[float, Ids]:
        best = np.argmax(gain - np.exp(log_rent) * cost, axis=1)
        return float(shares @ cost[kinds, best]), best

    low, high = -20.0, 20.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if at_rent(middle)[0] > room else (low, middle)
    (under, shorter), (over, longer) = at_rent(high), at_rent(low)
    return shorter, longer, (room - under) / (over - under) if over > under else 0.0


def _running_total(values: Floats) -> Floats:
    """[K, A] to [K, A + 1], starting from 0."""
    return np.hstack([np.zeros((len(values), 1)), values.cumsum(1)])
