import copy
import gc
import operator
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, call

import numpy as np
import pytest

import kvgrove as kg


def request_for(tokens, block_size=4, **fields):
    tokens = list(tokens)
    hashes = kg.block_keys(tokens, block_size)
    return SimpleNamespace(block_hashes=hashes, all_token_ids=tokens, **fields)


def ids(blocks):
    return [block.block_id for block in blocks]


def queue(pool):
    return ids(pool.free_block_queue.get_all_free_blocks())


def state(pool):
    blocks = [(block.ref_cnt, block.block_hash) for block in pool.blocks]
    return queue(pool), pool.get_num_free_blocks(), blocks, list(pool.kv_event_queue)


def store(pool, request, group=0):
    count = len(request.block_hashes)
    blocks = pool.get_new_blocks(count)
    pool.cache_full_blocks(request, blocks, 0, count, 4, group)
    return blocks


def low_bits(block_hash):
    return int.from_bytes(block_hash, "big") % 2**64


def test_a_new_pool_queues_all_but_the_null_block():
    pool = kg.BlockPool(num_gpu_blocks=5, enable_caching=True)
    assert pool.null_block is pool.blocks[0]
    assert [block.is_null for block in pool.blocks] == [True, False, False, False, False]
    assert queue(pool) == [1, 2, 3, 4]
    assert pool.get_usage() == 0
    blocks = pool.get_new_blocks(np.int64(3))
    assert [(block.block_id, block.ref_cnt, block.block_hash) for block in blocks] == [
        (block_id, 1, None) for block_id in (1, 2, 3)
    ]
    assert (pool.get_num_free_blocks(), pool.get_usage()) == (1, 0.75)
    assert pool.get_new_blocks(0) == []
    assert kg.BlockPool(1, False).get_usage() == 0


def test_freeing_or_touching_the_null_block_does_nothing():
    pool = kg.BlockPool(4, True)
    blocks = pool.get_new_blocks(1)
    pool.touch([pool.null_block])
    pool.free_blocks([pool.null_block, *blocks, pool.null_block])
    pool.free_blocks(pool.blocks[:1])
    assert (pool.null_block.ref_cnt, queue(pool)) == (0, [1, 2, 3])


def test_a_batch_behaves_as_a_list():
    pool = kg.BlockPool(10, True)
    batch = pool.get_new_blocks(4)
    plain = list(batch)
    assert batch == plain == batch.copy()
    assert batch[-1] is plain[-1] is pool.blocks[4]
    assert batch[1:3] == plain[1:3]
    assert list(reversed(batch)) == plain[::-1]
    assert batch + plain[:1] == plain + batch[:1]
    assert (batch.index(plain[2]), plain[0] in batch, pool.null_block in batch) == (2, True, False)
    with pytest.raises(IndexError):
        batch[4]

    extra, head = pool.get_new_blocks(2), batch[:2]
    for blocks in (batch, plain):
        blocks.reverse()
        blocks.extend(extra)
        blocks.append(blocks.pop(0))
        blocks[1] = pool.null_block
        del blocks[:1]
    assert batch == plain
    assert ids(head) == [1, 2]
    pool.free_blocks(batch)
    assert queue(pool) == [1, 5, 6, 4, 7, 8, 9]


def test_adding_a_batch_to_a_list_in_place_extends_that_list():
    pool = kg.BlockPool(10, True)
    held = {"request": []}
    for count in (2, 3):
        blocks = held["request"]
        blocks += pool.get_new_blocks(count)
    assert ids(blocks + pool.get_new_blocks(1)) == [1, 2, 3, 4, 5, 6]
    assert ids(held["request"]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "use",
    [
        *(operator.add, operator.iadd, operator.eq, operator.ne),
        lambda a, b: (list(a) + b, a == b[:0], list(a[:0]) != a, list(a) == a),
        lambda a, b: (a * 2, 2 * b),
        lambda a, b: operator.imul(a, 2),
        lambda a, b: operator.iadd(a, a),
        lambda a, b: a.sort(key=lambda block: -block.block_id),
        lambda a, b: (a.insert(1, b.pop()), b.remove(b[0])),
        lambda a, b: (a.clear(), b.count(b[0])),
        lambda a, b: operator.setitem(a, slice(1, 2), b),
        lambda a, b: (copy.copy(a), b.copy().pop(), repr(b[:1])),
        lambda a, b: (isinstance(a, list), bool(a), bool(a[:0]), a[np.int64(1)], a[True], (*b,)),
    ],
)
def test_a_batch_does_what_a_list_does(use):
    pool = kg.BlockPool(10, True)
    batches = pool.get_new_blocks(3), pool.get_new_blocks(2)
    lists = [list(batch) for batch in batches]
    assert use(*batches) == use(*lists)
    for batch, plain in zip(batches, lists, strict=True):
        assert (batch.ids.tolist(), batch.copy()[1:].ids.tolist()) == (ids(plain), ids(plain[1:]))


def test_a_list_has_no_method_that_would_see_a_packed_batch_as_empty():
    packed = type(kg.BlockPool(2, True).get_new_blocks(1))
    harmless = {
        "__class_getitem__",
        "__getattribute__",
        "__new__",
        "__sizeof__",
        "__hash__",
        "copy",
    }
    assert set(vars(list)) - set(vars(packed)) <= harmless


def test_a_reversed_batch_is_an_iterator_that_freeing_uses_up():
    pool = kg.BlockPool(6, True)
    backwards = reversed(pool.get_new_blocks(4))
    assert next(backwards).block_id == 4
    pool.free_blocks(backwards)
    assert (queue(pool), list(backwards)) == ([3, 2, 1, 5], [])


def test_ids_are_a_private_array():
    batch = kg.BlockPool(10, True).get_new_blocks(3)
    batch.ids[:] = 0
    assert (batch.ids.dtype, batch.ids.tolist()) == (np.int64, [1, 2, 3])


def test_a_partial_block_is_reused_before_a_tail_and_a_tail_before_a_head():
    pool = kg.BlockPool(4, True)
    request = request_for(range(8))
    first, second = store(pool, request), pool.get_new_blocks(1)
    pool.free_blocks(reversed(first))
    pool.free_blocks(second)

    def hits():
        return [pool.get_cached_block(key, [0]) is not None for key in request.block_hashes]

    assert (pool.get_new_blocks(1), hits()) == (second, [True, True])
    assert (pool.get_new_blocks(1), hits()) == (first[1:], [True, False])


@pytest.mark.parametrize(
    ("caching", "evict_first", "expected"),
    [(True, False, [3, 2, 1]), (True, True, [2, 1, 3]), (False, False, [2, 1, 3])],
)
def test_where_hashed_blocks_rejoin(caching, evict_first, expected):
    pool = kg.BlockPool(4, caching)
    pool.free_blocks(store(pool, request_for(range(8)))[::-1], evict_first=evict_first)
    assert queue(pool) == expected


def test_a_lookup_needs_every_group():
    pool = kg.BlockPool(8, True)
    request = request_for(range(4))
    key = request.block_hashes[0]
    (one,), (other,) = store(pool, request, group=0), store(pool, request, group=258)
    assert other.block_hash == key + b"\0\0\1\2"
    assert pool.get_cached_block(key, kv_cache_group_ids=[258, 0]) == [other, one]
    assert pool.get_cached_block(key, [0, 1]) is None
    assert len(pool.cached_block_hash_to_block) == 2


def test_masks_null_blocks_and_finer_hashes():
    pool = kg.BlockPool(8, True, hash_block_size=2)
    request = request_for(range(16), block_size=2)
    blocks = [pool.null_block, *pool.get_new_blocks(3)]
    pool.cache_full_blocks(request, blocks, 0, 4, 4, 0, block_mask=[True, True, False, True])
    pool.cache_full_blocks(request, blocks, 3, 2, 4, 0)
    keys = [key + bytes(4) for key in request.block_hashes]
    assert [block.block_hash for block in blocks] == [None, keys[3], None, keys[7]]


def test_events():
    pool = kg.BlockPool(4, True, 4, True, num_hash_lookahead_tokens=1, medium="CPU")
    lora = SimpleNamespace(adapter_id=7, name="poet")
    request = request_for(range(13), lora_request=lora, session_id="s")
    short = list(map(low_bits, request.block_hashes))
    blocks = pool.get_new_blocks(3)
    pool.cache_full_blocks(request, blocks, 0, 1, 4, 2)
    pool.cache_full_blocks(request, blocks, 1, 3, 4, 2)
    pool.free_blocks(blocks[::-1])
    assert pool.take_events() == [
        kg.BlockStored(short[:1], None, [0, 1, 2, 3], 4, 7, "CPU", "poet", 2, "s", [[4]]),
        kg.BlockStored(
            short[1:], short[0], [*range(4, 12)], 4, 7, "CPU", "poet", 2, "s", [[8], [12]]
        ),
    ]
    pool.free_blocks(pool.get_new_blocks(1))
    pool.evict_blocks({1, 3})
    assert pool.reset_prefix_cache()
    assert pool.take_events() == [
        kg.BlockRemoved([short[2]], "CPU", 2),
        kg.BlockRemoved([short[0]], "CPU", 2),
        kg.AllBlocksCleared(),
    ]
    assert pool.take_events() == []


@pytest.mark.parametrize("events", [False, True])
def test_a_program_for_older_vllm(events):
    pool = kg.BlockPool(6, True, events)
    request = request_for(range(8))
    groups = store(pool, request, group=0), store(pool, request, group=1)
    pool.free_blocks(groups[0])
    pool.touch((list(groups[0]), groups[1][:1], []))
    pool.touch((groups[0][1:],))
    pool.touch(())
    assert ([block.ref_cnt for block in pool.blocks], queue(pool)) == ([0, 1, 2, 2, 1, 0], [5])
    assert len(pool.take_events()) == 2 * events


def test_a_reset_waits_until_nothing_is_held(caplog):
    pool = kg.BlockPool(4, True)
    blocks = store(pool, request_for(range(8)))
    before = state(pool)
    assert not pool.reset_prefix_cache()
    assert state(pool) == before
    assert "2 blocks are held" in caplog.text
    pool.free_blocks(blocks)
    assert pool.reset_prefix_cache()
    assert (queue(pool), blocks[0].block_hash, pool.take_events()) == ([3, 1, 2], None, [])


def test_a_metrics_collector_is_told():
    collector = Mock()
    pool = kg.BlockPool(2, True, metrics_collector=collector)
    (block,) = store(pool, request_for(range(4)))
    pool.touch([block])
    pool.evict_blocks([1])
    pool.free_blocks([block, block])
    pool.reset_prefix_cache()
    assert collector.mock_calls == [
        call.on_block_allocated(block),
        call.on_block_accessed(block),
        call.on_block_evicted(block),
        call.reset(),
    ]


def foreign():
    return kg.BlockPool(8, True).get_new_blocks(2)


def cache(pool, blocks, stop=2, block_size=4, request=None, **options):
    request = request or request_for(range(20, 28))
    pool.cache_full_blocks(request, blocks, 0, stop, block_size, 0, **options)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p, b: p.free_blocks([b[2], p.blocks[7]]), ValueError, "double free block 7"),
        (lambda p, b: p.free_blocks([b[2], b[3], b[2]]), ValueError, "ref_cnt is 1.*takes 2"),
        (lambda p, b: p.free_blocks([b[0], *foreign()]), ValueError, "another pool"),
        (lambda p, b: p.free_blocks(foreign()), ValueError, "another pool"),
        (lambda p, b: p.free_blocks([b[0], 2]), TypeError, "ordered_blocks must hold blocks"),
        (lambda p, b: p.free_blocks(b[0]), TypeError, "iterable of blocks"),
        (lambda p, b: p.touch([p.blocks[7], *foreign()]), ValueError, "another pool"),
        (lambda p, b: p.touch(([p.blocks[7]], foreign())), ValueError, "another pool"),
        (lambda p, b: p.touch(([p.blocks[7]], b[0])), TypeError, "must hold blocks, got list"),
        (lambda p, b: p.get_new_blocks(4), kg.OutOfBlocksError, "needs 4, and the pool has 3"),
        (lambda p, b: p.get_new_blocks(-1), ValueError, "num_blocks must be at least 0"),
        (lambda p, b: p.get_new_blocks(1.0), TypeError, "num_blocks must be an integer"),
        (lambda p, b: p.evict_blocks([1, 8]), ValueError, "block_ids must be between 0 and 7"),
        (lambda p, b: p.get_cached_block("key", [0]), TypeError, "block_hash must be bytes"),
        (lambda p, b: p.get_cached_block(b"key", [-1]), ValueError, "kv_cache_group_ids"),
        (lambda p, b: cache(p, [b[2], b[0]]), ValueError, "second for block 1"),
        (lambda p, b: cache(p, [b[2], b[2]]), ValueError, "second for block 3"),
        (lambda p, b: cache(p, foreign()), ValueError, "another pool"),
        (lambda p, b: cache(p, b[3:]), ValueError, "blocks must have at least 2"),
        (lambda p, b: cache(p, b, stop=3), ValueError, "block_hashes must have at least 3"),
        (lambda p, b: cache(p, b[2:], block_size=6), ValueError, "multiple of hash_block_size"),
        (lambda p, b: cache(p, b[2:], block_mask=[True]), ValueError, "block_mask must have 2"),
        (
            lambda p, b: cache(p, b[2:], request=SimpleNamespace(block_hashes=[b"a", 1])),
            TypeError,
            "block_hashes must be bytes",
        ),
    ],
)
def test_misuse_changes_nothing(misuse, error, message):
    pool = kg.BlockPool(8, True, hash_block_size=4, enable_kv_cache_events=True)
    blocks = store(pool, request_for(range(8))) + pool.get_new_blocks(2)
    before = state(pool)
    with pytest.raises(error, match=message):
        misuse(pool, blocks)
    assert state(pool) == before


def test_a_batch_cannot_be_freed_twice():
    pool = kg.BlockPool(8, True)
    batch = pool.get_new_blocks(3)
    pool.free_blocks(batch)
    with pytest.raises(ValueError, match="double free"):
        pool.free_blocks(batch)
    assert queue(pool) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("args", "error"),
    [((0, True), ValueError), ((2.0, True), TypeError), ((4, True, True, True), TypeError)],
)
def test_bad_construction(args, error):
    with pytest.raises(error, match=r"num_gpu_blocks|hash_block_size"):
        kg.BlockPool(*args)


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_match_plain_lists(seed):
    rng, size = random.Random(seed), 4 + 3 * seed
    pool = kg.BlockPool(size, True)
    free, holders, hashes = list(range(1, size)), [0] * size, {}
    for _ in range(1500):
        some = rng.choices(range(1, size), k=rng.randint(0, 4))
        action = rng.choice(["get", "free", "free", "free", "touch", "cache", "cache", "evict"])
        if action == "get":
            count = rng.randint(0, len(free))
            assert pool.get_new_blocks(count).ids.tolist() == free[:count]
            for block in free[:count]:
                holders[block] = 1
                hashes.pop(block, None)
            del free[:count]
        elif action == "free":
            holds = [block for block in range(size) for _ in range(holders[block])]
            first, freed = rng.random() < 0.2, []
            some = rng.sample(holds, rng.randint(0, len(holds)))
            pool.free_blocks((pool.blocks[block] for block in some), evict_first=first)
            for block in some:
                holders[block] -= 1
                freed += [block] * (holders[block] == 0)
            back = [block for block in freed if block in hashes and not first]
            free = [block for block in freed if block not in back] + free + back
        elif action == "touch":
            pool.touch([pool.blocks[block] for block in some])
            for block in some:
                holders[block] += 1
            free = [block for block in free if block not in some]
        elif action == "cache":
            new = {
                b: bytes([rng.randrange(3)]) for b in range(size) if holders[b] and b not in hashes
            }
            request = SimpleNamespace(block_hashes=list(new.values()))
            pool.cache_full_blocks(request, [pool.blocks[b] for b in new], 0, len(new), 4, 0)
            hashes |= new
        else:
            pool.evict_blocks(some)
            hashes = {block: key for block, key in hashes.items() if block not in some}

        assert (queue(pool), pool.get_num_free_blocks()) == (free, len(free))
        assert [block.ref_cnt for block in pool.blocks] == holders
        for key in (b"\0", b"\1", b"\2"):
            earliest = [block for block in hashes if hashes[block] == key][:1]
            assert ids(pool.get_cached_block(key, [0]) or []) == earliest


def test_a_block_costs_at_most_64_bytes():
    gc.collect()
    tracemalloc.start()
    pool = kg.BlockPool(100_000, True)
    pool.free_blocks(pool.get_new_blocks(99_999))
    _batch = pool.get_new_blocks(99_999)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held <= 64 * 100_000


def test_the_host_side_imports_no_torch():
    program = (
        "import sys, kvgrove as kg, kvgrove.cli, kvgrove.workloads.replay, kvgrove.bench.pool;"
        "kg.BlockPool(4, True), kg.PrefixCache(4); print('torch' in sys.modules)"
    )
    source = Path(kg.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=source).strip() == b"False"
