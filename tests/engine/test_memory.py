"""The size of the cache, sleeping, and a cache in FP8."""

import asyncio
import gc
import weakref

import pytest
import torch

import kvgrove as kg
from kvgrove.engine import context, memory
from kvgrove.engine.graphs import DecodeGraphs
from tests.tiny import count_tokens, logprob_errors, random_tokens, sampled, tiny, token_ids

PROMPT = random_tokens(21)
anywhere = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def _no_collector(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    gc.disable()
    yield
    gc.enable()


def storages_of(llm):
    cache = llm._engine.runner.cache
    tensors = (*cache.tensors, *cache.states, *cache._host)
    return [weakref.ref(each.untyped_storage()) for each in tensors]


def fail(*_):
    raise MemoryError


@pytest.mark.parametrize("num_blocks", [2, 3, 8])
def test_windows_take_no_more_memory_than_one_table_and_hold_as_long_a_sequence(num_blocks):
    kinds = ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
    model = tiny("gemma3_text", num_hidden_layers=5, layer_types=kinds)  # a table is half empty
    sizes = {"block_size": 4, "num_blocks": num_blocks, "num_host_blocks": 5}
    llm = kg.LLM(model, max_num_batched_tokens=16, **sizes)
    cache, block_bytes = llm._engine.runner.cache, 5 * 2 * 4 * 2 * 16 * 4
    assert sum(each.nbytes for each in cache.tensors) <= num_blocks * block_bytes
    assert sum(each.nbytes for each in cache._host) <= 5 * block_bytes
    prompt = random_tokens(4 * num_blocks - 2)
    results = llm.generate(prompt, sampled(n=2, max_tokens=3, logprobs=5))
    assert logprob_errors(model, results).max() < 1e-4
    assert llm._engine.capacity == {2: 8, 3: 12, 8: 56}[num_blocks]


@pytest.mark.parametrize(
    ("num_blocks", "spare_blocks", "num_states"),
    [(50, 999, 41), (2, 999, 16), (50, 75, 20), (50, 40, 16)],
)
def test_states_take_no_more_than_the_given_blocks_or_what_those_leave(
    num_blocks, spare_blocks, num_states, monkeypatch
):
    monkeypatch.setattr(memory, "_spare_bytes", lambda *_: spare_blocks * 4096)
    llm = kg.LLM(tiny("qwen3_5_text"), num_blocks=num_blocks, max_num_batched_tokens=16)
    cache = llm._engine.runner.cache
    assert sum(each[0].nbytes for each in cache.tensors) == 4096
    assert sum(each[0].nbytes for each in cache.states) == 4992
    assert llm._engine.blocks.states.size == num_states


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_sleep_needs_no_collector(family, monkeypatch):
    monkeypatch.setattr(DecodeGraphs, "_capture", lambda self, call, size: call)
    llm = kg.LLM(tiny(family), num_blocks=8, num_host_blocks=2, max_num_batched_tokens=32)
    runner = llm._engine.runner
    runner.graphs = DecodeGraphs(4)
    llm.generate(PROMPT, sampled(n=2, max_tokens=3))
    llm.score(PROMPT, [[1, 2], [1, 3]])
    held = storages_of(llm) + [weakref.ref(each) for each in (runner.graphs, runner.planning)]
    del runner
    llm.sleep()
    assert not any(each() is not None for each in held)


@pytest.mark.usefixtures("_no_collector")
def test_it_can_sleep_while_an_error_from_a_step_is_held(llama):
    llm = kg.LLM(llama, num_blocks=8, max_num_batched_tokens=32)
    held = storages_of(llm)
    llm._engine.model._module.model.embed_tokens.register_forward_hook(fail)
    with pytest.raises(MemoryError) as _kept:
        llm.generate(PROMPT)
    llm.sleep()
    assert [each() for each in held] == [None] * 4


@pytest.mark.usefixtures("_no_collector")
def test_an_error_that_a_stream_was_given_keeps_no_cache(monkeypatch):
    async def run():
        with pytest.raises(MemoryError):
            await anext(llm.generate(PROMPT))
        await llm.sleep()

    llm = kg.AsyncLLM(tiny("gpt2"), num_blocks=8, max_num_batched_tokens=32)
    held = storages_of(llm)
    monkeypatch.setattr(context, "reshape_and_cache_flash", fail)
    asyncio.run(run())
    assert [each() for each in held] == [None] * 4


@anywhere
def test_asleep_it_holds_no_cache_and_awake_it_has_the_models_updates(place):
    model = tiny("llama").to(place)
    llm = kg.LLM(model, num_blocks=64)
    before = token_ids(llm.generate(PROMPT, sampled(n=2)))
    storages = storages_of(llm)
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


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_graphs_are_made_again_after_sleep_in_one_pass_and_no_memory_stays(family):
    model = tiny(family).cuda()
    counts, held = count_tokens(llm := kg.LLM(model, num_blocks=16, max_num_seqs=4)), []
    for _ in range(3):
        counts.clear()
        results = llm.generate([5], sampled(n=2, logprobs=5))
        assert logprob_errors(model, results).max() < 2e-4
        llm.sleep()
        held.append(torch.cuda.memory_allocated())
        llm.wake_up()
    assert counts == [1, 2]  # the prefill, and the capture
    assert held[2] <= held[1]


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
