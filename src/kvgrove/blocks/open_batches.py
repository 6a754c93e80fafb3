"""Keeps a batch's blocks from other requests until it is committed or dropped."""

from weakref import ref

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.batch import Receipt
from kvgrove.blocks.sequence import CachedSequence
from kvgrove.blocks.tier import Tier


class OpenBatches:
    """The batches that may yet be launched.

    Holding every block of every batch would cost each step its whole table. So a batch relies on
    its sequences, and becomes the holder of a block only when one of them lets go of it.
    """

    def __init__(self, device: Tier) -> None:
        self._device = device
        self._held: dict[ref[Receipt], list[Ids]] = {}

    def open(self, receipt: Receipt) -> None:
        self._held[ref(receipt)] = []

    def close(self, receipt: Receipt) -> None:
        self._close(ref(receipt))

    def close_forgotten(self) -> None:
        """Close those that the caller no longer has. A finalizer could strike in mid-call."""
        for key in [key for key in self._held if key() is None]:
            self._close(key)

    def reach(self, sequence: CachedSequence) -> int:
        """How many of the sequence's tokens an open batch reads or writes."""
        return max((_stop(key, sequence) for key in self._held), default=0)

    def take_over(self, sequence: CachedSequence, first: int, blocks: Ids) -> None:
        """Hold what open batches name of `blocks`, the sequence's from column `first` on."""
        for key, held in self._held.items():
            if (count := -(-_stop(key, sequence) // sequence._chain.block_size) - first) > 0:
                self._device.hold(blocks[:count])
                held.append(blocks[:count])

    def _close(self, key: ref[Receipt]) -> None:
        for blocks in self._held.pop(key, ()):
            self._device.drop(blocks[::-1])


def _stop(key: ref[Receipt], sequence: CachedSequence) -> int:
    return 0 if (receipt := key()) is None else receipt.stop_of.get(sequence, 0)
