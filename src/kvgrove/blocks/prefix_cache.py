"""Tokens in, block tables and slots out."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.batch import Batch, Receipt, pack, row_stops
from kvgrove.blocks.keys import Chain, Image, Label, Lora, Tokens, as_tokens, check_length
from kvgrove.blocks.limits import MAX_BLOCKS, MAX_FORKED_TOKENS, MAX_FORKS, MAX_TOKENS
from kvgrove.blocks.open_batches import OpenBatches
from kvgrove.blocks.policies import POLICIES
from kvgrove.blocks.sequence import CachedSequence, Pin
from kvgrove.blocks.store import CacheStats, Store
from kvgrove.blocks.transfers import Transfer
from kvgrove.runtime.scalars import check_int


class PrefixCache:
    """Decides which blocks of a paged KV cache hold which tokens. It never touches the KV itself.

    A step is: `admit`, `append` or `fork`; run what `take_transfers` returns; compute a `batch`;
    `commit` it. A call that raises, for lack of blocks or any other reason, changes nothing.
    There is no locking.

    Args:
        num_blocks: blocks on the device. All are used, block 0 included.
        block_size: tokens in a block.
        eviction: "lru", or "learned", which keeps longest what has tended to come back.
        num_host_blocks: blocks in host memory, where evicted blocks wait for another hit.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int = 16,
        *,
        eviction: str = "lru",
        num_host_blocks: int = 0,
    ) -> None:
        self.num_blocks = check_int("num_blocks", num_blocks, 1, MAX_BLOCKS)
        self.block_size = check_int("block_size", block_size, 1, MAX_TOKENS)
        self.num_host_blocks = check_int("num_host_blocks", num_host_blocks, 0, MAX_BLOCKS)
        if not isinstance(eviction, str) or eviction not in POLICIES:
            expected = " or ".join(map(repr, POLICIES))
            raise ValueError(f"eviction must be {expected}, got {eviction!r}")
        policy = POLICIES[eviction](self.num_blocks + self.num_host_blocks)
        self._store = Store(self.num_blocks, self.num_host_blocks, policy)
        self._batches = OpenBatches(self._store.device)
        self._live: set[CachedSequence] = set()
        self._pins: dict[Pin, CachedSequence] = {}

    @property
    def num_free_blocks(self) -> int:
        """Device blocks that no sequence, pin or batch holds, whether or not they are cached."""
        self._batches.close_forgotten()
        return self._store.device.num_free

    @property
    def stats(self) -> CacheStats:
        """A snapshot of the hit and eviction counters."""
        return replace(self._store.stats)

    def lookup(
        self,
        tokens: Tokens,
        *,
        salt: Label | None = None,
        lora: Lora | None = None,
        images: Iterable[Image] = (),
        max_cached: int | None = None,
    ) -> int:
        """How many tokens `admit` would find. Changes nothing, not even the order of eviction."""
        _, reusable = self._read_prompt(tokens, salt, lora, images, max_cached)
        return self._reach(reusable) * self.block_size

    def admit(
        self,
        tokens: Tokens,
        *,
        salt: Label | None = None,
        lora: Lora | None = None,
        images: Iterable[Image] = (),
        max_cached: int | None = None,
    ) -> CachedSequence:
        """Start a sequence, with blocks for its whole prompt. `num_cached` says how much was found.

        At least one token is left to compute, and at most `max_cached` are found. The other keyword
        arguments are those of `block_keys`.
        """
        self._batches.close_forgotten()
        sequence, reusable = self._read_prompt(tokens, salt, lora, images, max_cached)
        self._start(sequence, reusable)
        return sequence

    def append(self, sequence: CachedSequence, tokens: int | Tokens) -> None:
        """Add a token, or several, to be computed by a later batch."""
        self._check_live("sequence", sequence)
        is_one = isinstance(tokens, int) or getattr(tokens, "ndim", None) == 0
        new = as_tokens([tokens] if is_one else tokens)
        check_length(length := len(sequence._tokens) + len(new))
        self._batches.close_forgotten()
        missing = self._blocks_for(length) - len(sequence._blocks)
        if sequence._borrows_last_block and new:
            self._copy_last_block(sequence, missing)
        elif missing:
            self._store.require("the append", missing)
            sequence._blocks.fromlist(self._store.allocate(missing).tolist())
        sequence._tokens += new

    def append_each(self, sequences: Iterable[CachedSequence], tokens: Tokens) -> None:
        """Add one token to each sequence, or to none: a decode step, faster than by `append`."""
        rows, new, size = self._check_rows(sequences), as_tokens(tokens), self.block_size
        if len(new) != len(rows):
            raise ValueError(
                f"tokens must have {len(rows)} entries, one a sequence, got {len(new)}"
            )
        self._batches.close_forgotten()
        full = [sequence for sequence in rows if len(sequence._tokens) % size == 0]
        borrowers = [sequence for sequence in rows if sequence._borrows_last_block]
        self._store.require("the step", len(full) + self._blocks_to_unshare(borrowers))
        for sequence in borrowers:
            self._copy_last_block(sequence, extra=0)
        for sequence, block in zip(full, self._store.allocate(len(full)).tolist(), strict=True):
            sequence._blocks.append(block)
        for sequence, token in zip(rows, new, strict=True):
            sequence._tokens.append(token)

    def fork(self, sequence: CachedSequence, n: int = 1) -> list[CachedSequence]:
        """Make `n` more sequences like this one, which share its full committed blocks.

        Each gets a copy of the partly filled block: see `take_transfers`. Fork after the commit,
        since every fork has to compute the pending tokens for itself.
        """
        self._check_live("sequence", sequence)
        n = check_int("n", n, 0, MAX_FORKS)
        if n * len(sequence) > MAX_FORKED_TOKENS:
            raise ValueError(
                f"n times the sequence's length must be at most {MAX_FORKED_TOKENS:,}, "
                f"got {n:,} times {len(sequence):,}"
            )
        if not n:
            return []
        store = self._store
        self._batches.close_forgotten()
        shared, rest = divmod(sequence._num_committed, self.block_size)
        private = len(sequence._blocks) - shared
        store.require("the fork", n * private)
        store.device.hold(_ids(sequence._blocks[:shared]), n)
        tails = store.allocate(n * private).reshape(n, private)
        if rest:
            store.transfers.add("copy", [sequence._blocks[shared]] * n, tails[:, 0].tolist())
        forks = [
            replace(
                sequence,
                _tokens=sequence._tokens[:],
                _blocks=sequence._blocks[:shared] + _row(tail),
                _keys=sequence._keys[:],
            )
            for tail in tails
        ]
        self._live.update(forks)
        return forks

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Keep the first `length` tokens. Committed blocks beyond them stay cached."""
        self._check_live("sequence", sequence)
        length = check_int("length", length, 0, len(sequence))
        if length == len(sequence):
            return
        self._let_go(sequence, length)
        del sequence._tokens[length:], sequence._keys[length // self.block_size :]
        sequence._chain = sequence._chain.cut(length)
        sequence._num_committed = min(sequence._num_committed, length)
        sequence._num_cached = min(sequence._num_cached, length)
        sequence._num_prompt_tokens = min(sequence._num_prompt_tokens, length)
        sequence._borrows_last_block = length % self.block_size > 0 and bool(
            self._store.device.named[sequence._blocks[-1]] or self._batches.reach(sequence) > length
        )
        sequence._truncations += 1

    def release(self, sequence: CachedSequence) -> None:
        """End a sequence. Its committed full blocks stay cached until they are evicted."""
        self._check_live("sequence", sequence)
        self._live.remove(sequence)
        self._let_go(sequence, length=0)

    def take_transfers(self) -> list[Transfer]:
        """The `(kind, pairs)` to run, in order, before the next batch. Usually there are none.

        "copy" pairs are for `copy_blocks`. "swap_out" pairs (device, host) and "swap_in" pairs
        (host, device) are for `swap_blocks`.
        """
        return self._store.transfers.take()

    def batch(
        self, sequences: Iterable[CachedSequence], query_lens: Iterable[int] | None = None
    ) -> Batch:
        """The arrays for computing each sequence's pending tokens, or its next `query_lens`.

        Whatever becomes of the sequences, the batch keeps its blocks until `commit` or `drop`.
        """
        rows = self._check_rows(sequences)
        stops = row_stops(rows, query_lens)
        truncations = [sequence._truncations for sequence in rows]
        receipt = Receipt(self, self._store.transfers.num_added, rows, stops, truncations)
        self._batches.close_forgotten()
        self._batches.open(receipt)
        return pack(receipt, self.block_size)

    def commit(self, batch: Batch) -> None:
        """Declare the batch's KV written, which makes its full blocks findable.

        It is enough that the writes are queued on the stream that later batches use. Sequences
        that were released in the meantime are skipped.
        """
        size, receipt = self.block_size, self._receipt_of(batch)
        rows = self._rows_to_commit(receipt)
        self._batches.close(receipt)
        for sequence, stop in rows:
            first, last = sequence._num_committed // size, stop // size
            sequence._num_committed = stop
            if last > first:
                keys = sequence._chain.extend(sequence._keys, sequence._tokens, last)
                blocks = sequence._blocks[first:last].tolist()
                if found := len(theirs := self._store.publish(blocks, keys[first:last])):
                    self._drop(sequence, first, first + found)
                    sequence._blocks[first : first + found] = _row(theirs)

    def drop(self, batch: Batch) -> None:
        """Give up a batch that will not be committed. Deleting it does the same."""
        receipt = self._receipt_of(batch)
        receipt.dropped = True
        self._batches.close(receipt)

    def pin(self, sequence: CachedSequence) -> Pin:
        """Keep the sequence's full committed blocks on the device, even after its release."""
        self._check_live("sequence", sequence)
        full = sequence._num_committed // self.block_size
        pin = Pin(full * self.block_size)
        self._store.device.hold(_ids(sequence._blocks[:full]))
        self._pins[pin] = replace(
            sequence, _blocks=sequence._blocks[:full], _keys=sequence._keys[:full]
        )
        return pin

    def unpin(self, pin: Pin) -> None:
        if not isinstance(pin, Pin):
            raise TypeError(f"pin must be what pin() returned, got {type(pin).__name__}")
        if pin not in self._pins:
            raise ValueError("pin must be in force, got one that is unpinned or of another cache")
        self._let_go(self._pins.pop(pin), length=0)

    def reset(self) -> None:
        """Forget every cached block, as after a weight update. Counters keep running."""
        if self._live or self._pins:
            raise ValueError(
                f"reset needs every sequence released and every pin unpinned, "
                f"got {len(self._live)} and {len(self._pins)} still held"
            )
        self._batches.close_forgotten()
        self._store.clear()

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _check_live(self, name: str, sequence: CachedSequence) -> None:
        if type(sequence) is not CachedSequence:
            raise TypeError(f"{name} must come from admit or fork, got {type(sequence).__name__}")
        if sequence not in self._live:
            raise ValueError(f"{name} must be live, got one that is released or of another cache")

    def _check_rows(self, sequences: Iterable[CachedSequence]) -> list[CachedSequence]:
        if not isinstance(sequences, Iterable):
            raise TypeError(f"sequences must be a list, got {type(sequences).__name__}")
        rows = list(sequences)
        if set(map(type, rows)) != {CachedSequence} or not self._live.issuperset(rows):
            for sequence in rows:
                self._check_live("each of sequences", sequence)
        if len(set(rows)) < len(rows):
            raise ValueError("sequences must be distinct, got one of them twice")
        return rows

    def _read_prompt(
        self,
        tokens: Tokens,
        salt: Label | None,
        lora: Lora | None,
        images: Iterable[Image],
        max_cached: int | None,
    ) -> tuple[CachedSequence, list[bytes]]:
        """A sequence with no blocks yet, and the keys of the blocks that a hit may supply."""
        ids = as_tokens(tokens)
        if not ids:
            raise ValueError("tokens must hold at least one token, got none")
        most = len(ids) if max_cached is None else check_int("max_cached", max_cached, 0)
        chain = Chain.start(self.block_size, len(ids), salt, lora, images)
        keys = chain.extend([], ids, (len(ids) - 1) // self.block_size)
        sequence = CachedSequence(chain, ids, array("i"), keys[:], len(ids), 0, 0)
        return sequence, keys[: most // self.block_size]

    def _reach(self, keys: list[bytes]) -> int:
        """How many of these blocks a hit supplies."""
        return sum(map(len, self._store.find(keys)))

    def _start(self, sequence: CachedSequence, reusable: list[bytes]) -> None:
        store = self._store
        on_device, on_host = store.find(reusable)
        sequence._blocks = _row(store.fetch(on_device, on_host, self._blocks_for(len(sequence))))
        sequence._num_cached = (len(on_device) + len(on_host)) * self.block_size
        sequence._num_committed = sequence._num_cached
        self._live.add(sequence)
        store.policy.requested(reusable)
        store.stats.prompt_tokens += len(sequence)
        store.stats.hit_tokens += sequence._num_cached
        store.stats.host_hit_tokens += len(on_host) * self.block_size

    def _receipt_of(self, batch: Batch) -> Receipt:
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must be what batch() returned, got {type(batch).__name__}")
        if batch._receipt.cache is not self:
            raise ValueError("batch must come from this cache, got one of another cache")
        return batch._receipt

    def _rows_to_commit(self, receipt: Receipt) -> list[tuple[CachedSequence, int]]:
        if receipt.dropped:
            raise ValueError("batch was dropped, so it cannot be committed")
        if receipt.num_transfers > self._store.transfers.num_taken:
            raise ValueError("batch was computed too early: run take_transfers() first")
        rows, columns = [], (receipt.sequences, receipt.stops, receipt.truncations)
        for sequence, stop, truncations in zip(*columns, strict=True):
            if sequence not in self._live:
                continue
            if sequence._truncations != truncations:
                raise ValueError("batch is stale: commit before truncating one of its sequences")
            if stop > sequence._num_committed:
                rows.append((sequence, stop))
        return rows

    def _blocks_to_unshare(self, borrowers: list[CachedSequence]) -> int:
        """One for each borrower, less the borrowed blocks that they leave with no holder."""
        holders, leaving = self._store.device.holders, Counter[int]()
        for sequence in borrowers:
            if self._blocks_for(self._batches.reach(sequence)) < len(sequence._blocks):
                leaving[sequence._blocks[-1]] += 1
        return len(borrowers) - sum(int(holders[block]) == n for block, n in leaving.items())

    def _copy_last_block(self, sequence: CachedSequence, extra: int) -> None:
        """Exchange a borrowed last block for a private copy, and add `extra` blocks."""
        store, borrowed = self._store, sequence._blocks[-1]
        # Dropping it first lets a full cache evict that very block, which then needs no copy.
        store.require("the append", extra + self._blocks_to_unshare([sequence]))
        self._drop(sequence, len(sequence._blocks) - 1)
        sequence._blocks[-1:] = new = _row(store.allocate(1 + extra))
        sequence._borrows_last_block = False
        if sequence.num_pending:  # a batch made since the cut would write them to the old block
            sequence._truncations += 1
        if new[0] != borrowed:
            store.transfers.add("copy", [borrowed], [new[0]])

    def _let_go(self, sequence: CachedSequence, length: int) -> None:
        """Give up the blocks that the first `length` tokens do not need."""
        size, keep = self.block_size, self._blocks_for(length)
        if (published := sequence._num_committed // size) > length // size:
            blocks, keys = _ids(sequence._blocks[:published]), sequence._keys[:published]
            num_prompt_blocks = sequence._num_prompt_tokens // size
            self._store.set_deadlines(blocks, keys, num_prompt_blocks, keep)
        self._drop(sequence, keep)
        del sequence._blocks[keep:]

    def _drop(self, sequence: CachedSequence, first: int, stop: int | None = None) -> None:
        """End the sequence's hold on these of its columns. It has no other way to lose a block."""
        blocks = _ids(sequence._blocks[first:stop])
        self._batches.take_over(sequence, first, blocks)
        self._store.device.drop(blocks[::-1])


def _ids(row: "array[int]") -> Ids:
    return np.array(row, np.int64)


def _row(ids: Ids) -> "array[int]":
    return array("i", ids.tolist())
