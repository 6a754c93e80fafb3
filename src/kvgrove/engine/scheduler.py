"""Which samples each step computes: continuous batching over a prefix cache."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from kvgrove.blocks.batch import Batch
from kvgrove.blocks.keys import block_keys
from kvgrove.blocks.limits import OutOfBlocksError
from kvgrove.blocks.prefix_cache import PrefixCache
from kvgrove.blocks.sequence import CachedSequence
from kvgrove.blocks.transfers import Transfer
from kvgrove.engine.outputs import Stats
from kvgrove.engine.requests import Request, Sample


class Work(NamedTuple):
    """One step. The rows that decode come first, and their tokens are still on the device."""

    transfers: list[Transfer]
    batch: Batch
    samples: list[Sample]  # one for each row
    num_decoding: int
    draws: list[tuple[int, Sample]]  # who gets a token, and from the logits of which row


class Scheduler:
    """First come, first served. When blocks run out, the newest sample waits and is recomputed.

    Each waiting sample stands for its followers too. `max_tokens` is at least `max_rows`, so every
    sample that is past its prompt decodes in every step.
    """

    def __init__(
        self,
        cache: PrefixCache,
        samples: Iterable[Sample],
        max_rows: int,
        max_tokens: int,
        stats: Stats,
    ) -> None:
        self._cache, self._stats = cache, stats
        self._max_rows, self._max_tokens = max_rows, max_tokens
        self._waiting = deque(samples)
        self._running: dict[Sample, CachedSequence] = {}  # oldest first

    def next_step(self) -> Work | None:
        decoding = self._extend()
        filling = self._fill(self._max_tokens - len(decoding), set(decoding))
        if not (samples := [*decoding, *filling]):
            return None
        draws = list(enumerate(decoding))
        for row, (sample, count) in enumerate(filling.items(), len(decoding)):
            if count == self._running[sample].num_pending:
                draws += [(row, each) for each in (sample, *sample.followers)]
        sequences = map(self._running.__getitem__, samples)
        batch = self._cache.batch(sequences, [1] * len(decoding) + list(filling.values()))
        return Work(self._cache.take_transfers(), batch, samples, len(decoding), draws)

    def commit(self, work: Work) -> None:
        """Once the step is launched, and the tokens that it reads are filled in."""
        self._cache.commit(work.batch)
        for _, sample in work.draws:
            if sample.num_drawn == sample.request.max_tokens:
                self.release(sample)
            elif sample.followers:
                self._fork(sample)

    def release(self, sample: Sample) -> None:
        if sample.sequence is not None:
            self._cache.release(self._running.pop(sample))
            sample.sequence = None

    def _extend(self) -> list[Sample]:
        """Make room for one more token in each sample that decodes, and return those."""
        while True:
            rows = {sample: own for sample, own in self._running.items() if not own.num_pending}
            try:
                self._cache.append_each(rows.values(), [0] * len(rows))
            except OutOfBlocksError:
                self._preempt(next(reversed(self._running)))
            else:
                return list(rows)

    def _preempt(self, sample: Sample) -> None:
        self.release(sample)
        self._waiting.appendleft(sample)
        self._stats.preemptions += 1

    def _fork(self, leader: Sample) -> None:
        followers, leader.followers = leader.followers, []
        for follower in followers:
            try:
                (follower.sequence,) = self._cache.fork(self._running[leader])
            except OutOfBlocksError:
                self._preempt(follower)
            else:
                self._running[follower] = follower.sequence

    def _fill(self, budget: int, decoding: set[Sample]) -> dict[Sample, int]:
        """Share `budget` tokens among unfinished prompts, and then among new ones."""
        chunks: dict[Sample, int] = {}
        coming: set[bytes] = set()  # the keys of blocks that those prompts have yet to commit

        def take(sample: Sample) -> None:
            nonlocal budget
            sequence = self._running[sample]
            chunks[sample] = min(budget, sequence.num_pending)
            budget -= chunks[sample]
            done = sequence.num_committed // self._cache.block_size
            coming.update(self._keys(sample.request)[done:])

        for sample in self._running:
            if budget and sample not in decoding:
                take(sample)
        seats = self._max_rows - sum(1 + len(sample.followers) for sample in self._running)
        deferred: list[Sample] = []
        while budget and self._waiting and len(deferred) < seats:
            sample = self._waiting[0]
            if sample.finished:
                self._waiting.popleft()
            elif not coming.isdisjoint(self._keys(sample.request)):
                deferred.append(self._waiting.popleft())  # it will find that prefix cached
            elif self._admit_first(seats):
                seats -= 1 + len(sample.followers)
                take(sample)
            else:
                break
        self._waiting.extendleft(reversed(deferred))
        return chunks

    def _admit_first(self, seats: int) -> bool:
        """Start the first waiting sample, with the followers that have seats, if there is room."""
        cache, sample = self._cache, self._waiting[0]
        request, group = sample.request, 1 + len(sample.followers)
        # Every part of a group costs a step of prefill, so a group is not let in seat by seat.
        if sample.num_drawn > len(sample.tokens) or seats < min(group, self._max_rows // 8):
            return False
        tokens = request.prompt.tokens + sample.tokens
        if self._running:  # leave a block for every row, or the newcomer is preempted at once
            new = len(tokens) - cache.lookup(tokens, images=request.images)
            rows = self._max_rows - seats + min(group, seats)
            if new // cache.block_size + rows > cache.num_free_blocks:
                return False
        try:
            sample.sequence = self._running[sample] = cache.admit(tokens, images=request.images)
        except OutOfBlocksError:
            return False
        self._waiting.popleft()
        if unseated := sample.followers[seats - 1 :]:
            sample.followers, unseated[0].followers = sample.followers[: seats - 1], unseated[1:]
            self._waiting.appendleft(unseated[0])
        if request.num_cached is None:
            request.num_cached = sample.sequence.num_cached
            self._stats.prompt_tokens += len(tokens)
            self._stats.cached_tokens += request.num_cached
        return True

    def _keys(self, request: Request) -> list[bytes]:
        """Those of the prompt's blocks that a cache hit could supply."""
        if request.keys is None:
            tokens, size = request.prompt.tokens, self._cache.block_size
            keys = block_keys(tokens, size, images=request.images)
            request.keys = keys[: (len(tokens) - 1) // size]
        return request.keys
