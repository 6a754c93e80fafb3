import itertools
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.engine.graphs import DecodeGraphs
from tests.tiny import (
    count_tokens,
    holds_nothing,
    logprob_errors,
    random_tokens,
    sampled,
    tiny,
    token_ids,
)

COMMON = random_tokens(21)
PROMPTS = [COMMON + random_tokens(3, 1), [5], COMMON + random_tokens(9, 2), COMMON, COMMON[:8]]
PARAMS = [
    sampled(n=3, max_tokens=9),
    sampled(n=2, max_tokens=12, top_k=20, seed=1, stop_token_ids=range(0, 320, 6)),
    sampled(n=5, max_tokens=6, top_p=0.8, seed=2, stop_token_ids=range(0, 320, 4)),
    sampled(n=2, max_tokens=1, seed=3),
    sampled(n=2, temperature=0),
]


@pytest.fixture(scope="module")
def alone(llama):
    """The tokens of each prompt, with a roomy engine to itself."""
    pairs = zip(PROMPTS, PARAMS, strict=True)
    return [token_ids(kg.LLM(llama, num_blocks=64).generate(*pair))[0] for pair in pairs]


@settings(max_examples=12)
@given(
    block_size=st.sampled_from([1, 4, 16]),
    spare_blocks=st.integers(0, 8),
    num_host_blocks=st.sampled_from([0, 3, 40]),
    max_num_seqs=st.sampled_from([1, 2, 4, 32]),
    max_num_batched_tokens=st.sampled_from([7, 20, 256]),
)
def test_no_limit_changes_the_tokens(llama, alone, spare_blocks, **limits):
    llm = kg.LLM(llama, num_blocks=-(-35 // limits["block_size"]) + spare_blocks, **limits)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == alone
    assert holds_nothing(llm)


def test_preempted_samples_resume_with_the_same_tokens(llama, alone):
    llm = kg.LLM(llama, block_size=4, num_blocks=10)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == alone
    assert llm.stats.preemptions > 0
    assert llm.stats.generated_tokens == sum(len(tokens) for each in alone for tokens in each)


def test_a_common_prefix_is_computed_once_and_kept(llama):
    llm = kg.LLM(llama, num_blocks=99, max_num_batched_tokens=50)
    counts = count_tokens(llm)
    prompts = [random_tokens(64) + random_tokens(5, seed) for seed in (1, 2, 3)]
    llm.generate(prompts, sampled(n=4, max_tokens=3))
    assert max(counts) == 50
    assert sum(counts) == 64 + 3 * 5 + 3 * 4 * 2
    assert llm.stats.hit_rate == 2 * 64 / (3 * 69)
    assert llm.stats.reads_saved > 0.5
    assert [result.num_cached_tokens for result in llm.generate(prompts)] == [64] * 3
    llm.reset_prefix_cache()
    assert llm.generate(prompts[0])[0].num_cached_tokens == 0


def test_a_reply_is_cached_for_the_next_turn(llama):
    llm = kg.LLM(llama, block_size=4, num_blocks=32)
    (reply,) = token_ids(llm.generate(COMMON, sampled(max_tokens=12)))[0]
    (result,) = llm.generate(COMMON + reply, sampled(logprobs=5))
    assert result.num_cached_tokens == 32
    assert logprob_errors(llama, [result]).max() < 2e-4


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_evicted_prefix_comes_back_from_the_host(place):
    model = tiny("llama").to(place)
    llm = kg.LLM(model, num_blocks=3, num_host_blocks=8)
    for seed in (0, 1, 0):
        (result,) = llm.generate(random_tokens(40, seed), sampled(logprobs=5))
    assert result.num_cached_tokens == 32
    assert logprob_errors(model, [result]).max() < 2e-4


def test_steps_padded_for_graphs_give_the_same_tokens(llama, alone, monkeypatch):
    monkeypatch.setattr(DecodeGraphs, "_capture", lambda self, call, size: call)
    llm = kg.LLM(llama, num_blocks=64, max_num_seqs=12)
    llm._engine.runner.graphs = graphs = DecodeGraphs(12)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == alone
    assert {8, 4} <= set(graphs._replays)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model waits")
@pytest.mark.parametrize("num_blocks", [4, 64])
def test_cuda_graphs_give_the_tokens_of_the_cpu(alone, num_blocks):
    llm = kg.LLM(tiny("llama").cuda(), num_blocks=num_blocks)
    counts = count_tokens(llm)
    for _ in range(2):
        assert token_ids(llm.generate(PROMPTS, PARAMS)) == alone
    for _ in range(2):
        counts.clear()
        llm.generate([5], sampled())
    assert counts == [1]  # Python ran only the prefill


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_no_step_waits_for_the_gpu(mode):
    llm = kg.LLM(tiny("llama").cuda(), num_blocks=64, logprobs_mode=mode)
    everything = {"repetition_penalty": 1.2, "frequency_penalty": 1, "allowed_token_ids": range(99)}
    params = [*PARAMS[1:], sampled(**everything, min_p=0.1, logprobs=2, prompt_logprobs=2)]
    llm.generate(PROMPTS, params)
    llm.reset_prefix_cache()

    def watched(queue, *arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return queue(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    runner = llm._engine.runner
    runner.forward, runner.draw = partial(watched, runner.forward), partial(watched, runner.draw)
    assert len(llm.generate(PROMPTS, params)) == len(PROMPTS)


def test_ctrl_c_anywhere_in_the_bookkeeping_leaves_a_sound_engine(llama, alone):
    llm = kg.LLM(llama, block_size=4, num_blocks=12, num_host_blocks=8)
    for moment in (3, 40, 170, 333, 520, 777, 1000):
        calls = itertools.count()

        def interrupt(frame, event, arg, calls=calls, moment=moment):
            inside = frame.f_globals.get("__name__", "").startswith("kvgrove.blocks")
            if inside and event == "return" and next(calls) == moment:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                llm.generate(PROMPTS, PARAMS)
        finally:
            sys.setprofile(None)
        assert holds_nothing(llm)
        assert token_ids(llm.generate(PROMPTS[0], PARAMS[0])) == alone[:1]


def test_results_are_reported_as_they_finish_and_calls_do_not_nest(llama):
    llm, order = kg.LLM(llama, num_blocks=8), []
    params = [sampled(max_tokens=count) for count in (5, 1, 3)]
    llm.generate([[1], [2], [3]], params, on_result=lambda result: order.append(result.index))
    assert order == [1, 2, 0]
    with pytest.raises(RuntimeError, match="one at a time"):
        llm.generate([[1], [2], [3]], params, on_result=lambda result: llm.generate([1]))
    assert holds_nothing(llm)
    assert len(llm.generate([1])) == 1


def test_logits_that_are_not_finite_are_an_error():
    model = tiny("llama")
    llm = kg.LLM(model, num_blocks=8)
    model.model.embed_tokens.weight.data[300] = torch.nan
    with pytest.raises(ValueError, match=r"prompt 1: .* not finite"):
        llm.generate([[1], [300]], sampled())
    assert len(llm.generate([1], sampled(max_tokens=1))) == 1
