import random
from itertools import combinations

import pytest

from kvgrove.workloads.replay import CURVES, Replay
from kvgrove.workloads.traces import Request


def replay_of(*prompts):
    """A letter is a block of 4 tokens, and a full stop is 1 token."""
    chunked = [tuple(((c, 0), 1 if c == "." else 4) for c in prompt) for prompt in prompts]
    return Replay([Request(0, chunks, 0) for chunks in chunked], block_size=4)


def hit_tokens(run, curve, capacity):
    return round(run.hit_rate(curve, capacity) * run.prompt_tokens)


def test_a_loop_by_hand():
    run = replay_of("a.", "b.", "c.", "a.", "b.", "c.")
    assert [hit_tokens(run, "lru", capacity) for capacity in (3, 4)] == [0, 12]
    assert [hit_tokens(run, "clairvoyant", capacity) for capacity in (3, 4)] == [8, 12]
    assert run.unlimited_hit_rate() == 12 / 30


@pytest.mark.parametrize("curve", CURVES)
def test_the_last_token_is_computed_and_long_prompts_are_cut(curve):
    run = replay_of("abc", "", "abc", "abc.")
    assert hit_tokens(run, curve, 10**12) == 8 + 12 == run.unlimited_hit_rate() * run.prompt_tokens
    assert hit_tokens(run, curve, 2) == 4 + 4


def test_a_trace_of_empty_prompts_is_refused():
    with pytest.raises(ValueError, match="at least one token"):
        replay_of("")


def best_by_search(prompts, capacity):
    scores = {frozenset(): 0}
    for prompt in prompts:
        after, own = {}, set(prompt.blocks.tolist())
        for cached, score in scores.items():
            score += len(cached & set(prompt.reusable.tolist()))
            for kept in combinations(cached - own, min(len(cached - own), capacity - prompt.size)):
                state = frozenset(own.union(kept))
                after[state] = max(score, after.get(state, 0))
        scores = after
    return max(scores.values())


@pytest.mark.parametrize("seed", range(10))
def test_the_clairvoyant_bound_is_the_best_of_all_choices(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(30)]
    run = replay_of(*(word + rng.choice(["", "."]) for word in words))
    for capacity in (4, 6):
        *policies, bound = (hit_tokens(run, curve, capacity) for curve in CURVES)
        assert max(policies) <= bound == 4 * best_by_search(run.prompts, capacity)
