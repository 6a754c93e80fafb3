"""Random use of a cache, against a model of the memory that it manages.

A slot's "KV" is everything that real KV depends on: the request's keys and the tokens so far. The
model runs the cache's transfers and writes, and every sequence must always read back its own.
"""

import random
from collections import Counter
from contextlib import suppress
from itertools import islice

import pytest

import kvgrove as kg

SIZE = 3


class Engine:
    def __init__(self, seed, eviction, num_host_blocks):
        self.rng = random.Random(seed)
        self.cache = kg.PrefixCache(14, SIZE, eviction=eviction, num_host_blocks=num_host_blocks)
        self.device = [[None] * SIZE for _ in range(self.cache.num_blocks)]
        self.host = [None] * num_host_blocks
        self.live = {}  # sequence -> its tokens and keys
        self.pins = {}  # pin -> its blocks, tokens and keys
        self.waiting = []  # batches that are yet to be launched, and what their rows were
        self.seen = [[]]
        self.events = Counter()
        self.state = self.snapshot()

    def words(self, most):
        return self.rng.choices((0, 1), k=self.rng.randint(1, most))

    def admit(self, _):
        tokens = self.rng.choice(self.seen[-12:])[: self.rng.randint(0, 15)] + self.words(4)
        keys = self.rng.choice([{}, {}, {}, {"salt": "a"}, {"lora": ("a", 1)}])
        if len(tokens) > 4 and self.rng.random() < 0.2:
            keys = keys | {"images": [(self.rng.choice("xy"), 4, 1)]}
        expected = self.cache.lookup(tokens, **keys)
        sequence = self.cache.admit(tokens, **keys)
        assert sequence.num_cached == expected < len(tokens)
        self.live[sequence] = tokens, keys

    def append(self, sequence):
        more, (tokens, keys) = self.words(5), self.live[sequence]
        self.cache.append(sequence, more)
        self.live[sequence] = tokens + more, keys

    def append_each(self, _):
        rows = self.rng.sample(list(self.live), self.rng.randint(0, len(self.live)))
        more = self.rng.choices((0, 1), k=len(rows))
        self.cache.append_each(rows, more)
        for row, token in zip(rows, more, strict=True):
            tokens, keys = self.live[row]
            self.live[row] = [*tokens, token], keys

    def fork(self, sequence):
        forks = self.cache.fork(sequence, self.rng.randint(1, 2))
        self.live |= dict.fromkeys(forks, self.live[sequence])

    def truncate(self, sequence):
        length, (tokens, keys) = self.rng.randint(0, len(sequence)), self.live[sequence]
        self.cache.truncate(sequence, length)
        self.live[sequence] = tokens[:length], keys_before(length, keys)

    def release(self, sequence):
        self.cache.release(sequence)
        self.seen.append(self.live.pop(sequence)[0])

    def pin(self, sequence):
        if self.pins:
            self.cache.unpin(self.pins.popitem()[0])
            return
        pin, (tokens, keys) = self.cache.pin(sequence), self.live[sequence]
        blocks = sequence.block_ids[: pin.num_tokens // SIZE]
        self.pins[pin] = blocks, tokens[: pin.num_tokens], keys_before(pin.num_tokens, keys)

    def step(self, _):
        self.transfer()
        rows = self.rng.sample(list(self.live), self.rng.randint(1, len(self.live)))
        counts = [self.rng.randint(0, row.num_pending) for row in rows]
        batch = self.cache.batch(rows, self.rng.choice([None, None, counts]))
        owners = self.owners()
        writes = zip(batch.slots, batch.positions, batch.tokens, strict=True)
        for row, count in zip(rows, batch.query_lens, strict=True):
            for _ in range(count):
                slot, position, token = next(writes)
                assert owners[slot // SIZE] == 1, "a block that is written has one holder"
                assert token == self.live[row][0][position]
                self.device[slot // SIZE][slot % SIZE] = kv(position, *self.live[row])
        for row, table, length in zip(rows, batch.block_table, batch.seq_lens, strict=True):
            self.check_reads(table, length, *self.live[row])
        self.cache.commit(batch)
        self.check_everyone()

    def check_everyone(self):
        for row, (tokens, keys) in self.live.items():
            self.check_reads(row.block_ids, row.num_committed, tokens, keys)
            found = self.cache.lookup([*tokens, 0], **keys)
            assert found >= row.num_committed // SIZE * SIZE
        for blocks, tokens, keys in self.pins.values():
            self.check_reads(blocks, len(tokens), tokens, keys)

    def prepare(self, _):
        """Make a batch, to be launched after any number of other calls."""
        rows = self.rng.sample(list(self.live), min(len(self.live), 2))
        if len(self.waiting) < 2:
            self.waiting.append((self.cache.batch(rows), [self.live[row] for row in rows]))

    def launch_late(self, _):
        if not self.waiting:
            return
        batch, rows = self.waiting.pop(self.rng.randrange(len(self.waiting)))
        self.transfer()
        writes = zip(batch.slots, batch.positions, strict=True)
        for row, table, length, count in zip(
            rows, batch.block_table, batch.seq_lens, batch.query_lens, strict=True
        ):
            for slot, position in islice(writes, count):
                self.device[slot // SIZE][slot % SIZE] = kv(position, *row)
            self.check_reads(table, length, *row)
        self.events["late"] += 1
        if self.rng.random() < 0.8:
            with suppress(ValueError):  # it is stale, and deleting it drops it
                self.cache.commit(batch)
        else:
            self.cache.drop(batch)
        self.check_everyone()

    def transfer(self):
        for kind, pairs in self.cache.take_transfers():
            source = self.host if kind == "swap_in" else self.device
            target = self.host if kind == "swap_out" else self.device
            reads, writes = map(set, pairs.T.tolist())
            assert len(writes) == len(pairs), "the pairs of one call run at once"
            assert source is not target or not reads & writes
            for read, write in pairs:
                target[write] = list(source[read])
            self.events[kind] += 1

    def check_reads(self, blocks, length, tokens, keys):
        found = [slot for block in blocks for slot in self.device[block]][:length]
        assert found == [kv(position, tokens, keys) for position in range(length)]

    def owners(self):
        tables = [row.block_ids for row in self.live] + [pin[0] for pin in self.pins.values()]
        return Counter(block for table in tables for block in table)

    def snapshot(self):
        return self.cache.num_free_blocks, self.cache.stats, self.owners()

    def act(self, late):
        common = [self.admit, self.release, self.step]
        rare = [self.append, self.append_each, self.fork, self.truncate, self.pin]
        rare += [self.prepare, self.launch_late] * 2 if late else []
        action = self.rng.choice(4 * common + rare)
        before = self.state
        try:
            action(self.rng.choice(list(self.live))) if self.live else self.admit(None)
        except kg.OutOfBlocksError:
            self.events["out of blocks"] += 1
            assert self.snapshot() == before
        free, _, owners = self.state = self.snapshot()
        unowned = self.cache.num_blocks - len(owners)
        assert free in (range(unowned + 1) if self.waiting else [unowned])
        for sequence, (tokens, _) in self.live.items():
            assert (sequence.tokens, len(sequence.block_ids)) == (tokens, -(-len(tokens) // SIZE))


def keys_before(length, keys):
    if "images" not in keys or keys["images"][0][1] < length:  # a prompt has one at most
        return keys
    return {name: value for name, value in keys.items() if name != "images"}


def kv(position, tokens, keys):
    return tokens[: position + 1], keys_before(position + 1, keys)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("num_host_blocks", [0, 2, 12])
@pytest.mark.parametrize("eviction", ["lru", "learned"])
def test_every_sequence_reads_its_own_kv_and_no_block_leaks(seed, eviction, num_host_blocks):
    engine = Engine(seed, eviction, num_host_blocks)
    for turn in range(3000):
        engine.act(late=turn >= 1500)

    cache = engine.cache
    engine.waiting.clear()
    for sequence in engine.live:
        cache.release(sequence)
    for pin in engine.pins:
        cache.unpin(pin)
    everything = cache.admit([2] * SIZE * cache.num_blocks)
    assert sorted(everything.block_ids) == list(range(cache.num_blocks))
    # The run must have met what it is meant to test.
    assert min(cache.stats.hit_tokens, cache.stats.dropped_blocks) > 0
    assert set(engine.events) == {"copy", "late", "out of blocks"} | (
        {"swap_in", "swap_out"} if num_host_blocks else set()
    )
