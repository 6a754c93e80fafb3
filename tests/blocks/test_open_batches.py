"""A batch keeps the blocks that it names until it is committed or dropped."""

import pytest

import kvgrove as kg
from tests.blocks.steps import compute, serve, start

NINE = list(range(1, 10))


def blocks_of(batch):
    return set(batch.block_table.flat)


def take_every_free_block(cache):
    return set(cache.admit([77] * 4 * cache.num_free_blocks, salt="other").block_ids)


def test_a_commit_does_not_free_the_duplicates_that_a_later_batch_names():
    cache = kg.PrefixCache(8, 4)
    first, second = cache.admit(NINE), cache.admit(NINE)
    compute(cache, first)
    earlier = cache.batch([second])
    cache.append(second, 10)
    later = cache.batch([second])
    cache.commit(earlier)
    assert second.block_ids[:2] == first.block_ids[:2]
    assert not take_every_free_block(cache) & blocks_of(later)
    cache.commit(later)
    assert (cache.num_free_blocks, second.num_pending) == (2, 0)


@pytest.mark.parametrize("end", ["drop", "delete"])
@pytest.mark.parametrize(
    "change",
    [
        lambda cache, sequence: cache.release(sequence),
        lambda cache, sequence: cache.truncate(sequence, 0),
        lambda cache, sequence: (cache.release(sequence), cache.reset()),
    ],
)
def test_blocks_that_are_read_or_written_outlast_their_sequence(change, end):
    cache = kg.PrefixCache(8, 4, num_host_blocks=4)
    serve(cache, NINE)
    sequence = cache.admit([*NINE, *NINE])
    batch = cache.batch([sequence], [2])
    change(cache, sequence)
    assert take_every_free_block(cache) == set(range(8)) - blocks_of(batch)
    if end == "drop":
        cache.drop(batch)
    else:
        del batch
    assert cache.num_free_blocks == 3


@pytest.mark.parametrize("committed", [0, 6])
def test_tokens_after_a_cut_go_to_a_block_that_no_open_batch_names(committed):
    cache = kg.PrefixCache(8, 4)
    sequence = cache.admit(NINE[:7])
    cache.commit(cache.batch([sequence], [committed]))
    stale = cache.batch([sequence])
    cache.truncate(sequence, 5)
    cache.append(sequence, 70)
    assert sequence.block_ids[1] not in blocks_of(stale)
    assert compute(cache, sequence) == [("copy", [[1, 2]])]


def test_a_full_cache_does_not_take_an_open_batchs_block_for_a_copy():
    cache = kg.PrefixCache(2, 4)
    sequence = start(cache, NINE[:8])
    batch = cache.batch([sequence])
    cache.truncate(sequence, 6)
    with pytest.raises(kg.OutOfBlocksError):
        cache.append_each([sequence], [70])
    cache.drop(batch)
    cache.append_each([sequence], [70])
    assert sequence.block_ids == [0, 1]


def test_a_batch_that_writes_to_a_block_since_exchanged_is_stale():
    cache = kg.PrefixCache(8, 4)
    sequence = cache.admit(NINE)
    before_cut = cache.batch([sequence])
    cache.truncate(sequence, 6)
    after_cut = cache.batch([sequence])
    cache.append(sequence, 70)
    for batch in (before_cut, after_cut):
        with pytest.raises(ValueError, match="stale"):
            cache.commit(batch)


def test_a_dropped_batch_cannot_be_committed():
    cache = kg.PrefixCache(8, 4)
    batch = cache.batch([cache.admit(NINE)])
    cache.drop(batch)
    with pytest.raises(ValueError, match="dropped"):
        cache.commit(batch)
    assert cache.lookup(NINE) == 0
