"""Blocks as vLLM's programs see them: objects and lists. Both are views of a pool's arrays."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.hash_index import HashIndex

NULL_ID = 0


class Block:
    """One block of a pool. The same object always stands for the same id."""

    __slots__ = ("_id", "_owner")

    def __init__(self, owner: "Handles", block_id: int) -> None:
        self._owner = owner
        self._id = block_id

    @property
    def block_id(self) -> int:
        return self._id

    @property
    def ref_cnt(self) -> int:
        return int(self._owner.holders[self._id])

    @property
    def block_hash(self) -> bytes | None:
        """The hash, followed by the group id as 4 big-endian bytes."""
        return self._owner.index.hash_of.get(self._id)

    @property
    def is_null(self) -> bool:
        return self._id == NULL_ID

    def __repr__(self) -> str:
        return f"Block(block_id={self._id}, ref_cnt={self.ref_cnt}, block_hash={self.block_hash!r})"


class Blocks(list[Block]):
    """A list of blocks that can give its ids as an array."""

    __slots__ = ("_distinct", "_ids", "_owner")  # for `PackedBlocks`, which needs the same layout

    @property
    def ids(self) -> Ids:
        """The block ids, as a new int64 array."""
        return np.array([block.block_id for block in self], np.int64)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Blocks(found) if isinstance(index, slice) else found

    def copy(self) -> "Blocks":
        copied: Blocks = self[:]
        return copied


def _unpacking(name: str) -> Callable[..., Any]:
    """The list method `name`, which reads the storage of its operands directly."""

    def method(*operands: Any, **options: Any) -> Any:
        for operand in operands:
            if type(operand) is PackedBlocks:
                operand._unpack()
        return getattr(list, name)(*operands, **options)

    return method


class PackedBlocks(Blocks):
    """`Blocks` that so far holds only an array of ids, which spares the pool a Python loop.

    Indexing and iteration read the array. Anything else first fills the list, and turns the object
    into a plain `Blocks`. It has to be a real list: no other type lets `a_list + batch` make a new
    list and `a_list += batch` extend the old one.
    """

    __slots__ = ()

    def __init__(self, owner: "Handles", ids: Ids, distinct: bool) -> None:
        self._owner = owner
        self._ids = ids  # never written to, so slices can share it
        self._distinct = distinct  # known to hold no block twice, and not the null block

    @property
    def ids(self) -> Ids:
        return self._ids.copy()

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[Block]:
        return map(self._owner.__getitem__, self._ids.tolist())

    def __reversed__(self) -> Iterator[Block]:
        return _Backwards(self._owner, self._ids, self._distinct)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return PackedBlocks(self._owner, self._ids[index], self._distinct)
        return self._owner[self._ids.item(operator.index(index))]

    def __radd__(self, other: object) -> Any:
        """Python asks this first for both `+` and `+=`. Declining hands them back to the list."""
        self._unpack()
        return NotImplemented

    def _unpack(self) -> None:
        list.extend(self, iter(self))
        self.__class__ = Blocks  # type: ignore[assignment]


for _name in (
    *("append", "clear", "count", "extend", "index", "insert", "pop", "remove", "reverse"),
    *("sort", "__add__", "__iadd__", "__mul__", "__rmul__", "__imul__", "__contains__"),
    *("__setitem__", "__delitem__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("__repr__", "__reduce_ex__"),
):
    setattr(PackedBlocks, _name, _unpacking(_name))


class _Backwards(Iterator[Block]):
    """`reversed(batch)`, which is how requests are freed, without losing hold of the array."""

    def __init__(self, owner: "Handles", ids: Ids, distinct: bool) -> None:
        self._owner, self._ids, self._distinct, self._left = owner, ids, distinct, len(ids)

    def __next__(self) -> Block:
        if not self._left:
            raise StopIteration
        self._left -= 1
        return self._owner[int(self._ids[self._left])]

    def drain(self) -> PackedBlocks:
        left, self._left = self._left, 0
        return PackedBlocks(self._owner, self._ids[:left][::-1], self._distinct)


class Handles(dict[int, Block]):
    """A pool's `Block` objects by id. Each is made when first asked for: most never are."""

    def __init__(self, holders: Ids, index: HashIndex) -> None:
        self.holders = holders
        self.index = index

    def __missing__(self, block_id: int) -> Block:
        block = self[block_id] = Block(self, block_id)
        return block

    def ids_of(self, name: str, blocks: Iterable[Block]) -> list[int]:
        """The ids of `blocks`, which must belong to this pool."""
        if type(blocks) is PackedBlocks and blocks._owner is self:
            listed: list[int] = blocks._ids.tolist()
            return listed
        if not isinstance(blocks, Iterable):
            raise TypeError(f"{name} must be an iterable of blocks, got {type(blocks).__name__}")
        return [
            block._id if type(block) is Block and block._owner is self else _refuse(name, block)
            for block in blocks
        ]

    def tally(self, name: str, blocks: Iterable[Block]) -> tuple[Ids, Ids | None]:
        """Distinct ids in order of last mention, less the null block, and how often each came.

        The counts are None where every block came once.
        """
        if type(blocks) is PackedBlocks and blocks._distinct and blocks._owner is self:
            return blocks._ids, None
        if type(blocks) is _Backwards:
            return self.tally(name, blocks.drain())
        ids = self.ids_of(name, blocks)
        if len({NULL_ID, *ids}) > len(ids):
            return np.array(ids, np.int64), None
        mentions = Counter(reversed(ids))
        del mentions[NULL_ID]
        distinct, times = np.array([list(mentions), list(mentions.values())], np.int64)[:, ::-1]
        return distinct, times


def _refuse(name: str, block: object) -> int:
    if isinstance(block, Block):
        raise ValueError(
            f"{name} must hold this pool's blocks, got block {block.block_id} of another pool"
        )
    raise TypeError(f"{name} must hold blocks, got {type(block).__name__}")
