"""Hit rates of a request trace: through the real prefix cache, and with knowledge of the future.

Requests run one at a time, in time order. Traces do not say which output came back in a later
prompt, so only prompts are cached. A prompt longer than the cache is cut to fit.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.policies import POLICIES
from kvgrove.blocks.prefix_cache import PrefixCache
from kvgrove.workloads.traces import BlockNamer, Request

CLAIRVOYANT = "clairvoyant"
CURVES = (*POLICIES, CLAIRVOYANT)
MAX_BLOCKS = 2**28  # over all prompts


@dataclass(frozen=True)
class Prompt:
    blocks: Ids  # the full ones, numbered so that equal numbers mean equal prefixes
    has_tail: bool  # a partly filled block follows them

    @property
    def size(self) -> int:
        return len(self.blocks) + self.has_tail

    @property
    def reusable(self) -> Ids:
        """The blocks before the last token, which is always computed."""
        return self.blocks[: self.size - 1]

    def cut(self, capacity: int) -> "Prompt":
        return self if self.size <= capacity else Prompt(self.blocks[:capacity], has_tail=False)


class Replay:
    def __init__(self, requests: Sequence[Request], block_size: int) -> None:
        namer = BlockNamer(block_size)
        self.block_size = block_size
        self.prompt_tokens = sum(request.prompt_tokens for request in requests)
        if self.prompt_tokens > MAX_BLOCKS * block_size:
            raise ValueError(
                f"the trace's {self.prompt_tokens:,} prompt tokens are over the limit of "
                f"{MAX_BLOCKS:,} blocks of {block_size}"
            )
        self.prompts = [
            Prompt(np.array(namer(request), np.int64), request.prompt_tokens % block_size > 0)
            for request in requests
            if request.prompt_tokens
        ]
        if not self.prompts:
            raise ValueError("the trace must hold a prompt of at least one token, got none")
        self.distinct_blocks = namer.num_blocks

    def hit_rate(self, curve: str, capacity: int) -> float:
        """The share of prompt tokens found in a cache of `capacity` blocks."""
        capacity = min(capacity, self.distinct_blocks + 2)  # from here on nothing is evicted
        prompts = [prompt.cut(capacity) for prompt in self.prompts]
        if curve == CLAIRVOYANT:
            hits = _clairvoyant_hits(prompts, capacity, self.distinct_blocks)
        else:
            hits = _cache_hits(prompts, capacity, curve)
        return hits * self.block_size / self.prompt_tokens

    def unlimited_hit_rate(self) -> float:
        seen, hits = np.zeros(self.distinct_blocks, np.bool_), 0
        for prompt in self.prompts:
            hits += int(np.count_nonzero(seen[prompt.reusable]))
            seen[prompt.blocks] = True
        return hits * self.block_size / self.prompt_tokens


def _cache_hits(prompts: list[Prompt], capacity: int, eviction: str) -> int:
    # Two tokens stand for a block: the fewest with which a block can be partly filled.
    cache = PrefixCache(capacity, block_size=2, eviction=eviction)
    for prompt in prompts:
        sequence = cache.admit(prompt.blocks.repeat(2).tolist() + [0] * prompt.has_tail)
        cache.commit(cache.batch([sequence]))
        cache.release(sequence)
    return cache.stats.hit_tokens // 2


def _clairvoyant_hits(prompts: list[Prompt], capacity: int, distinct_blocks: int) -> int:
    """Belady's rule: evict what is wanted last. No policy gets more hits.

    Blocks that the same request is the next to want are worth the same, so they are only counted.
    """
    kept: Counter[int] = Counter()  # a later request -> how many blocks are kept for it
    furthest: list[int] = []  # a heap of those requests, negated
    hits = size = 0
    for now, wanted in enumerate(_next_uses(prompts, distinct_blocks)):
        found = kept.pop(now, 0)
        hits, size = hits + found, size - found
        while (excess := size + prompts[now].size - capacity) > 0:
            last = -furthest[0]
            evicted = min(kept[last], excess)
            size, kept[last] = size - evicted, kept[last] - evicted
            if not kept[last]:
                del kept[-heapq.heappop(furthest)]
        for later in wanted:
            if later not in kept:
                heapq.heappush(furthest, -later)
        kept.update(wanted)
        size += wanted.total()
    return hits


def _next_uses(prompts: list[Prompt], distinct_blocks: int) -> list[Counter[int]]:
    """For each request, how many of its blocks each later request is the next to want."""
    next_use = np.zeros(distinct_blocks, np.int64)  # 0, the first request, means never
    uses = []
    for now, prompt in reversed(list(enumerate(prompts))):
        later = next_use[prompt.blocks]
        uses.append(Counter(later[later > 0].tolist()))
        next_use[prompt.blocks] = 0  # a block that this request recomputes need not last until it
        next_use[prompt.reusable] = now
    return uses[::-1]
