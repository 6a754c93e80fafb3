"""The block copies that a cache's caller owes it, gathered into as few calls as are safe."""

from typing import Literal, NamedTuple

import numpy as np

from kvgrove.blocks.arrays import Ids

Kind = Literal["swap_out", "swap_in", "copy"]

# In the order of one round: each kind's source and destination memory.
_ROUTES: dict[Kind, tuple[str, str]] = {
    "swap_out": ("device", "host"),
    "swap_in": ("host", "device"),
    "copy": ("device", "device"),
}
_KINDS = tuple(_ROUTES)


class Transfer(NamedTuple):
    """One call of `swap_blocks` (device to host, or host to device) or of `copy_blocks`."""

    kind: Kind
    pairs: Ids  # [n, 2]: source, destination


class TransferLog:
    """Transfers run in rounds of three steps, one of each kind.

    The pairs of a step run at the same time. So a pair takes the first step of its kind that comes
    after the last write of its source, and after the last read or write of its destination.
    """

    def __init__(self) -> None:
        self.num_added = self.num_taken = 0
        self._steps: dict[int, list[tuple[int, int]]] = {}
        self._written: dict[tuple[str, int], int] = {}  # the last step that writes a block
        self._used: dict[tuple[str, int], int] = {}  # the last step that reads or writes it

    def add(self, kind: Kind, sources: list[int], destinations: list[int]) -> None:
        source_memory, destination_memory = _ROUTES[kind]
        phase = _KINDS.index(kind)
        for pair in zip(sources, destinations, strict=True):
            source, destination = (source_memory, pair[0]), (destination_memory, pair[1])
            step = 1 + max(self._written.get(source, -1), self._used.get(destination, -1))
            step += (phase - step) % len(_KINDS)
            self._steps.setdefault(step, []).append(pair)
            self._written[destination] = self._used[destination] = step
            self._used[source] = max(step, self._used.get(source, -1))
        self.num_added += len(sources)

    def take(self) -> list[Transfer]:
        transfers = [
            Transfer(_KINDS[step % len(_KINDS)], np.array(pairs, np.int64))
            for step, pairs in sorted(self._steps.items())
        ]
        self._steps, self._written, self._used = {}, {}, {}
        self.num_taken = self.num_added
        return transfers
