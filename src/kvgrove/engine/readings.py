"""The scores that are wanted of tokens which are given, not drawn."""

from dataclasses import dataclass

from kvgrove.blocks.arrays import Ids


@dataclass(eq=False)
class Readings:
    """Each entry is a position in a row, and a token to score by the logits there.

    Steps take the entries in order, so a preempted row need not compute the earlier ones again.
    """

    positions: Ids  # sorted
    targets: Ids
    top: int  # how many of the likeliest tokens to list too
    temperature: float = 1.0
    taken: int = 0

    @property
    def next_position(self) -> int | None:
        """No cache hit may reach past it, since the cache holds no logits."""
        return int(self.positions[self.taken]) if self.taken < len(self.positions) else None

    def limit(self, stop: int, budget: int) -> int:
        """`stop`, or an earlier one that leaves about `budget` entries to take."""
        if self.taken + budget >= len(self.positions):
            return stop
        first, beyond = self.positions[[self.taken, self.taken + budget]].tolist()
        return min(stop, int(max(beyond, first + (budget > 0))))

    def take(self, stop: int) -> slice:
        """The entries that are left before position `stop`."""
        start, self.taken = self.taken, max(int(self.positions.searchsorted(stop)), self.taken)
        return slice(start, self.taken)
