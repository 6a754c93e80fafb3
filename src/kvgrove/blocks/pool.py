"""A block pool with the calls and the behaviour of vLLM's, and its state in arrays."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.events import AllBlocksCleared, BlockRemoved, BlockStored, Event, short_hash
from kvgrove.blocks.free_queue import FreeQueue
from kvgrove.blocks.handles import NULL_ID, Block, Blocks, Handles, PackedBlocks
from kvgrove.blocks.hash_index import HashIndex
from kvgrove.blocks.limits import MAX_BLOCKS, MAX_TOKENS, OutOfBlocksError
from kvgrove.runtime.scalars import check_int

_GROUP_BYTES = 4

# A small batch costs what its NumPy calls cost. Storing a 0-d array takes half the time of storing
# a Python int, and testing an array through its bytes a third of the time of any reduction.
_ZERO, _ONE = np.array(0, np.int64), np.array(1, np.int64)
_ONE_AS_BYTES = _ONE.tobytes()


class BlockPool:
    """Hands out blocks, counts their holders, and finds them by hash until they are reused.

    Block 0 is the null block: it is never handed out, and freeing or touching it does nothing.
    A call that raises leaves the pool as it was. There is no locking.

    Args:
        num_gpu_blocks: the size of the pool, the null block included.
        enable_caching: whether freed blocks that have a hash are the last to be reused.
        hash_block_size: tokens for each of a request's `block_hashes`. Default: one hash a block.
            A bool in this place is `enable_kv_cache_events`, older vLLM's third argument.
        enable_kv_cache_events: whether to record events for `take_events`.
        metrics_collector: has `on_block_allocated`, `on_block_accessed` and `on_block_evicted`,
            which are called with a block, and `reset`.
        num_hash_lookahead_tokens: tokens past each block's end to report in stored events.
        medium: where the blocks live, as events name it.
    """

    def __init__(
        self,
        num_gpu_blocks: int,
        enable_caching: bool,
        hash_block_size: int | None = None,
        enable_kv_cache_events: bool = False,
        metrics_collector: Any = None,
        num_hash_lookahead_tokens: int = 0,
        medium: str | None = "GPU",
    ) -> None:
        self.num_gpu_blocks = size = check_int("num_gpu_blocks", num_gpu_blocks, 1, MAX_BLOCKS)
        self.enable_caching = enable_caching
        self.hash_block_size: int | None = None
        if isinstance(hash_block_size, bool) and not enable_kv_cache_events:
            enable_kv_cache_events = hash_block_size
        elif hash_block_size is not None:
            self.hash_block_size = check_int("hash_block_size", hash_block_size, 1, MAX_TOKENS)
        self.enable_kv_cache_events = enable_kv_cache_events
        self.metrics_collector = metrics_collector
        self.num_hash_lookahead_tokens = check_int(
            "num_hash_lookahead_tokens", num_hash_lookahead_tokens, 0, MAX_TOKENS
        )
        self.medium = medium
        self.kv_event_queue: list[Event] = []
        self.cached_block_hash_to_block = self._index = HashIndex(size)
        self._holders = np.zeros(size, np.int64)
        self._handles = Handles(self._holders, self._index)
        self.free_block_queue = FreeQueue(size, self._handles)
        self.null_block = self._handles[NULL_ID]

    @cached_property
    def blocks(self) -> Blocks:
        """Every block, indexed by id."""
        return PackedBlocks(self._handles, np.arange(self.num_gpu_blocks), distinct=False)

    def get_new_blocks(self, num_blocks: int) -> Blocks:
        """Take blocks from the front of the free queue. Those that had a hash lose it."""
        queue = self.free_block_queue
        if type(num_blocks) is not int or not 0 <= num_blocks <= queue.num_free_blocks:
            num_blocks = check_int("num_blocks", num_blocks, 0)
            if num_blocks > queue.num_free_blocks:
                raise OutOfBlocksError.of("num_blocks", num_blocks, queue.num_free_blocks)
        ids = queue.pop_front(num_blocks)
        self._holders[ids] = _ONE
        if self._index.hash_of:
            self._evict(ids)
        if self.metrics_collector is not None:
            self._report("on_block_allocated", ids)
        return PackedBlocks(self._handles, ids, True)

    def free_blocks(self, ordered_blocks: Iterable[Block], evict_first: bool = False) -> None:
        """Let go of blocks. Those left with no holder join the free queue, in the given order.

        They join its back if they have a hash, and otherwise, or with `evict_first`, its front.
        """
        ids, times = self._handles.tally("ordered_blocks", ordered_blocks)
        held = self._holders[ids]
        if times is None and held.tobytes() == _ONE_AS_BYTES * len(ids):
            self._holders[ids] = _ZERO
        else:
            ids = self._drop_holders(ids, held, _ONE if times is None else times)
        if self._index.hash_of and self.enable_caching and not evict_first:
            hashed, ids = self._index.split(ids)
            self.free_block_queue.push_back(hashed)
        self.free_block_queue.push_front(ids)

    def touch(self, blocks: Iterable[Block] | tuple[Sequence[Block], ...]) -> None:
        """Add a holder to each block, taking it out of the free queue if it had none.

        As in older vLLM, `blocks` may also be a tuple of lists, one for each group.
        """
        flat: Any = blocks
        if type(flat) in (tuple, list) and all(isinstance(group, list | tuple) for group in flat):
            flat = flat[0] if len(flat) == 1 else chain.from_iterable(flat)
        ids, times = self._handles.tally("blocks", flat)
        held, added = self._holders[ids], _ONE if times is None else times
        self.free_block_queue.remove(ids[held == _ZERO])
        self._holders[ids] = held + added
        if self.metrics_collector is not None:
            self._report("on_block_accessed", ids.repeat(added))

    def cache_full_blocks(
        self,
        request: Any,
        blocks: Sequence[Block],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        block_mask: Sequence[bool] | None = None,
    ) -> None:
        """Make `blocks[num_cached_blocks:num_full_blocks]` findable by `request.block_hashes`.

        Null blocks are skipped, as are those whose entry in `block_mask`, which covers the same
        range, is false. With events on, `request` also needs `all_token_ids`.
        """
        start = check_int("num_cached_blocks", num_cached_blocks, 0)
        stop = check_int("num_full_blocks", num_full_blocks, 0)
        block_size = check_int("block_size", block_size, 1, MAX_TOKENS)
        group = _group_suffix("kv_cache_group_id", kv_cache_group_id)
        if start >= stop:
            return
        stride = self._hashes_per_block(block_size)
        _check_length("blocks", blocks, stop)
        _check_length("request.block_hashes", request.block_hashes, stop * stride)
        if block_mask is not None and len(block_mask) != stop - start:
            raise ValueError(f"block_mask must have {stop - start} entries, got {len(block_mask)}")
        chosen = {
            place: block
            for place, block in enumerate(self._handles.ids_of("blocks", blocks[start:stop]), start)
            if block != NULL_ID and (block_mask is None or block_mask[place - start])
        }
        ids = list(chosen.values())
        self._check_unhashed(ids)
        hashes = [request.block_hashes[(place + 1) * stride - 1] for place in chosen]
        keys = [_with_group("request.block_hashes", block_hash, group) for block_hash in hashes]
        if self.enable_kv_cache_events:
            lora = getattr(request, "lora_request", None)
            tokens, ahead = request.all_token_ids, self.num_hash_lookahead_tokens
            ends = [(place + 1) * block_size for place in chosen]
            parent = request.block_hashes[start * stride - 1] if start else None
            stored = BlockStored(
                block_hashes=list(map(short_hash, hashes)),
                parent_block_hash=None if parent is None else short_hash(parent),
                token_ids=list(tokens[start * block_size : stop * block_size]),
                block_size=block_size,
                lora_id=lora.adapter_id if lora else None,
                medium=self.medium,
                lora_name=lora.name if lora else None,
                group_idx=kv_cache_group_id,
                session_id=getattr(request, "session_id", None),
                lookahead_token_ids=[list(tokens[e : e + ahead]) for e in ends] if ahead else None,
            )
            self.kv_event_queue.append(stored)
        self._index.add(ids, keys)

    def get_cached_block(
        self, block_hash: bytes, kv_cache_group_ids: Iterable[int]
    ) -> list[Block] | None:
        """One block for each group, or None if any group misses. Call `touch` to keep them."""
        found = []
        for group in kv_cache_group_ids:
            key = _with_group("block_hash", block_hash, _group_suffix("kv_cache_group_ids", group))
            if key not in self._index.first:
                return None
            found.append(self._handles[self._index.first[key]])
        return found

    def evict_blocks(self, block_ids: Iterable[int]) -> None:
        """Drop the hashes of blocks. Their holders and their places in the queue stay."""
        last = self.num_gpu_blocks - 1
        ids = dict.fromkeys(check_int("block_ids", block, 0, last) for block in block_ids)
        self._evict(np.array(list(ids), np.int64))

    def reset_prefix_cache(self) -> bool:
        """Drop every hash. While any block is held this does nothing, and returns False."""
        if held := self.num_gpu_blocks - 1 - self.get_num_free_blocks():
            logging.getLogger(__name__).warning("prefix cache not reset: %d blocks are held", held)
            return False
        self._index.clear()
        if self.enable_kv_cache_events:
            self.kv_event_queue.append(AllBlocksCleared())
        if self.metrics_collector is not None:
            self.metrics_collector.reset()
        return True

    def get_num_free_blocks(self) -> int:
        """Blocks that nobody holds, with or without a hash."""
        return self.free_block_queue.num_free_blocks

    def get_usage(self) -> float:
        """The share of blocks that are held, from 0 to 1."""
        usable = self.num_gpu_blocks - 1
        return 1 - self.get_num_free_blocks() / usable if usable else 0.0

    def take_events(self) -> list[Event]:
        """The events since the last call, oldest first."""
        events, self.kv_event_queue = self.kv_event_queue, []
        return events

    def _drop_holders(self, ids: Ids, held: Ids, times: Ids) -> Ids:
        """Returns the blocks that are left with none."""
        left = held - times
        if np.count_nonzero(left < _ZERO):
            at = left.argmin()
            raise ValueError(
                f"ordered_blocks would double free block {ids[at]}: its ref_cnt is {held[at]}, "
                f"and the call takes {held[at] - left[at]} from it"
            )
        self._holders[ids] = left
        freed: Ids = ids[left == _ZERO]
        return freed

    def _evict(self, ids: Ids) -> None:
        hashed, _ = self._index.split(ids)
        if not len(hashed):
            return
        keys = self._index.remove(hashed)
        if self.enable_kv_cache_events:
            for key in keys:
                block_hash, group = key[:-_GROUP_BYTES], int.from_bytes(key[-_GROUP_BYTES:], "big")
                removed = BlockRemoved([short_hash(block_hash)], self.medium, group)
                self.kv_event_queue.append(removed)
        if self.metrics_collector is not None:
            self._report("on_block_evicted", hashed)

    def _report(self, hook: str, ids: Ids) -> None:
        for block in ids.tolist():
            getattr(self.metrics_collector, hook)(self._handles[block])

    def _hashes_per_block(self, block_size: int) -> int:
        stride, rest = divmod(block_size, self.hash_block_size or block_size)
        if rest:
            raise ValueError(
                f"block_size must be a multiple of hash_block_size, {self.hash_block_size}, "
                f"got {block_size}"
            )
        return stride

    def _check_unhashed(self, ids: list[int]) -> None:
        seen = set()
        for block in ids:
            if block in seen or block in self._index.hash_of:
                raise ValueError(f"blocks can take one hash each, got a second for block {block}")
            seen.add(block)


def _group_suffix(name: str, group: int) -> bytes:
    if type(group) is not int or not 0 <= group < 256**_GROUP_BYTES:
        group = check_int(name, group, 0, 256**_GROUP_BYTES - 1)
    return group.to_bytes(_GROUP_BYTES, "big")


def _with_group(name: str, block_hash: bytes, group: bytes) -> bytes:
    if not isinstance(block_hash, bytes):
        raise TypeError(f"{name} must be bytes, got {type(block_hash).__name__}")
    return block_hash + group


def _check_length(name: str, items: Sequence[object], needed: int) -> None:
    if len(items) < needed:
        raise ValueError(
            f"{name} must have at least {needed} entries for num_full_blocks, got {len(items)}"
        )
