"""Which samples each step computes: continuous batching over a prefix cache."""

from bisect import bisect_left
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from kvgrove.blocks.keys import block_keys
from kvgrove.blocks.layered import LayeredBatch, LayeredCache
from kvgrove.blocks.limits import OutOfBlocksError
from kvgrove.blocks.sequence import CachedSequence
from kvgrove.blocks.states import States
from kvgrove.blocks.transfers import Transfer
from kvgrove.engine.outputs import Stats
from kvgrove.engine.readings import Readings
from kvgrove.engine.requests import Request, Sample

MAX_READINGS = 1024  # in a step, each of which takes a row of logits

_LOOK_AHEAD = 256  # waiting prompts, for which a new one saves its state where they part


class Work(NamedTuple):
    """One step. The rows that decode come first, and their tokens are still on the device."""

    transfers: list[Transfer]
    batch: LayeredBatch
    samples: list[Sample]  # one for each row
    num_decoding: int
    draws: list[tuple[int, Sample]]  # who gets a token, and from the logits of which row
    reads: list[tuple[int, Readings, slice]]  # a row, and the entries that are read in it

    @property
    def only_decodes(self) -> bool:
        """Whether each row has one new token, which it drew last."""
        others = self.samples[self.num_decoding :]
        has_one_each = len(self.batch.tokens) == len(self.samples) == len(self.draws)
        return has_one_each and all(each.tokens for each in others)


class Scheduler:
    """First come, first served. When blocks run out, the newest sample waits and is recomputed.

    Each waiting sample stands for its followers too. `max_tokens` is at least `max_rows`, so every
    sample that is past its prompt decodes in every step.

    A sample that has ended stays parked until its branches have forked from it. That only saves
    work: a branch whose parent is gone starts as any other sample does.
    """

    def __init__(self, cache: LayeredCache, max_rows: int, max_tokens: int, stats: Stats) -> None:
        self.cache, self.stats = cache, stats
        self.max_rows, self._max_tokens = max_rows, max_tokens
        self._waiting: deque[Sample] = deque()
        self._running: dict[Sample, CachedSequence] = {}  # oldest first
        self._parked: dict[Sample, CachedSequence] = {}

    def add(self, sample: Sample) -> None:
        self._waiting.append(sample)
        if (states := self.cache.states) and len(self._waiting) <= states.size:
            states.claim(sample, lambda: self._keys(sample.request))

    def next_step(self) -> Work | None:
        while True:
            decoding = self._extend()
            filling, entries = self._fill(self._max_tokens - len(decoding), set(decoding))
            if samples := [*decoding, *filling]:
                break
            if not self._running:
                return None
            if not self.unpark():  # windows and states find their room step by step, or fail to
                self._preempt(next(reversed(self._running)))
        draws, reads = list(enumerate(decoding)), []
        for row, (sample, count) in enumerate(filling.items(), len(decoding)):
            if count == self._running[sample].num_pending and sample.request.max_tokens:
                draws += [(row, each) for each in (sample, *sample.followers)]
            if sample in entries:
                reads.append((row, *entries[sample]))
        sequences = map(self._running.__getitem__, samples)
        batch = self.cache.batch(sequences, [1] * len(decoding) + list(filling.values()))
        return Work(self.cache.take_transfers(), batch, samples, len(decoding), draws, reads)

    def commit(self, work: Work) -> None:
        """Once the step is launched, and the tokens that it reads are filled in."""
        self.cache.commit(work.batch)
        for _, sample in work.draws:
            if sample.parks:
                self._park(sample)
            elif sample.num_drawn == sample.request.max_tokens or sample.finished:
                self.release(sample)
            elif sample.followers:
                self._fork(sample)
        for sample in reversed(work.samples[work.num_decoding :]):
            if not sample.request.max_tokens and not self._running[sample].num_pending:
                self._park(sample)
                self.branch(sample, sample.branches)

    def branch(self, parent: Sample, branches: list[Sample]) -> None:
        """These go next. None may share more with `parent` than the one before it."""
        parent.branches = list(branches)
        for sample in reversed(branches):
            sample.parent = parent
            self._waiting.appendleft(sample)
        if not branches and parent in self._parked:
            self.cache.release(self._parked.pop(parent))

    def release(self, sample: Sample) -> None:
        if self.cache.states:
            self.cache.states.unclaim(sample)
        if sample.sequence is not None:
            self.cache.release(self._running.pop(sample))
            sample.sequence = None

    def unpark(self) -> bool:
        """For when nothing else can go on. Returns whether any sample was parked."""
        parked, self._parked = self._parked, {}
        for sequence in parked.values():
            self.cache.release(sequence)
        return bool(parked)

    def withdraw(self) -> list[Sample]:
        """Give back all samples, to be added to a later scheduler."""
        samples = [*self._running, *self._waiting]
        for sample in samples:
            self.release(sample)
        self._waiting.clear()
        return samples

    def _park(self, sample: Sample) -> None:
        self._parked[sample], sample.sequence = self._running.pop(sample), None

    def _extend(self) -> list[Sample]:
        """Make room for one more token in each sample that decodes, and return those."""
        while True:
            rows = {sample: own for sample, own in self._running.items() if not own.num_pending}
            try:
                self.cache.append_each(rows.values(), [0] * len(rows))
            except OutOfBlocksError:
                self._preempt(next(reversed(self._running)))
            else:
                return list(rows)

    def _preempt(self, sample: Sample) -> None:
        self.release(sample)
        self._waiting.appendleft(sample)
        self.stats.preemptions += 1

    def _fork(self, leader: Sample) -> None:
        followers, leader.followers = leader.followers, []
        for follower in followers:
            try:
                (follower.sequence,) = self.cache.fork(self._running[leader])
            except OutOfBlocksError:
                self._preempt(follower)
            else:
                self._running[follower] = follower.sequence

    def _fill(
        self, budget: int, decoding: set[Sample]
    ) -> tuple[dict[Sample, int], dict[Sample, tuple[Readings, slice]]]:
        """Share `budget` tokens among unfinished prompts, and then among new ones.

        Returns each one's tokens, and the entries that are read in them.
        """
        chunks: dict[Sample, int] = {}
        entries: dict[Sample, tuple[Readings, slice]] = {}
        coming: set[bytes] = set()  # the keys that those prompts are about to make hits of
        logits = MAX_READINGS

        def take(sample: Sample) -> None:
            nonlocal budget, logits
            sequence, readings = self._running[sample], sample.request.readings
            start = sequence.num_committed
            stop = start + min(budget, sequence.num_pending)
            if readings:
                stop = readings.limit(stop, logits)
            if (stop := start + self.cache.make_room(sequence, stop - start)) == start:
                budget = 0
                return
            if readings and (taken := readings.take(stop)).start < taken.stop:
                entries[sample], logits = (readings, taken), logits - (taken.stop - taken.start)
            chunks[sample] = stop - start
            budget = budget - chunks[sample] if logits > 0 else 0
            if not sample.shared:  # those who share with a branch are its own branches
                coming.update(self.cache.coming(sequence, self._keys(sample.request)))

        for sample in self._running:
            if budget and sample not in decoding:
                take(sample)
        seats = self.max_rows - sum(1 + len(sample.followers) for sample in self._running)
        deferred: list[Sample] = []
        while budget and self._waiting and len(deferred) < seats:
            sample = self._waiting[0]
            if sample.finished:
                self._waiting.popleft()
            elif sample.parent not in self._parked and not coming.isdisjoint(
                self._keys(sample.request)
            ):
                deferred.append(self._waiting.popleft())  # it will find that prefix cached
            elif self._admit_first(seats):
                seats -= 1 + len(sample.followers)
                take(sample)
            else:
                break
        self._waiting.extendleft(reversed(deferred))
        return chunks, entries

    def _admit_first(self, seats: int) -> bool:
        """Start the first waiting sample, with the followers that have seats, if there is room."""
        sample = self._waiting[0]
        request, group = sample.request, 1 + len(sample.followers)
        # Every part of a group costs a step of prefill, so a group is not let in seat by seat.
        if sample.num_drawn > len(sample.tokens) or seats < min(group, self.max_rows // 8):
            return False
        rows = self.max_rows - seats + min(group, seats)
        with suppress(OutOfBlocksError):
            sample.sequence = self._resume(sample) or self._admit(sample, rows)
        if sample.sequence is None:
            return False
        self._running[self._waiting.popleft()] = sample.sequence
        if self.cache.states:
            self._plan_states(self.cache.states, sample, sample.sequence)
        if parent := sample.parent:
            sample.parent = None  # or a beam would keep all of its ancestors alive
            if parent.branches[-1:] == [sample]:
                self.branch(parent, [])
        if unseated := sample.followers[seats - 1 :]:
            sample.followers, unseated[0].followers = sample.followers[: seats - 1], unseated[1:]
            self._waiting.appendleft(unseated[0])
        if request.num_cached is None:
            request.num_cached = sample.sequence.num_committed
            self.stats.prompt_tokens += len(sample.sequence)
            self.stats.cached_tokens += request.num_cached
        return True

    def _plan_states(self, states: States, sample: Sample, sequence: CachedSequence) -> None:
        """Have it stop for its state where others will start from it."""
        states.unclaim(sample)
        states.keep_at(sequence, [branch.shared for branch in sample.branches])
        ahead = slice(sequence.num_committed, sequence.num_committed + self.cache.block_size)
        if not sample.shared and (block := sample.request.prompt.tokens[ahead]):
            ours = self._keys(sample.request)
            others = [  # most differ in its very next block, and need not be hashed yet
                self._keys(each.request)
                for each in islice(self._waiting, _LOOK_AHEAD)
                if not each.shared and each.request.prompt.tokens[ahead] == block
            ]
            partings = {_common_length(ours, theirs) for theirs in others}
            states.save_at(sequence, partings, awaited=True)

    def _admit(self, sample: Sample, rows: int) -> CachedSequence | None:
        cache, request = self.cache, sample.request
        tokens = request.prompt.tokens + sample.tokens
        if self._running:  # leave a block for every row, or the newcomer is preempted at once
            new = len(tokens) - cache.lookup(tokens, **request.hit_options)
            if not cache.has_room(new, rows):
                return None
            if cache.states and sample.followers:  # a state outlasts its forks' first step
                forking = 1 + sum(bool(each.followers) for each in self._running)
                if rows + forking > cache.states.size:
                    return None
        return cache.admit(tokens, **request.hit_options)

    def _resume(self, sample: Sample) -> CachedSequence | None:
        """From where it parts with its parent, even inside a block. Unless the cache has more."""
        cache, request, parent = self.cache, sample.request, sample.parent
        if parent is None or parent not in self._parked:
            return None
        trunk, prompt, shared = self._parked[parent], request.prompt.tokens, sample.shared
        could_hit = (request.readings and request.readings.next_position) or 0
        if not cache.can_truncate(trunk, shared) or (
            could_hit - shared >= cache.block_size
            and cache.lookup(prompt, **request.hit_options) > shared
        ):
            return None
        rest = prompt[shared:] + sample.tokens[max(shared - len(prompt), 0) :]
        cache.truncate(trunk, shared)
        if sample is parent.branches[-1]:
            cache.append(trunk, rest)
            return self._parked.pop(parent)
        (fork,) = cache.fork(trunk)
        try:
            cache.append(fork, rest)
        except OutOfBlocksError:
            cache.release(fork)
            raise
        return fork

    def _keys(self, request: Request) -> list[bytes]:
        """Those of the prompt's blocks that a cache hit could supply."""
        if request.keys is None:
            tokens, size = request.prompt.tokens, self.cache.block_size
            keys = block_keys(tokens, size, images=request.images)
            request.keys = keys[: (len(tokens) - 1) // size]
        return request.keys


def _common_length(ours: list[bytes], theirs: list[bytes]) -> int:
    """A key stands for all that came before it, so once two chains differ, they always do."""
    places = range(min(len(ours), len(theirs)))
    return bisect_left(places, True, key=lambda place: ours[place] != theirs[place])
