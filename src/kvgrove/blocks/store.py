"""Chains of blocks across the device and the host: finding, fetching, publishing, evicting."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from kvgrove.blocks.arrays import NO_IDS, Ids
from kvgrove.blocks.limits import OutOfBlocksError
from kvgrove.blocks.policies import Policy
from kvgrove.blocks.tier import Content, Tier
from kvgrove.blocks.transfers import TransferLog


@dataclass
class CacheStats:
    """Totals since the cache was made."""

    prompt_tokens: int = 0  # admitted
    hit_tokens: int = 0  # of those, found in the cache
    host_hit_tokens: int = 0  # of those, found in host memory
    evicted_blocks: int = 0  # cached blocks that had to leave the device
    dropped_blocks: int = 0  # cached blocks that are gone from the host too

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


class Store:
    """A key names at most one block, in one tier.

    A block's deadline is never later than its parent's, and it moves between tiers with the block.
    So tails leave before heads, and a cached chain is a run on the device and then one on the host.
    """

    def __init__(self, num_blocks: int, num_host_blocks: int, policy: Policy) -> None:
        self.device, self.host = Tier(num_blocks), Tier(num_host_blocks)
        self.policy = policy
        self.transfers = TransferLog()
        self.stats = CacheStats()

    def __contains__(self, key: bytes) -> bool:
        return key in self.device.block_of or key in self.host.block_of

    def find(self, keys: list[bytes]) -> tuple[Ids, Ids]:
        """The cached head of a chain: its blocks on the device, and those after it on the host."""
        on_device = self.device.find(keys)
        return on_device, self.host.find(keys[len(on_device) :])

    def require(self, asker: str, count: int) -> None:
        """Callers ask before they change anything, so that there is never anything to undo."""
        if count > self.device.num_free:
            raise OutOfBlocksError.of(asker, count, self.device.num_free)

    def allocate(self, count: int) -> Ids:
        blocks, evicted = self.device.take(count)
        if evicted.keys:
            self._offload(evicted)
        return blocks

    def fetch(self, on_device: Ids, on_host: Ids, total: int) -> Ids:
        """Hold what `find` found, on the device, followed by new blocks up to `total`."""
        num_idle = int(np.count_nonzero(self.device.holders[on_device] == 0))
        self.require("the prompt", num_idle + total - len(on_device))
        self.device.hold(on_device)
        if not len(on_host):
            return np.concatenate([on_device, self.allocate(total - len(on_device))])
        self.host.hold(on_host)  # or the blocks evicted to make room could overwrite them
        new = self.allocate(total - len(on_device))
        landing = new[: len(on_host)]
        self.transfers.add("swap_in", on_host.tolist(), landing.tolist())
        self._promote(on_host, landing)
        return np.concatenate([on_device, new])

    def fetch_each(self, keys: list[bytes]) -> Ids:
        """Hold the blocks of cached keys that are no chain, on the device."""
        is_near = np.array([key in self.device.block_of for key in keys], np.bool_)
        blocks = np.empty(len(keys), np.int64)
        blocks[np.argsort(~is_near, kind="stable")] = self.fetch(*self._find_each(keys), len(keys))
        return blocks

    @contextmanager
    def holding(self, keys: list[bytes]) -> Iterator[int]:
        """Keeps these from being evicted meanwhile. Gives the number that are on the host."""
        on_device, on_host = self._find_each(keys)
        self.device.hold(on_device)
        self.host.hold(on_host)
        try:
            yield len(on_host)
        finally:
            self.device.drop(on_device[::-1])
            self.host.drop(on_host[::-1])

    def let_go(self, blocks: Ids) -> None:
        """Take a holder from blocks that are no chain, as often as each is listed."""
        device, (distinct, counts) = self.device, np.unique(blocks, return_counts=True)
        named = distinct[device.named[distinct]]
        device.deadlines[named] = self.policy.deadlines([b""], 0, 0, 0)  # which LRU makes the time
        device.holders[distinct] -= counts - 1
        device.drop(distinct)

    def publish(self, blocks: list[int], keys: list[bytes]) -> Ids:
        """Make written blocks findable, but for the first few if another request got there first.

        Its blocks are then held and returned, to replace ours. That frees memory, and lets
        attention read the prefix once.
        """
        if keys[0] not in self.device.block_of and keys[0] not in self.host.block_of:
            self.device.name(blocks, keys)
            return NO_IDS
        on_device, on_host = self.find(keys)
        ours, shared, known = np.array(blocks), len(on_device), len(on_device) + len(on_host)
        self.device.hold(on_device)
        self.host.hold(on_host)
        self._promote(on_host, ours[shared:known])
        self.device.name(blocks[known:], keys[known:])
        return on_device

    def set_deadlines(
        self, blocks: Ids, keys: list[bytes], num_prompt_blocks: int, keep: int
    ) -> None:
        """Ask the policy about a published chain, of which all but `keep` are to be dropped."""
        device = self.device
        num_held = max(keep, int(np.count_nonzero(device.holders[blocks] > 1)))
        room = device.num_free + len(blocks) - num_held + self.host.num_blocks
        deadlines = self.policy.deadlines(keys, num_prompt_blocks, num_held, room)
        deadlines = np.maximum(deadlines, device.deadlines[blocks])
        device.deadlines[blocks[::-1]] = np.maximum.accumulate(deadlines[::-1])

    def clear(self) -> None:
        self.device.clear()
        self.host.clear()
        self.transfers.take()

    def _find_each(self, keys: list[bytes]) -> tuple[Ids, Ids]:
        on_device, on_host = (
            tier.find([key for key in keys if key in tier.block_of])
            for tier in (self.device, self.host)
        )
        return on_device, on_host

    def _promote(self, on_host: Ids, on_device: Ids) -> None:
        """Pass the keys of held host blocks to device blocks that have the same content."""
        _, keys, deadlines = self.host.unname(on_host)
        self.device.adopt(on_device, keys, deadlines)
        self.host.drop(on_host)

    def _offload(self, evicted: Content) -> None:
        lost = max(len(evicted.keys) - self.host.num_free, 0)
        self.stats.evicted_blocks += len(evicted.keys)
        self.stats.dropped_blocks += lost
        if lost == len(evicted.keys):
            return
        landing, displaced = self.host.take(len(evicted.keys) - lost)
        self.stats.dropped_blocks += len(displaced.keys)
        self.transfers.add("swap_out", evicted.blocks[lost:].tolist(), landing.tolist())
        self.host.adopt(landing, evicted.keys[lost:], evicted.deadlines[lost:])
        self.host.drop(landing)
