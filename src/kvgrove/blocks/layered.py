"""A prefix cache for models whose layers remember the past in different ways.

Full attention keeps every block, which `PrefixCache` sees to. Each other kind of layer keeps less,
in a cache of its own that follows the same sequences. A hit reaches as far as all of them can go.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.batch import Batch
from kvgrove.blocks.keys import Tokens
from kvgrove.blocks.limits import MAX_BLOCKS, OutOfBlocksError
from kvgrove.blocks.prefix_cache import PrefixCache
from kvgrove.blocks.sequence import CachedSequence, Span
from kvgrove.blocks.states import States
from kvgrove.blocks.store import Store
from kvgrove.blocks.transfers import Transfer
from kvgrove.blocks.windows import Window

_KEYS_PER_BLOCK = 8  # that are remembered where no layer has full attention


class LayerCache(Protocol):
    """What one kind of layer holds for each sequence. What is shared is copied when written."""

    def reach(self, keys: list[bytes]) -> int:
        """The most of these blocks after which it could take up a sequence."""

    def start(self, sequence: CachedSequence, keys: list[bytes]) -> None:
        """Take up a sequence after these blocks."""

    def prepare(self, spans: Sequence[Span]) -> None:
        """Find room to compute these, or raise `OutOfBlocksError`. A second call adds nothing."""

    def places(self, spans: Sequence[Span], batch: Batch) -> tuple[list[NDArray[np.int32]], Ids]:
        """Its block tables for a batch, and its rows of `LayeredBatch.places`."""

    def commit(self, spans: Sequence[Span]) -> None: ...

    def fork(self, sequence: CachedSequence, forks: list[CachedSequence]) -> None: ...

    def can_truncate(self, sequence: CachedSequence, length: int) -> bool: ...

    def truncate(self, sequence: CachedSequence, length: int) -> None: ...

    def release(self, sequence: CachedSequence) -> None: ...


@dataclass(frozen=True, eq=False)
class LayeredBatch(Batch):
    tables: list[NDArray[np.int32]]  # `block_table`, and then one like it for each window
    # Each [T]: the slots by each table. Then, if there are states, those that the rows start from
    # and those that they leave, in the first B entries.
    places: list[Ids]


class LayeredCache(PrefixCache):
    """For one batch at a time, which is launched before the cache is next called.

    Args:
        windows: one for each block table besides the first. All tables share the blocks, so a
            table stands for as many layers as fill a block.
        has_full: whether the first table has any layers. If not, it takes none of the blocks.
        num_states: slots for the state of recurrent layers, each for all of them.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        *,
        num_host_blocks: int = 0,
        windows: Sequence[int] = (),
        has_full: bool = True,
        num_states: int = 0,
    ) -> None:
        if has_full:
            super().__init__(num_blocks, block_size, num_host_blocks=num_host_blocks)
            self._pool = self._store
        else:
            num_keys = _KEYS_PER_BLOCK * (num_blocks + num_host_blocks)
            super().__init__(min(num_keys, MAX_BLOCKS), block_size)
            self._pool = Store(num_blocks, num_host_blocks, self._store.policy)
        self._has_full = has_full
        self._windows = [Window(self._pool, block_size, *each) for each in Counter(windows).items()]
        self.states = States(num_states, block_size) if num_states else None
        self._kinds: list[LayerCache] = [*self._windows, *filter(None, [self.states])]

        lengths = range(1, self.num_blocks + 1)
        longest = bisect_left(lengths, True, key=lambda each: self._demand(each) > num_blocks)
        self.max_length = longest * block_size  # of a sequence that has the cache to itself
        self.min_capacity = num_blocks // (has_full + len(windows)) * block_size  # in tokens

    def has_room(self, tokens: int, rows: int) -> bool:
        """For `tokens` more of one sequence, and then another block in each of `rows`."""
        blocks = tokens // self.block_size
        if blocks + rows > self.num_free_blocks:
            return False
        return self._demand(blocks) + rows * self._demand(1) <= self._pool.device.num_free

    def make_room(self, sequence: CachedSequence, count: int) -> int:
        """How many of its next `count` pending tokens the next batch can take. Maybe none."""
        start = sequence.num_committed
        if self.states:
            count = min(count, self.states.next_stop(sequence) - start)
        while count:
            try:
                # For all windows at once, or one would keep the blocks that another needs.
                lacking = sum(each.lacks(sequence, start + count) for each in self._windows)
                self._pool.require("the step", lacking)
                self._prepare([(sequence, start, start + count)])
                break
            except OutOfBlocksError:
                count //= 2
        return count

    def coming(self, sequence: CachedSequence, keys: list[bytes]) -> list[bytes]:
        """Those of its prompt's `keys` that a hit will reach once it has computed them."""
        if self.states:
            return self.states.coming(sequence, keys)
        return keys[sequence.num_committed // self.block_size :]

    def can_truncate(self, sequence: CachedSequence, length: int) -> bool:
        """Whether every kind of layer still has what it had after `length` tokens."""
        return length >= sequence.num_committed or all(
            kind.can_truncate(sequence, length) for kind in self._kinds
        )

    def append_each(self, sequences: Iterable[CachedSequence], tokens: Tokens) -> None:
        if self._kinds:
            sequences = self._check_rows(sequences)
            self._prepare([(each, each.num_committed, len(each) + 1) for each in sequences])
        super().append_each(sequences, tokens)

    def fork(self, sequence: CachedSequence, n: int = 1) -> list[CachedSequence]:
        forks = super().fork(sequence, n)
        for kind in self._kinds:
            kind.fork(sequence, forks)
        return forks

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        if not self.can_truncate(sequence, length):
            raise ValueError(f"length must be one that all layers can go back to, got {length}")
        goes_back = length < sequence.num_committed
        super().truncate(sequence, length)
        for kind in self._kinds if goes_back else ():
            kind.truncate(sequence, length)

    def release(self, sequence: CachedSequence) -> None:
        super().release(sequence)
        for kind in self._kinds:
            kind.release(sequence)

    def take_transfers(self) -> list[Transfer]:
        transfers = super().take_transfers()
        return transfers if self._has_full else self._pool.transfers.take()

    def batch(
        self, sequences: Iterable[CachedSequence], query_lens: Iterable[int] | None = None
    ) -> LayeredBatch:
        """This may add transfers, so take them after it."""
        batch = super().batch(sequences, query_lens)
        tables, places = [batch.block_table], [batch.slots]
        if self._kinds:
            self._prepare(spans := self._spans(batch))
            for kind in self._kinds:
                own_tables, own_places = kind.places(spans, batch)
                tables += own_tables
                places.extend(own_places)
        return LayeredBatch(**vars(batch), tables=tables, places=places)

    def commit(self, batch: Batch) -> None:
        spans = self._spans(batch) if self._kinds else []
        super().commit(batch)
        for kind in self._kinds:
            kind.commit(spans)

    def reset(self) -> None:
        super().reset()
        self._pool.clear()
        if self.states:
            self.states.clear()

    def _demand(self, blocks: int) -> int:
        """The least that a sequence of so many blocks needs of the pool."""
        return blocks * self._has_full + sum(each.demand(blocks) for each in self._windows)

    def _spans(self, batch: Batch) -> list[Span]:
        receipt = self._receipt_of(batch)
        rows = zip(receipt.sequences, receipt.stops, strict=True)
        return [(each, each._num_committed, stop) for each, stop in rows if each in self._live]

    def _prepare(self, spans: Sequence[Span]) -> None:
        for kind in self._kinds:
            kind.prepare(spans)

    def _reach(self, keys: list[bytes]) -> int:
        reach, before = super()._reach(keys), None
        while reach != before:
            before = reach
            for kind in self._kinds:
                reach = kind.reach(keys[:reach])
        return reach

    def _start(self, sequence: CachedSequence, reusable: list[bytes]) -> None:
        if not self._kinds:
            return super()._start(sequence, reusable)
        if len(sequence) > self.max_length:
            sizes = (self._demand(self._blocks_for(len(sequence))), self._pool.device.num_free)
            raise OutOfBlocksError.of("the prompt", *sizes)
        seen, hit = super()._reach(reusable), reusable[: self._reach(reusable)]
        names = [name for each in self._windows for name in each.names_before(hit)]
        # Room for one table's blocks must not be made by evicting those of another.
        with self._store.holding(hit) as full_on_host, self._pool.holding(names) as on_host:
            new = self._blocks_for(len(sequence)) - len(hit) + full_on_host
            self._pool.require("the prompt", new * self._has_full + on_host)
            super()._start(sequence, hit)
            for kind in self._kinds:
                kind.start(sequence, hit)
        if self.states:  # where it parts with an earlier prompt, and where it ends
            self.states.save_at(sequence, [seen, len(reusable)])
