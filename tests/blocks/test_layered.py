"""`LayeredCache` on a made-up memory, in which each cell holds all the tokens that led to it."""

from contextlib import suppress
from random import Random

import pytest

from kvgrove.blocks import states
from kvgrove.blocks.layered import LayeredCache
from kvgrove.blocks.limits import OutOfBlocksError
from kvgrove.blocks.states import BLANK


class Memory:
    def __init__(self, cache, windows, has_full):
        self.cache, self.blocks, self.states = cache, {}, {BLANK: ()}
        self.tables = [*enumerate([10**9, *windows])][not has_full :]

    def step(self, sequences, counts):
        """Every layer of every row must find just what that row's own tokens left."""
        cache, size = self.cache, self.cache.block_size
        counts = [*map(cache.make_room, sequences, counts)]
        rows = [each for each, count in zip(sequences, counts, strict=True) if count]
        batch = cache.batch(rows, filter(None, counts))
        for kind, pairs in cache.take_transfers():
            sides = (kind == "swap_in", kind == "swap_out")
            moved = {(sides[1], b): dict(self.blocks.get((sides[0], a), {})) for a, b in pairs}
            self.blocks |= moved
        spans = [
            (tuple(each.tokens), each.num_committed, stop)
            for each, stop in zip(rows, batch.seq_lens, strict=True)
        ]
        for table, window in self.tables:
            written = [tokens[: at + 1] for tokens, *span in spans for at in range(*span)]
            for slot, tokens in zip(batch.places[table], written, strict=True):
                self.blocks.setdefault((False, slot // size), {})[slot % size] = (table, tokens)
            for blocks, (tokens, start, stop) in zip(batch.tables[table], spans, strict=True):
                for at in range(max(start + 1 - window, 0), stop):
                    found = self.blocks[False, blocks[at // size]][at % size]
                    assert found == (table, tokens[: at + 1])
        if cache.states:  # row after row, so that one which overwrites another's source is caught
            for (tokens, start, stop), *slots in zip(spans, *batch.places[-2:], strict=False):
                assert self.states[slots[0]] == tokens[:start]
                self.states[slots[1]] = tokens[:stop]
        cache.commit(batch)


@pytest.mark.parametrize(
    ("windows", "has_full"), [((), True), ((5, 5), True), ((1, 6), True), ((4, 4), False)]
)
@pytest.mark.parametrize("seed", range(8))
def test_each_row_finds_its_own_past(windows, has_full, seed, monkeypatch):
    monkeypatch.setattr(states, "_WORTH_A_STOP", 2)
    random = Random(seed)
    size, num_states = random.choice([1, 2, 4]), random.choice([3, 20, *[0] * len(windows)])
    cache = LayeredCache(
        random.choice([40, 160]) // size,
        size,
        num_host_blocks=random.choice([0, 50]),
        windows=windows,
        has_full=has_full,
        num_states=num_states,
    )
    memory, live, stem = Memory(cache, windows, has_full), [], random.choices([1, 2], k=14)
    for _ in range(300):
        one, act = random.choice(live or [None]), random.randrange(7) if live else 0
        with suppress(OutOfBlocksError):
            if act == 0:
                prompt = stem[: random.randrange(14)] + random.choices([1, 2], k=3)
                expected = cache.lookup(prompt)
                live.append(cache.admit(prompt))
                assert live[-1].num_cached == expected
                if cache.states:
                    cache.states.keep_at(live[-1], random.choices(range(len(prompt)), k=2))
            elif act == 1:
                live += cache.fork(one, 2)
            elif act == 2:
                lengths = [n for n in range(len(one) + 1) if cache.can_truncate(one, n)]
                cache.truncate(one, random.choice(lengths))
                cache.append(one, random.choices([1, 2], k=2))
            elif act == 3:
                cache.append_each(live, random.choices([1, 2], k=len(live)))
            else:
                memory.step(live, [random.randint(0, each.num_pending) for each in live])
        while len(live) > 4 or (live and random.random() < 0.1):
            cache.release(live.pop(random.randrange(len(live))))
    for each in live:
        cache.release(each)
    assert cache.stats.hit_tokens > 0
    assert not cache._pool.device.holders.any()
    assert not cache._pool.host.holders.any()
    assert not num_states or cache.states._slots.num_unwanted == num_states
    assert not num_states or not cache.states._slots.wants
    cache.reset()
    assert cache.lookup(stem) == 0


def test_one_window_leaves_room_for_another():
    cache = LayeredCache(10, 4, windows=[3, 12], has_full=False)
    sequence = cache.admit(range(40))
    assert cache.make_room(sequence, 40) == 20


def test_decoding_keeps_only_its_latest_state():
    cache = LayeredCache(100, 4, num_states=4)
    memory, prompt = Memory(cache, (), True), list(range(70))
    sequence = cache.admit(prompt)
    for token in range(60):
        memory.step([sequence], [sequence.num_pending])
        cache.append(sequence, token)
    assert [cache.lookup(sequence.tokens[:n]) for n in (70, 120, 130)] == [68, 68, 128]


def test_a_sequence_goes_back_only_to_what_its_layers_still_have():
    cache = LayeredCache(100, 4, windows=[8])
    sequence = cache.admit(range(22))
    Memory(cache, [8], True).step([sequence], [22])
    assert [n for n in range(23) if cache.can_truncate(sequence, n)] == [19, 20, 21, 22]
    with pytest.raises(ValueError, match="all layers can go back to, got 18"):
        cache.truncate(sequence, 18)
    assert len(sequence) == 22
