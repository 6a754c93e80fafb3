import numpy as np
import pytest

import kvgrove as kg
from kvgrove.blocks.eviction import EvictionQueue
from kvgrove.blocks.leases import fit_leases
from kvgrove.blocks.reuse_stats import LifeTable, ReuseStats
from tests.blocks.steps import compute, serve, start


def gain_over_lru(workload, capacity):
    hits = []
    for eviction in ("lru", "learned"):
        cache = kg.PrefixCache(capacity, 1, eviction=eviction)
        workload(cache, np.random.default_rng(0))
        hits.append(cache.stats.hit_tokens)
    return hits[1] / hits[0]


def fresh(rng, count):
    return rng.integers(2**32, size=count).tolist()


def documents_among_one_offs(cache, rng):
    for _ in range(1500):
        serve(cache, [rng.integers(20)] * 10 if rng.random() < 0.3 else fresh(rng, 10))


def prompts_that_return_and_outputs_that_do_not(cache, rng):
    prompts = [fresh(rng, 10) for _ in range(600)]
    for turn in range(1200):
        sequence = start(cache, prompts[max(turn // 2 - turn % 2 * rng.integers(5, 15), 0)])
        cache.append(sequence, fresh(rng, 20))
        compute(cache, sequence)
        cache.release(sequence)


def conversations_that_end_at_random(cache, rng):
    chats = [[] for _ in range(15)]
    for _ in range(1500):
        chat = chats[rng.integers(len(chats))]
        if rng.random() < 0.3:
            chat.clear()
        chat += fresh(rng, 6)
        serve(cache, chat)


def habits_that_change(cache, rng):
    """First what is reused returns again; then only what has not been reused does."""
    documents_among_one_offs(cache, rng)
    prompts = [fresh(rng, 10) for _ in range(1000)]
    for turn in range(2000):
        serve(cache, prompts[max(turn // 2 - turn % 2 * 15, 0)])


@pytest.mark.parametrize(
    ("workload", "least"),
    [
        (documents_among_one_offs, 2),
        (prompts_that_return_and_outputs_that_do_not, 2),
        (habits_that_change, 2),
        (conversations_that_end_at_random, 0.98),
    ],
)
def test_learning_wins_where_there_is_a_pattern_and_costs_little_elsewhere(workload, least):
    assert gain_over_lru(workload, capacity=220) >= least


def test_a_loop_that_lru_never_hits_is_learned_from_evicted_history():
    lru, learned = (kg.PrefixCache(200, 1, eviction=name) for name in ("lru", "learned"))
    for turn in range(1200):
        for cache in (lru, learned):
            serve(cache, [turn % 40] * 10)
    assert lru.stats.hit_rate == 0
    assert learned.stats.hit_rate > 0.1


def test_reuse_stats_count_running_and_interrupted_waits():
    stats = ReuseStats(num_kinds=2, history_size=1024)
    stats.begin_waits(np.array([0, 1, 2]), np.array([0, 0, 1]), now=0, room=50)
    stats.end_waits(np.array([0]), now=10, reused=True)
    stats.end_waits(np.array([1]), now=30, reused=False)
    table = stats.summarize(now=100)

    fade = np.exp(-100 / 1024)
    assert table.reuses.sum(1) == pytest.approx([fade / 2, 0])
    assert table.waited.sum(1) == pytest.approx([fade * (10 + 30) / 2, fade * 100])
    assert (table.shares.tolist(), table.room) == (pytest.approx([2 / 3, 1 / 3]), 50)


def leases_for(hazards, room):
    ages = np.arange(0.0, 1001, 10)
    waited = np.full((len(hazards), 100), 1e6)
    shares = np.full(len(hazards), 1 / len(hazards))
    return fit_leases(LifeTable(ages, waited * np.array(hazards)[:, None], waited, shares, room))


def test_leases_follow_the_evidence():
    assert leases_for([0.002, 0], room=100).shorter[1] < 0 < leases_for([0.002, 0], 100).shorter[0]
    for alike in leases_for([0.002, 0.002], room=100)[:2]:
        assert alike[0] == alike[1]
    assert not leases_for([0.002, 0], room=10_000).longer.any()


def test_the_queue_orders_by_deadline_then_arrival_and_stays_small():
    queue = EvictionQueue(6)
    queue.push(np.array([0, 1, 2]), np.array([5, 5, 9]))
    queue.push(np.array([3, 4]), np.array([1, 5]))
    for _ in range(100):
        queue.push(np.array([5]), np.array([7]))
        queue.remove(np.array([5]))
    assert len(queue._runs) < 12
    queue.remove(np.array([1]))
    assert (queue.pop(2).tolist(), queue.pop(2).tolist(), queue.size) == ([3, 0], [4, 2], 0)
