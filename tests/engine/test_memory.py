"""Sleeping, and a cache in FP8."""

import weakref

import pytest
import torch

import kvgrove as kg
from tests.tiny import logprob_errors, random_tokens, sampled, tiny, token_ids

PROMPT = random_tokens(21)
anywhere = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@anywhere
def test_asleep_it_holds_no_cache_and_awake_it_has_the_models_updates(place):
    model = tiny("llama").to(place)
    llm = kg.LLM(model, num_blocks=64)
    before = token_ids(llm.generate(PROMPT, sampled(n=2)))
    storages = [weakref.ref(each.untyped_storage()) for each in llm._engine.runner.cache.tensors]
    with pytest.raises(ZeroDivisionError) as kept:
        llm.generate(PROMPT, on_result=lambda result: 1 / 0)
    held = llm._engine.runner, kept  # as a traceback would
    llm.sleep()
    llm.sleep()
    assert [each() for each in storages] == [None] * 4
    assert held[0].graphs is None
    with pytest.raises(RuntimeError, match=r"asleep: call wake_up\(\)"):
        llm.score(PROMPT, [1])
    llm.wake_up()
    assert token_ids(llm.generate(PROMPT, sampled(n=2))) == before

    llm.sleep()
    model.model.layers[0].self_attn.v_proj.weight.data *= -1
    llm.wake_up()
    llm.generate(PROMPT, sampled())
    llm.wake_up()  # which changes nothing
    results = llm.generate(PROMPT, sampled(logprobs=5))
    assert results[0].num_cached_tokens == 16
    assert logprob_errors(model, results).max() < 2e-4


@anywhere
@pytest.mark.parametrize(
    ("family", "name", "stored"),
    [
        ("llama", "fp8", torch.float8_e4m3fn),
        ("gemma2", "fp8_e5m2", torch.float8_e5m2),
        ("deepseek_v3", "fp8", torch.float8_e4m3fn),
    ],
)
def test_an_fp8_cache_is_the_usual_one_rounded(family, name, stored, place):
    model = tiny(family).to(place)
    usual, small = (kg.LLM(model, num_blocks=8, kv_cache_dtype=each) for each in ("auto", name))
    results = [llm.generate(PROMPT, sampled(n=2, logprobs=5)) for llm in (usual, small)]
    block = -(-len(PROMPT) // 16) * (family == "gemma2")  # a window's follow the other blocks
    exact, rounded = (llm._engine.runner.cache.keys[0][block] for llm in (usual, small))
    assert torch.equal(rounded.float(), exact.to(stored).float())  # the first layer's first block
    assert 1e-3 < logprob_errors(model, results[1]).median() < torch.finfo(stored).eps


@pytest.mark.parametrize("name", ["kv_cache_dtype", "logprobs_mode"])
def test_an_unknown_choice_is_refused(llama, name):
    with pytest.raises(ValueError, match=f"{name} must be one of .*; got 'int4'"):
        kg.LLM(llama, **{name: "int4"})
