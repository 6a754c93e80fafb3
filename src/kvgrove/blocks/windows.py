"""The blocks of layers with a sliding window. Those behind it are cached, but not held."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvgrove.blocks.arrays import NO_IDS, Ids
from kvgrove.blocks.batch import Batch
from kvgrove.blocks.sequence import CachedSequence, Span
from kvgrove.blocks.store import Store


@dataclass(slots=True)
class _Held:
    first: int  # the column of `blocks[0]`
    blocks: Ids  # [columns, tables]
    may_share: bool = False  # the block that it writes next


def blocks_spanned(window: int, block_size: int) -> int:
    return -(-window // block_size) + 1


class Window:
    """A `LayerCache` for `num_tables` groups of layers that see `size` tokens."""

    def __init__(self, store: Store, block_size: int, size: int, num_tables: int) -> None:
        self._store, self._block_size, self._size = store, block_size, size
        self._tags = [b"window %d %d" % (size, table) for table in range(num_tables)]
        self._held: dict[CachedSequence, _Held] = {}

    def demand(self, blocks: int) -> int:
        """What a sequence of so many blocks needs, if its steps are short."""
        return len(self._tags) * min(blocks, blocks_spanned(self._size, self._block_size))

    def lacks(self, sequence: CachedSequence, stop: int) -> int:
        """The blocks that it has yet to get, to compute up to `stop`."""
        held = self._held[sequence]
        return len(self._tags) * max(self._columns(held, stop) - len(held.blocks), 0)

    def names_before(self, keys: list[bytes]) -> list[bytes]:
        """Of the blocks that the token after `keys` sees."""
        return self._names(keys[self._first_seen(len(keys) * self._block_size) :])

    def reach(self, keys: list[bytes]) -> int:
        reach = column = len(keys)
        while column > self._first_seen(reach * self._block_size):
            column -= 1
            if not all(keys[column] + tag in self._store for tag in self._tags):
                reach = column
        return reach

    def start(self, sequence: CachedSequence, keys: list[bytes]) -> None:
        blocks = self._store.fetch_each(self.names_before(keys)).reshape(-1, len(self._tags))
        self._held[sequence] = _Held(len(keys) - len(blocks), blocks)

    def prepare(self, spans: Sequence[Span]) -> None:
        growing = []
        for sequence, start, stop in spans:
            held = self._held[sequence]
            if held.may_share:
                self._unshare(held, start)
            if (missing := self._columns(held, stop) - len(held.blocks)) > 0:
                growing.append((held, missing))
        new = self._allocate(sum(missing for _, missing in growing))
        for held, missing in growing:
            held.blocks, new = np.concatenate([held.blocks, new[:missing]]), new[missing:]

    def places(self, spans: Sequence[Span], batch: Batch) -> tuple[list[NDArray[np.int32]], Ids]:
        tables = np.zeros((len(self._tags), *batch.block_table.shape), np.int32)
        for row, (sequence, _, stop) in enumerate(spans):
            held, end = self._held[sequence], -(-stop // self._block_size)
            tables[:, row, held.first : end] = held.blocks[: end - held.first].T
        rows = np.arange(len(spans)).repeat(batch.query_lens)
        columns, offsets = np.divmod(batch.positions, self._block_size)
        return list(tables), tables[:, rows, columns].astype(np.int64) * self._block_size + offsets

    def commit(self, spans: Sequence[Span]) -> None:
        size, unwanted = self._block_size, []
        for sequence, start, stop in spans:
            held = self._held[sequence]
            for column in range(start // size, stop // size):
                unwanted += self._publish(held.blocks[column - held.first], sequence._keys[column])
            if (behind := self._first_seen(stop) - held.first) > 0:
                unwanted.append(held.blocks[:behind].ravel())
                held.first, held.blocks = held.first + behind, held.blocks[behind:]
        if unwanted:
            self._store.let_go(np.concatenate(unwanted))

    def fork(self, sequence: CachedSequence, forks: list[CachedSequence]) -> None:
        held = self._held[sequence]
        written = held.blocks[: self._columns(held, sequence.num_committed)]
        self._store.device.hold(written.ravel(), len(forks))
        held.may_share = True
        self._held |= {fork: _Held(held.first, written.copy(), True) for fork in forks}

    def can_truncate(self, sequence: CachedSequence, length: int) -> bool:
        return self._first_seen(length) >= self._held[sequence].first

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        held = self._held[sequence]
        keep = self._columns(held, length)
        self._store.let_go(held.blocks[keep:].ravel())
        held.blocks, held.may_share = held.blocks[:keep], True

    def release(self, sequence: CachedSequence) -> None:
        self._store.let_go(self._held.pop(sequence).blocks.ravel())

    def _first_seen(self, position: int) -> int:
        """The first column that the token at `position` sees."""
        return max(position + 1 - self._size, 0) // self._block_size

    def _columns(self, held: _Held, length: int) -> int:
        return -(-length // self._block_size) - held.first

    def _names(self, keys: list[bytes]) -> list[bytes]:
        return [key + tag for key in keys for tag in self._tags]

    def _allocate(self, columns: int) -> Ids:
        self._store.require("the window", count := columns * len(self._tags))
        return (self._store.allocate(count) if count else NO_IDS).reshape(-1, len(self._tags))

    def _unshare(self, held: _Held, position: int) -> None:
        """Before a write in the middle of a block that others hold, or may find."""
        if position % self._block_size:
            device, column = self._store.device, position // self._block_size - held.first
            old = held.blocks[column].copy()
            if (device.holders[old] > 1).any() or device.named[old].any():
                held.blocks[column] = new = self._allocate(1)[0]
                self._store.transfers.add("copy", old.tolist(), new.tolist())
                self._store.let_go(old)
        held.may_share = False

    def _publish(self, blocks: Ids, key: bytes) -> list[Ids]:
        """A column moves onto the blocks of whoever computed it first. Returns those it leaves."""
        left = []
        for table, block in enumerate(blocks.tolist()):
            if len(theirs := self._store.publish([block], [key + self._tags[table]])):
                blocks[table] = theirs[0]
                left.append(np.array([block]))
        return left
