"""The states of recurrent layers: which slot holds whose, and which are saved for later hits.

A step reads a row's state from one slot and writes it to another, or to the same if nobody else
needs that one. So forking, saving and hitting only change who holds a slot, and copy nothing.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.batch import Batch
from kvgrove.blocks.limits import OutOfBlocksError
from kvgrove.blocks.sequence import CachedSequence, Span

# Two more slots follow those that are managed: zeros to start from, and one that anything may use.
BLANK, SPARE = -2, -1

_WORTH_A_STOP = 64  # tokens that a saved state must spare a later prompt, as saving splits a step


class _Slots:
    """A slot is held, or idle (findable until it is the least recently used), or empty.

    Idle ones whose key is wanted, by a live sequence or a waiting prompt, are evicted last.
    """

    def __init__(self, size: int) -> None:
        self.holders = [0] * size
        self.slot_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.wants = Counter[bytes]()
        self._empty = list(reversed(range(size)))
        self._idle, self._wanted = OrderedDict[int, None](), OrderedDict[int, None]()

    @property
    def num_unwanted(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_free(self) -> int:
        return self.num_unwanted + len(self._wanted)

    def take(self) -> int:
        if not self._empty:
            self.forget(self.key_of[next(iter(self._idle or self._wanted))])
        self.holders[slot := self._empty.pop()] = 1
        return slot

    def hold(self, slot: int) -> int:
        if slot != BLANK:
            self._unlist(slot)
            self.holders[slot] += 1
        return slot

    def drop(self, slot: int) -> None:
        if slot == BLANK:
            return
        self.holders[slot] -= 1
        if not self.holders[slot] and slot in self.key_of:
            (self._wanted if self.wants[self.key_of[slot]] else self._idle)[slot] = None
        elif not self.holders[slot]:
            self._empty.append(slot)

    def name(self, slot: int, key: bytes) -> None:
        self.slot_of[key], self.key_of[slot] = slot, key

    def forget(self, key: bytes) -> None:
        if (slot := self.slot_of.pop(key, None)) is not None:
            del self.key_of[slot]
            if not self.holders[slot]:
                self._unlist(slot)
                self._empty.append(slot)

    def want(self, key: bytes, change: int) -> None:
        """This counts as a use."""
        self.wants[key] += change
        if not self.wants[key]:
            del self.wants[key]
        if key in self.slot_of:
            self.drop(self.hold(self.slot_of[key]))

    def _unlist(self, slot: int) -> None:
        self._idle.pop(slot, None)
        self._wanted.pop(slot, None)


@dataclass(slots=True)
class _Held:
    slot: int  # with the state after its committed tokens
    target: int | None = None  # that its next step writes
    latest: bytes = b""  # the key of the state that it last saved in passing
    stops: list[int] = field(default_factory=list)  # the lengths ahead at which it is to be saved
    saved: dict[int, bytes] = field(default_factory=dict)  # and those behind, which it wants
    awaited: set[int] = field(default_factory=set)  # the lengths that others will start from


class States:
    """A `LayerCache` of `size` slots.

    A state at the end of a block is saved under that block's key. Those that a sequence was told to
    stop for stay until they are evicted. Of the others that it passes, only the latest does, and
    that one takes no slot from a state that a live sequence stopped for or started from.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self.size, self._block_size = size, block_size
        self._held: dict[CachedSequence, _Held] = {}
        self._serial = count()
        self.clear()

    @property
    def num_free(self) -> int:
        return self._slots.num_free

    def clear(self) -> None:
        self._slots = _Slots(self.size)
        self._claims: dict[object, bytes] = {}

    def claim(self, owner: object, keys: Callable[[], list[bytes]]) -> None:
        """Want the state that a waiting prompt would hit. Its keys are made only if one could."""
        if self._slots.slot_of and (blocks := self.reach(own := keys())):
            self._claims[owner] = key = own[blocks - 1]
            self._slots.want(key, 1)

    def unclaim(self, owner: object) -> None:
        if key := self._claims.pop(owner, None):
            self._slots.want(key, -1)

    def save_at(
        self, sequence: CachedSequence, blocks: Iterable[int], awaited: bool = False
    ) -> None:
        """For later prompts, after each of so many blocks, where that pays."""
        held, lengths = self._held[sequence], sorted(each * self._block_size for each in blocks)
        held.awaited.update(lengths if awaited else ())
        stops = held.stops
        for length in lengths:
            before = [each for each in stops if each <= length and each % self._block_size == 0]
            if length - max(before, default=sequence.num_committed) >= _WORTH_A_STOP:
                insort(stops, length)

    def keep_at(self, sequence: CachedSequence, lengths: Iterable[int]) -> None:
        """For `truncate`, at each of these lengths, for as long as there is room."""
        held = self._held[sequence]
        held.awaited.update(lengths := list(lengths))
        held.stops = sorted({*held.stops, *(n for n in lengths if n > sequence.num_committed)})

    def coming(self, sequence: CachedSequence, keys: list[bytes]) -> list[bytes]:
        """Those of its keys under which it has yet to save a state."""
        places = (divmod(stop, self._block_size) for stop in self._held[sequence].stops)
        return [keys[blocks - 1] for blocks, rest in places if not rest and blocks <= len(keys)]

    def next_stop(self, sequence: CachedSequence) -> int:
        return next(iter(self._held[sequence].stops), len(sequence))

    def reach(self, keys: list[bytes]) -> int:
        saved = self._slots.slot_of
        return next((blocks for blocks in range(len(keys), 0, -1) if keys[blocks - 1] in saved), 0)

    def start(self, sequence: CachedSequence, keys: list[bytes]) -> None:
        slot = self._slots.slot_of[keys[-1]] if keys else BLANK
        self._held[sequence] = held = _Held(self._slots.hold(slot))
        if keys:
            self._want(held, sequence.num_cached, keys[-1])

    def prepare(self, spans: Sequence[Span]) -> None:
        for sequence, _, _ in spans:
            if (held := self._held[sequence]).target is None:
                held.target = self._target_for(held.slot)

    def places(self, spans: Sequence[Span], batch: Batch) -> tuple[list[NDArray[np.int32]], Ids]:
        if not batch.query_lens.all():
            raise ValueError("query_lens must be at least 1 where there are states, got 0")
        rows = [self._held[sequence] for sequence, _, _ in spans]
        places = np.full((2, len(batch.tokens)), SPARE, np.int64)
        places[0, : len(rows)] = [held.slot for held in rows]
        places[1, : len(rows)] = np.array([held.target for held in rows])
        return [], places

    def commit(self, spans: Sequence[Span]) -> None:
        for sequence, _, stop in spans:
            held = self._held[sequence]
            if held.target is not None and held.target != held.slot:
                self._slots.drop(held.slot)
                held.slot = held.target
            if held.stops or stop % self._block_size == 0:
                self._save(sequence, held, stop)

    def fork(self, sequence: CachedSequence, forks: list[CachedSequence]) -> None:
        held = self._held[sequence]
        self._drop_target(held)
        for fork in forks:
            self._held[fork] = own = _Held(self._slots.hold(held.slot), latest=held.latest)
            for length, key in held.saved.items():
                if length % self._block_size == 0:
                    self._want(own, length, key)

    def can_truncate(self, sequence: CachedSequence, length: int) -> bool:
        return self._held[sequence].saved.get(length) in self._slots.slot_of

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        held = self._held[sequence]
        slot = self._slots.hold(self._slots.slot_of[held.saved[length]])
        self._let_go(held, length)
        held.slot, held.stops = slot, []

    def release(self, sequence: CachedSequence) -> None:
        self._let_go(self._held.pop(sequence), length=0)

    def _target_for(self, slot: int) -> int:
        slots = self._slots
        is_alone = slot != BLANK and slots.holders[slot] == 1
        if is_alone and (key := slots.key_of.get(slot)):
            room = slots.num_free if slots.wants[key] else slots.num_unwanted
            if not room:
                slots.forget(key)
        if is_alone and slot not in slots.key_of:
            return slot
        if not slots.num_free:
            raise OutOfBlocksError(f"all {self.size:,} slots for states are held")
        return slots.take()

    def _save(self, sequence: CachedSequence, held: _Held, length: int) -> None:
        is_asked = length in held.stops
        held.stops = [stop for stop in held.stops if stop > length]
        blocks, rest = divmod(length, self._block_size)
        if rest and not is_asked:
            return
        key = b"%d" % next(self._serial) if rest else sequence._keys[blocks - 1]
        if is_new := key not in self._slots.slot_of:
            self._slots.name(held.slot, key)
            held.target = None
        if is_asked:
            # It supersedes those that nobody else has a use for, such as that of its last turn.
            for earlier in sorted(held.saved.keys() - held.awaited):
                if self._slots.wants[held.saved[earlier]] == 1:
                    self._slots.want(held.saved.pop(earlier), -1)
            self._want(held, length, key)
        elif is_new:
            if not self._slots.wants[held.latest]:
                self._slots.forget(held.latest)
            held.latest = key

    def _want(self, held: _Held, length: int, key: bytes) -> None:
        held.saved[length] = key
        self._slots.want(key, 1)

    def _drop_target(self, held: _Held) -> None:
        if held.target is not None and held.target != held.slot:
            self._slots.drop(held.target)
        held.target = None

    def _let_go(self, held: _Held, length: int) -> None:
        """Of its state, and of those after `length` tokens that no other sequence can find."""
        self._drop_target(held)
        self._slots.drop(held.slot)
        for later in [each for each in held.saved if each > length]:
            self._slots.want(key := held.saved.pop(later), -1)
            if later % self._block_size:
                self._slots.forget(key)
