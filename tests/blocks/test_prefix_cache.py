from itertools import repeat

import numpy as np
import pytest
import torch

import kvgrove as kg
from tests.blocks.steps import compute, serve, start

NINE = list(range(1, 10))


@pytest.fixture(params=["lru", "learned"])
def make(request):
    return lambda blocks=16, **options: kg.PrefixCache(blocks, 4, eviction=request.param, **options)


def test_a_batch_describes_the_pending_tokens(make):
    cache = make()
    old = start(cache, NINE)
    cache.append(old, 50)
    new = cache.admit([1, 2, 3, 4, 60, 61, 62, 63, 64, 65])
    assert (len(new), new.num_cached, new.num_committed, new.num_pending) == (10, 4, 4, 6)

    batch = cache.batch([old, new], query_lens=np.array([1, 3]))
    arrays = {name: value for name, value in vars(batch).items() if not name.startswith("_")}
    assert {name: (value.dtype.name, value.tolist()) for name, value in arrays.items()} == {
        "block_table": ("int32", [[0, 1, 2], [0, 3, 0]]),
        "seq_lens": ("int32", [10, 7]),
        "query_lens": ("int32", [1, 3]),
        "tokens": ("int64", [50, 60, 61, 62]),
        "positions": ("int64", [9, 4, 5, 6]),
        "slots": ("int64", [9, 12, 13, 14]),
    }
    batch.seq_lens[:] = 0
    cache.commit(batch)
    assert cache.batch([old, new]).slots.tolist() == [15, 16, 17]


def test_an_empty_batch(make):
    cache = make()
    batch = cache.batch([])
    cache.commit(batch)
    assert (batch.block_table.shape, batch.seq_lens.shape, batch.slots.shape) == (
        (0, 0),
        (0,),
        (0,),
    )


def test_a_lora_version_is_part_of_the_key(make):
    cache = make()
    serve(cache, NINE, lora=("a", 1))
    assert [cache.lookup(NINE, lora=lora) for lora in (("a", 2), None, ("a", 1))] == [0, 0, 8]
    assert cache.lookup(NINE, salt="a") == 0


def test_an_image_is_part_of_the_key_from_its_block_on(make):
    cache, tokens = make(), [1, 2, 3, 4, 9, 9, 9, 9, 5, 6, 7, 8, 1]
    digest, lookalike = bytes(30) + b"ab", b"\1" + bytes(29) + b"ab"
    serve(cache, tokens, images=[(digest, 4, 4)])
    assert cache.lookup(tokens, images=[(digest, 4, 4)]) == 12
    assert cache.lookup(tokens, images=[(lookalike, 4, 4)]) == 4
    assert cache.lookup(tokens, images=[(digest, 4, 1), (digest, 6, 2)]) == 4  # another mask
    assert cache.lookup(tokens) == 4


def test_an_image_that_was_truncated_away_leaves_the_key(make):
    cache = make()
    sequence = start(cache, NINE, images=[("cat", 5, 2)])
    cache.truncate(sequence, 5)
    cache.append(sequence, NINE[5:])
    compute(cache, sequence)
    assert cache.lookup(NINE) == 8


@pytest.mark.parametrize("length", [4, 6])
def test_tokens_after_a_cut_do_not_pass_for_the_rest_of_an_image(make, length):
    cache, images = make(), [("cat", 2, 6)]
    sequence = cache.admit(NINE, images=images)
    cache.truncate(sequence, length)
    cache.append(sequence, NINE[length:])
    compute(cache, sequence)
    assert cache.lookup(NINE, images=images) == 4


def test_a_partial_block_is_reused_before_a_tail_and_a_tail_before_a_head(make):
    cache = make(3)
    serve(cache, NINE[:8])
    serve(cache, [20, 21])
    for left in (8, 4):
        cache.admit([30])
        assert cache.lookup(NINE) == left
    assert (cache.stats.evicted_blocks, cache.stats.dropped_blocks) == (1, 1)


def test_a_hit_renews_a_block_and_a_lookup_does_not(make):
    cache = make(4)
    for token in (1, 2, 3):
        serve(cache, [token] * 4)
    serve(cache, [1] * 5)
    cache.lookup([2] * 5)
    cache.admit([7] * 8)
    assert [cache.lookup([token] * 5) for token in (1, 2, 3)] == [4, 0, 4]


def test_a_hit_can_be_limited(make):
    cache = make()
    serve(cache, NINE)
    assert [cache.lookup(NINE, max_cached=most) for most in (0, 3, 4, 7, 99)] == [0, 0, 4, 4, 8]
    assert cache.admit(NINE, max_cached=7).num_pending == 5
    with pytest.raises(ValueError, match="max_cached must be at least 0"):
        cache.admit(NINE, max_cached=-1)


def test_blocks_are_findable_only_once_committed(make):
    cache = make()
    aborted = cache.admit(NINE)
    batch = cache.batch([aborted])
    assert cache.lookup(NINE) == 0
    cache.release(aborted)
    cache.commit(batch)
    assert (cache.lookup(NINE), cache.num_free_blocks) == (0, 16)

    sequence = cache.admit(NINE)
    for count, found in ((3, 0), (2, 4), (4, 8)):
        cache.commit(cache.batch([sequence], [count]))
        assert cache.lookup(NINE) == found


def test_a_fully_cached_prompt_still_computes_and_its_chain_goes_on(make):
    cache = make()
    first = start(cache, NINE[:8])
    second = cache.admit(NINE[:8])
    assert second.num_cached == 4
    assert not set(cache.batch([second]).slots // 4) & set(first.block_ids)
    cache.append(second, range(9, 13))
    compute(cache, second)
    assert cache.lookup(range(1, 14)) == 12


def test_a_prefix_computed_twice_is_kept_once(make):
    cache = make()
    both = cache.admit(NINE), cache.admit(NINE)
    compute(cache, *both)
    assert both[0].block_ids[:2] == both[1].block_ids[:2]
    assert cache.num_free_blocks == 16 - 4


def test_forks_share_full_blocks_and_copy_the_partial_one(make):
    cache = make()
    parent = start(cache, NINE)
    forks = cache.fork(parent, 2)
    assert [fork.block_ids for fork in forks] == [[0, 1, 3], [0, 1, 4]]
    assert [(fork.tokens, fork.num_pending) for fork in forks] == [(NINE, 0)] * 2
    ((kind, pairs),) = cache.take_transfers()
    assert (kind, pairs.dtype, pairs.tolist()) == ("copy", np.int64, [[2, 3], [2, 4]])
    assert cache.fork(parent, 0) == []

    (fork,) = cache.fork(start(cache, [7] * 8))
    assert (len(fork.block_ids), cache.take_transfers()) == (2, [])


def test_a_fork_of_a_fork_copies_after_its_parent(make):
    cache = make()
    (child,) = cache.fork(start(cache, [1]))
    cache.fork(child)
    assert compute(cache) == [("copy", [[0, 1]]), ("copy", [[1, 2]])]


def test_writing_after_a_cut_into_a_cached_block_copies_it(make):
    cache = make()
    sequence = start(cache, NINE)
    cache.truncate(sequence, 6)
    assert (sequence.tokens, sequence.block_ids) == (NINE[:6], [0, 1])
    cache.append(sequence, [70, 80])
    assert compute(cache, sequence) == [("copy", [[1, 2]])]
    assert cache.lookup(NINE) == cache.lookup([*NINE[:6], 70, 80, 0]) == 8


def test_a_full_cache_can_still_write_after_a_cut(make):
    cache = make(2)
    sequence = start(cache, NINE[:8])
    cache.truncate(sequence, 6)
    cache.append(sequence, 70)
    assert (compute(cache, sequence), sequence.block_ids, cache.lookup(NINE)) == ([], [0, 1], 4)


def test_sequences_cut_into_one_block_need_a_block_each_and_no_more(make):
    cache = make(2)
    first = start(cache, [1, 2, 3, 4])
    rows = [first, *cache.fork(first)]
    for row in rows:
        cache.truncate(row, 2)
    cache.append_each(rows, [7, 8])
    assert compute(cache, *rows) == [("copy", [[0, 1]])]
    assert [row.block_ids for row in rows] == [[1], [0]]


def test_a_decode_step_grows_every_sequence_or_none(make):
    cache = make(4)
    rows = [start(cache, tokens) for tokens in ([1], [2] * 4, [3] * 4)]
    with pytest.raises(kg.OutOfBlocksError, match="step needs 2"):
        cache.append_each(rows, [7, 8, 9])
    cache.append_each(rows[:2], np.array([7, 8]))
    assert [row.tokens for row in rows] == [[1, 7], [2, 2, 2, 2, 8], [3] * 4]
    assert cache.batch(rows).slots.tolist() == [1, 12]


@pytest.mark.parametrize("token", [7, np.int32(7), np.array(7), torch.tensor(7), torch.tensor([7])])
def test_one_token_in_any_form(make, token):
    cache = make()
    sequence = cache.admit([1])
    cache.append(sequence, token)
    assert sequence.tokens == [1, 7]


def test_a_pin_outlasts_pressure(make):
    cache = make(4)
    sequence = start(cache, NINE)
    pin = cache.pin(sequence)
    cache.release(sequence)
    for token in range(20, 30):
        serve(cache, [token] * 8)
    assert (pin.num_tokens, cache.lookup(NINE), cache.num_free_blocks) == (8, 8, 2)
    cache.unpin(pin)
    with pytest.raises(ValueError, match="unpinned"):
        cache.unpin(pin)
    serve(cache, [40] * 16)
    assert cache.lookup(NINE) == 0


def test_evicted_blocks_go_to_the_host_and_come_back(make):
    cache = make(3, num_host_blocks=8)
    serve(cache, NINE)
    other = cache.admit([20] * 9)
    assert compute(cache, other) == [("swap_out", [[1, 0], [0, 1]])]
    cache.release(other)
    assert cache.lookup(NINE) == 8

    again = cache.admit(NINE)
    out, back = compute(cache, again)
    assert (out[0], len(out[1])) == ("swap_out", 2)
    assert back == ("swap_in", [[1, again.block_ids[0]], [0, again.block_ids[1]]])
    assert vars(cache.stats) == {
        "prompt_tokens": 27,
        "hit_tokens": 8,
        "host_hit_tokens": 8,
        "evicted_blocks": 4,
        "dropped_blocks": 0,
    }
    assert cache.stats.hit_rate == 8 / 27


def test_a_full_host_keeps_the_heads_of_chains(make):
    cache = make(3, num_host_blocks=1)
    serve(cache, NINE)
    serve(cache, [20] * 9)
    assert (cache.lookup(NINE), cache.stats.dropped_blocks) == (4, 1)


def test_a_reset_forgets_both_tiers(make):
    cache = make(3, num_host_blocks=4)
    serve(cache, NINE)
    sequence = start(cache, [20] * 9)
    with pytest.raises(ValueError, match="got 1 and 0 still held"):
        cache.reset()
    cache.release(sequence)
    cache.reset()
    assert (cache.lookup(NINE), cache.lookup([20] * 9), cache.num_free_blocks) == (0, 0, 3)


def other_cache_batch():
    cache = kg.PrefixCache(4)
    return cache.batch([cache.admit([1])])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda c, s: c.admit([5] * 13), kg.OutOfBlocksError, "prompt needs 4.*has 3"),
        (lambda c, s: c.admit([7] * 13), kg.OutOfBlocksError, "prompt needs 4.*has 3"),
        (lambda c, s: c.fork(s, 4), kg.OutOfBlocksError, "fork needs 4"),
        (lambda c, s: c.append(s, [0] * 16), kg.OutOfBlocksError, "needs 4"),
        (lambda c, s: c.admit([]), ValueError, "at least one token"),
        (lambda c, s: c.append(s, [1, -1]), ValueError, "tokens must lie"),
        (lambda c, s: c.append_each([s], [1, 2]), ValueError, "tokens must have 1 entries"),
        (lambda c, s: c.append_each([s, []], [1, 2]), TypeError, "admit or fork"),
        (lambda c, s: c.fork(s, -1), ValueError, "n must be between 0 and"),
        (lambda c, s: c.fork(s, 10**9), ValueError, "n must be between 0 and 262,144"),
        (lambda c, s: c.admit(range(10**12)), ValueError, "at most 67,108,864 tokens"),
        (lambda c, s: c.lookup(torch.ones(1).long().expand(10**12)), ValueError, "at most 67,1"),
        (lambda c, s: c.append(s, np.broadcast_to(1, 10**12)), ValueError, "at most 67,1"),
        (lambda c, s: c.batch([s], repeat(0)), ValueError, "query_lens must have 1 entries"),
        (lambda c, s: c.drop(other_cache_batch()), ValueError, "another cache"),
        (lambda c, s: c.truncate(s, 10), ValueError, "length must be between 0 and 9"),
        (lambda c, s: c.release(0), TypeError, "admit or fork"),
        (lambda c, s: c.release(kg.PrefixCache(4).admit([1])), ValueError, "another cache"),
        (lambda c, s: c.batch(s), TypeError, "must be a list"),
        (lambda c, s: c.batch([s, s]), ValueError, "twice"),
        (lambda c, s: c.batch([s], [1]), ValueError, r"query_lens\[0\] must be between 0 and 0"),
        (lambda c, s: c.batch([s], []), ValueError, "query_lens must have 1"),
        (lambda c, s: c.commit(s), TypeError, "batch must be"),
        (lambda c, s: c.commit(other_cache_batch()), ValueError, "another cache"),
        (lambda c, s: c.unpin(s), TypeError, "pin must be"),
    ],
)
def test_misuse_changes_nothing(make, misuse, error, message):
    cache = make(6, num_host_blocks=2)
    serve(cache, [7] * 8)
    sequence = start(cache, NINE)

    def state():
        found = cache.lookup([7] * 9)
        return found, cache.num_free_blocks, cache.stats, sequence.tokens, sequence.block_ids

    before = state()
    with pytest.raises(error, match=message):
        misuse(cache, sequence)
    assert (state(), cache.take_transfers()) == (before, [])
    cache.release(sequence)
    assert cache.num_free_blocks == 6


def test_a_sequence_cannot_be_released_twice(make):
    cache = make()
    sequence = cache.admit(NINE)
    cache.release(sequence)
    with pytest.raises(ValueError, match="released"):
        cache.release(sequence)
    assert cache.num_free_blocks == 16


def test_a_stale_batch_commits_no_row(make):
    cache = make()
    intact, cut = cache.admit(NINE), cache.admit([5] * 9)
    batch = cache.batch([intact, cut])
    cache.truncate(cut, 2)
    with pytest.raises(ValueError, match="stale"):
        cache.commit(batch)
    assert intact.num_committed == 0


def test_forgetting_the_transfers_is_caught(make):
    cache = make()
    (fork,) = cache.fork(start(cache, NINE))
    cache.append(fork, 1)
    with pytest.raises(ValueError, match="take_transfers"):
        cache.commit(cache.batch([fork]))


def test_a_fork_that_needs_no_block_is_limited_by_the_tokens_that_it_copies():
    cache = kg.PrefixCache(2, block_size=8192)
    with pytest.raises(ValueError, match="at most 1,073,741,824, got 200,000 times 8,192"):
        cache.fork(start(cache, range(8192)), 200_000)


def test_endless_tokens_are_refused(monkeypatch):
    monkeypatch.setattr("kvgrove.blocks.keys.MAX_TOKENS", 100)
    with pytest.raises(ValueError, match="at most 100 tokens"):
        kg.block_keys(repeat(1), 4)


@pytest.mark.parametrize("name", ["num_blocks", "block_size", "num_host_blocks"])
def test_an_absurd_size_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} must be between . and 67,108,864"):
        kg.PrefixCache(**{"num_blocks": 4, name: 10**9})


@pytest.mark.parametrize(
    "bad", [{"num_blocks": 0}, {"block_size": 0}, {"num_host_blocks": -1}, {"eviction": "fifo"}]
)
def test_bad_construction(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        kg.PrefixCache(**{"num_blocks": 4} | bad)
