"""Models whose layers have states, windows or another layer's KV, against transformers."""

import asyncio
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.engine import memory
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.states import step
from tests.engine.jobs import test_beams, test_scoring
from tests.tiny import (
    HYBRIDS,
    SHARED_KV,
    count_tokens,
    holds_nothing,
    logprob_errors,
    random_tokens,
    sampled,
    stir,
    tiny_if_supported,
    token_ids,
)

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = ["qwen3_5_text", "gemma4_text", "mistral"]  # the last has only windows
COMMON = random_tokens(70)
PROMPTS = [COMMON + random_tokens(5, 1), [7], COMMON + random_tokens(11, 2)]
PARAMS = sampled(n=3, max_tokens=12, logprobs=20)
CHANGES = {"gemma3n_text": SHARED_KV | {"activation_sparsity_pattern": [0.0] * 6}}


def build(family):
    return tiny_if_supported(family, **CHANGES.get(family, {}))


model_of = cache(build)


@pytest.fixture(autouse=True)
def _exact_products(monkeypatch):
    """With flash-linear-attention installed, transformers' own float32 would be TF32."""
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")


def engine(model, **limits):
    """One in which whatever has not been written is NaN."""
    llm = kg.LLM(model, **{"num_blocks": 64} | limits)
    own = llm._engine.runner.cache
    for tensor in (*own.tensors, *(each[:-2] for each in own.states)):
        tensor.fill_(torch.nan)
    return llm


def generate(model, llm, prompts=PROMPTS, params=PARAMS):
    results = llm.generate(prompts, params)
    assert logprob_errors(model, results).max() < 1e-4
    assert holds_nothing(llm)
    return results


@pytest.mark.filterwarnings("ignore:this model waits")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text", "gemma3n_text"])
def test_chunks_forks_hits_and_preemption(family, place):
    model = build(family).to(place)
    blocks = 22 if family in HYBRIDS else 15  # windows make more of theirs
    llm = engine(model, block_size=4, num_blocks=blocks, max_num_batched_tokens=30)
    generate(model, llm, PROMPTS[0], sampled(n=7, max_tokens=13, logprobs=20))
    assert llm.stats.preemptions > 0
    llm.reset_prefix_cache()
    results = generate(model, llm, params=sampled(n=2, max_tokens=3, logprobs=20))
    assert results[2].num_cached_tokens == 68
    test_scoring.check(model, llm.score(COMMON, [[1, 2, 3], [1, 2, 4, 5], [6, 7]]), tolerance=1e-4)


@pytest.mark.parametrize("family", KINDS)
@settings(max_examples=4)
@given(
    block_size=st.sampled_from([1, 4, 16]),
    spare_blocks=st.sampled_from([0, 2, 40]),
    num_host_blocks=st.sampled_from([0, 30]),
    num_states=st.sampled_from([1, 2, 5, 40]),
    max_num_batched_tokens=st.sampled_from([13, 256]),
)
def test_no_limit_changes_the_results(family, spare_blocks, **limits):
    model = model_of(family)
    llm = engine(model, num_blocks=-(-85 // limits["block_size"]) + spare_blocks, **limits)
    generate(model, llm, params=sampled(n=3, max_tokens=5, logprobs=20))
    texts = [[1] * 11, [1] * 9 + [2, 2], [1, 2, 3], [3, 3]]
    test_scoring.check(model, llm.score([COMMON, COMMON[:67]], [texts] * 2), tolerance=1e-4)
    assert holds_nothing(llm)


@pytest.mark.parametrize("family", ["gemma3_text", "mistral"])
def test_windows_are_preempted_and_hold_more_than_their_blocks(family):
    model = model_of(family)
    llm = engine(model, block_size=4, num_blocks=12 if family == "gemma3_text" else 10)
    generate(model, llm, [COMMON[:60], COMMON[3:50]], sampled(n=5, max_tokens=16, logprobs=20))
    assert llm.stats.preemptions > 0
    with pytest.raises(ValueError, match="cache"):
        kg.LLM(model, block_size=4, num_blocks=2).generate(COMMON)


@pytest.mark.parametrize("family", KINDS)
def test_a_common_prefix_is_computed_once_and_a_reply_is_kept(family):
    model = model_of(family)
    counts = count_tokens(llm := engine(model))
    prompts = [COMMON[:64] + random_tokens(70, seed) for seed in (1, 2, 3)]
    reply = token_ids(generate(model, llm, prompts, sampled(n=2, max_tokens=30, logprobs=5)))[0][1]
    assert sum(counts) == 64 + 3 * 70 + 3 * 2 * 29
    later = generate(model, llm, [prompts[0] + reply, prompts[1], [*COMMON[:64], 1]])
    assert [each.num_cached_tokens for each in later] == [160, 128, 64]


def test_a_state_is_saved_where_a_prompt_parts_with_an_earlier_one():
    model = model_of("qwen3_5_text")
    llm = engine(model)
    prompts = [COMMON + random_tokens(80, seed) for seed in (1, 2, 3)]
    assert [generate(model, llm, each)[0].num_cached_tokens for each in prompts] == [0, 0, 64]


def test_samples_that_decode_do_not_evict_the_state_of_their_prompt():
    model = model_of("qwen3_5_text")
    counts = count_tokens(llm := engine(model, num_states=16))  # for 14 samples at a time
    generate(model, llm, COMMON, sampled(n=16, max_tokens=13, logprobs=5))
    assert sum(counts) == 70 + 6 + 16 * 12


def test_a_turn_does_not_evict_the_state_that_a_waiting_turn_starts_from():
    model = model_of("qwen3_5_text")
    llm = engine(model, num_states=5, max_num_seqs=1, num_blocks=128)
    prompts = [random_tokens(70, seed) for seed in range(4)]
    for cached in (0, 64):
        results = generate(model, llm, prompts, sampled(max_tokens=2, logprobs=5))
        assert [each.num_cached_tokens for each in results] == [cached] * 4
        prompts = [each + COMMON[:64] for each in prompts]
    assert not llm._engine.blocks.states._slots.wants


def test_a_state_is_saved_for_a_prompt_that_is_far_back_in_the_queue():
    counts = count_tokens(llm := engine(model_of("qwen3_5_text"), max_num_seqs=4, num_states=8))
    first, last = (COMMON[:64] + random_tokens(70, seed) for seed in (1, 2))
    llm.generate([first, *([each] for each in range(40)), last], sampled(max_tokens=1))
    assert sum(counts) == 64 + 2 * 70 + 40


def test_prompts_wait_for_the_states_that_their_forks_need():
    model = model_of("qwen3_5_text")
    counts = count_tokens(llm := engine(model, num_states=10))
    prompts = [random_tokens(9, seed) for seed in range(4)]
    generate(model, llm, prompts, sampled(n=2, max_tokens=4, logprobs=5))
    assert (llm.stats.preemptions, sum(counts)) == (0, 4 * (9 + 2 * 3))


def test_a_convolution_may_have_no_past():
    model = tiny_if_supported("lfm2", conv_L_cache=1)
    generate(model, engine(model), params=sampled(n=2, max_tokens=2, logprobs=5))


def test_states_that_leave_no_room_for_blocks_are_named(monkeypatch):
    monkeypatch.setattr(memory, "_spare_bytes", lambda *_: 2**20)
    with pytest.raises(ValueError, match=r"no room for a cache .* or num_states"):
        kg.LLM(model_of("qwen3_5_text"), num_states=300, max_num_batched_tokens=16)


def test_prompts_do_not_wait_for_a_prefix_whose_state_is_not_saved():
    counts = count_tokens(llm := engine(model_of("qwen3_5_text")))
    llm.generate([[*COMMON[:40], each] for each in range(5)], sampled(max_tokens=1))
    assert counts == [5 * 41]


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_scoring_computes_each_distinct_token_once(family):
    model = model_of(family)
    counts = count_tokens(llm := engine(model))
    prompts, groups = [COMMON[:21], COMMON[:9]], [[[1, 2, 3], [1, 2, 4, 5], [6, 7]], [[8, 9]]]
    test_scoring.check(model, llm.score(prompts, groups), tolerance=1e-4)
    assert sum(counts) == test_scoring.distinct_prefixes(prompts, groups)


@pytest.mark.parametrize("limits", [{}, {"num_states": 3, "num_blocks": 6}])
@pytest.mark.parametrize("family", KINDS)
def test_beam_search(family, limits):
    model = model_of(family)
    params = kg.BeamSearchParams(beam_width=3, max_tokens=6)
    test_beams.check(model, engine(model, block_size=4, **limits), params)


def test_streams():
    async def run():
        async def last(prompt):
            return [result async for result in llm.generate(prompt, PARAMS)][-1]

        llm = kg.AsyncLLM(model, num_blocks=64)
        return await asyncio.gather(*map(last, PROMPTS))

    model = model_of("qwen3_5_text")
    assert logprob_errors(model, asyncio.run(run())).max() < 1e-4


@pytest.mark.parametrize("family", KINDS)
def test_steps_that_are_padded_and_rehearsed_for_graphs(family, monkeypatch):
    def capture(self, call, size):
        call()
        return call

    monkeypatch.setattr(DecodeGraphs, "_capture", capture)
    llm = engine(model := model_of(family), max_num_seqs=12)
    llm._engine.runner.graphs = graphs = DecodeGraphs(12)
    generate(model, llm, params=[sampled(n=3, max_tokens=n, logprobs=20) for n in (4, 9, 14)])
    assert {12, 8, 4} <= set(graphs._replays)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:this model waits")
@pytest.mark.parametrize("family", [*KINDS, "lfm2"])
def test_decode_steps_are_captured(family):
    model = build(family).cuda()
    counts = count_tokens(llm := engine(model))
    for _ in range(2):
        counts.clear()
        generate(model, llm, [5])
    assert counts == [1]  # Python ran only the prefill


@pytest.mark.parametrize("place", PLACES)
def test_states_are_close_in_bfloat16(place):
    if place == "cuda":
        pytest.importorskip("fla")
    dims = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    model = tiny_if_supported("qwen3_5_text", **dims).to(place, torch.bfloat16)
    assert logprob_errors(model, engine(model).generate(PROMPTS, PARAMS)).median() < 0.1


@pytest.mark.gpu
def test_a_model_whose_own_delta_rule_rounds_to_tf32_is_accepted(monkeypatch):
    ops = pytest.importorskip("fla.ops.gated_delta_rule")

    def rule(*args, g, beta, **_):
        return ops.chunk_gated_delta_rule(*args, g=g, beta=beta, use_qk_l2norm_in_kernel=True)

    model = build("qwen3_5_text").cuda()
    with monkeypatch.context() as patch:
        patch.setattr(f"{type(model).__module__}.torch_chunk_gated_delta_rule", rule)
        kg.share_prefixes(model).remove()
        results = engine(model).generate(PROMPTS, PARAMS)
    assert logprob_errors(model, results).max() < 1e-4


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text"])
def test_a_layer_that_shares_kv_has_no_cache_of_its_own(family):
    own = engine(model_of(family), max_model_len=15)._engine.runner.cache
    assert len(own.tensors) == 2 * 4
    assert [each.data_ptr() for each in own.keys[4:]] == [each.data_ptr() for each in own.keys[2:4]]


def test_gemma3n_takes_text_with_its_towers(monkeypatch):
    build_part = transformers.AutoModel.from_config

    def without_timm(config):
        return build_part(config) if config.model_type == "gemma3n_text" else torch.nn.Identity()

    monkeypatch.setattr(transformers.AutoModel, "from_config", without_timm)
    tower = {"hidden_size": 16, "vocab_size": 16}  # each embeds the ids from its offset on
    config = transformers.Gemma3nConfig(
        text_config=model_of("gemma3n_text").config.to_dict() | {"vocab_size_per_layer_input": 288},
        vision_config=tower | {"vocab_offset": 288},
        audio_config=tower | {"vocab_offset": 304},
    )
    torch.manual_seed(0)
    model = stir(transformers.Gemma3nForConditionalGeneration(config).eval())
    llm, prompt = engine(model, block_size=4, max_num_batched_tokens=30), [290, 310, *COMMON]
    for cached in (0, 68):
        (result,) = generate(model, llm, prompt, sampled(n=2, max_tokens=3, logprobs=20))
        assert result.num_cached_tokens == cached
    test_scoring.check(model, llm.score(prompt, [[1, 2, 3], [1, 300, 5]]), tolerance=1e-4)


@pytest.mark.parametrize("name", ["_convolve", "_advance"])
@pytest.mark.parametrize("fault", ["forgets", "writes in place"])
def test_the_check_at_load_refuses_a_kernel_that_mishandles_states(name, fault, monkeypatch):
    right = getattr(step, name)

    def wrong(states, sources, targets, *tokens):
        if fault == "forgets":
            return right(states.clone(), sources, targets, *tokens)
        return right(states, sources, torch.where(sources < 0, targets, sources), *tokens)

    monkeypatch.setattr(step, name, wrong)
    with pytest.raises(ValueError, match=r"logits are (off by|not finite)"):
        kg.LLM(model_of("qwen3_5_text"), num_blocks=4, max_num_batched_tokens=64)
