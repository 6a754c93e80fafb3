from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.engine.graphs import DecodeGraphs
from tests.tiny import (
    END,
    byte_tokenizer,
    count_tokens,
    holds_nothing,
    own_logits,
    random_tokens,
    tiny,
)

PROMPTS = [random_tokens(9), [*random_tokens(9), 4], [7]]


@pytest.fixture(scope="module")
def model():
    """One that often ends."""
    model = tiny("llama")
    model.lm_head.weight.data[END] *= 3
    return model


@cache
def plain_search(model, prompt, width, max_tokens, ignore_eos, penalty):
    """Every beam is computed alone, and the search never stops early."""
    beams, ended = [([], 0.0)], []
    for _ in range(max_tokens):
        going = []
        for tokens, total in beams:
            best = own_logits(model, [*prompt, *tokens])[-1].log_softmax(0).topk(2 * width)
            for value, token in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                is_end = token == END and not ignore_eos
                (ended if is_end else going).append(([*tokens, token], total + value))
        beams = sorted(going, key=lambda beam: -beam[1])[:width]
    return sorted(ended + beams, key=lambda beam: -beam[1] / len(beam[0]) ** penalty)[:width]


def check(model, llm, params):
    results = llm.beam_search(PROMPTS, params)
    rules = (params.beam_width, params.max_tokens, params.ignore_eos, params.length_penalty)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = plain_search(model, tuple(prompt), *rules)
        for found, (tokens, total) in zip(result.sequences, expected, strict=True):
            assert found.tokens == prompt + tokens
            assert found.cum_logprob == pytest.approx(total, abs=1e-3)
            own = [each[token].logprob for each, token in zip(found.logprobs, tokens, strict=True)]
            assert sum(own) == pytest.approx(total, abs=1e-3)
            is_stopped = tokens[-1] == END and not params.ignore_eos
            assert found.finish_reason == ("stop" if is_stopped else "length")
    assert holds_nothing(llm)
    return results


@settings(max_examples=15)
@given(
    width=st.sampled_from([1, 4]),
    ignore_eos=st.booleans(),
    penalty=st.sampled_from([0.0, 1.0]),
    spare_blocks=st.sampled_from([0, 2, 99]),
    block_size=st.sampled_from([1, 4, 16]),
    max_num_seqs=st.sampled_from([1, 3, 32]),
)
def test_no_limit_changes_the_beams(model, width, ignore_eos, penalty, spare_blocks, **limits):
    llm = kg.LLM(model, num_blocks=-(-15 // limits["block_size"]) + spare_blocks, **limits)
    check(model, llm, kg.BeamSearchParams(width, 6, ignore_eos, length_penalty=penalty))


def test_each_prompt_may_have_its_own_parameters(model):
    llm, order = kg.LLM(model, num_blocks=99), []
    params = [kg.BeamSearchParams(*each, True) for each in ((1, 6), (4, 2), (2, 4))]
    results = llm.beam_search(PROMPTS, params, on_result=lambda each: order.append(each.index))
    assert order == [1, 2, 0]
    for prompt, own, result in zip(PROMPTS, params, results, strict=True):
        expected = plain_search(model, tuple(prompt), own.beam_width, own.max_tokens, True, 1.0)
        assert [each.tokens for each in result.sequences] == [prompt + t for t, _ in expected]
        assert len(result.sequences[0].logprobs[0]) == 2 * own.beam_width


def test_the_search_stops_once_no_beam_can_win(model):
    llm = kg.LLM(model, tokenizer=byte_tokenizer(), num_blocks=99)
    results = check(model, llm, kg.BeamSearchParams(2, 30, length_penalty=0))
    assert llm.stats.generated_tokens < len(PROMPTS) * 2 * 29
    best = results[0].sequences[0]
    assert best.text == llm.get_tokenizer().decode(best.tokens)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_beam_costs_one_token_a_step_and_decodes_in_graphs(place, monkeypatch):
    model = tiny("llama").to(place)
    llm = kg.LLM(model, num_blocks=99)
    if place == "cpu":
        counts = count_tokens(llm)
        llm.beam_search(PROMPTS[0], kg.BeamSearchParams(4, 6, ignore_eos=True))
        assert counts == [9, 4, 4, 4, 4, 4]
        monkeypatch.setattr(DecodeGraphs, "_capture", lambda self, call, size: call)
        llm._engine.runner.graphs = DecodeGraphs(12)
    check(model, llm, kg.BeamSearchParams(4, 6, ignore_eos=True))
    assert llm._engine.runner.graphs._replays


def test_bad_calls_are_refused(llama):
    llm = kg.LLM(llama, num_blocks=1)
    with pytest.raises(ValueError, match="beam_width must be between 1 and"):
        kg.BeamSearchParams(0, 4)
    with pytest.raises(TypeError, match="must be BeamSearchParams"):
        llm.beam_search([1], kg.SamplingParams())
    with pytest.raises(ValueError, match=r"prompt 1: .* can never fit"):
        llm.beam_search([[1], [1] * 14], kg.BeamSearchParams(2, 4))
