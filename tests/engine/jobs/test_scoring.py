import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

import kvgrove as kg
from kvgrove.engine import scheduler
from tests.tiny import (
    VOCAB,
    byte_tokenizer,
    count_tokens,
    holds_nothing,
    own_logits,
    random_tokens,
    sampled,
    tiny,
    token_ids,
)

COMMON = random_tokens(21)
few_tokens = st.lists(st.integers(1, 3), min_size=1, max_size=7)  # so that texts share much


def check(model, results, temperature=1.0, tolerance=2e-4):
    for result in results:
        for score in result.outputs:
            logits = own_logits(model, score.prompt_token_ids + score.token_ids[:-1])
            logits, targets = logits[-len(score.token_ids) :], torch.tensor(score.token_ids)
            expected = (logits / temperature).log_softmax(1).gather(1, targets[:, None])[:, 0]
            assert score.token_logprobs == pytest.approx(expected.tolist(), abs=tolerance)
            assert score.cumulative_logprob == pytest.approx(float(expected.sum()), abs=1e-3)
            assert score.is_greedy == torch.equal(logits.argmax(1), targets)


def distinct_prefixes(prompts, groups):
    texts = [prompt + each for prompt, own in zip(prompts, groups, strict=True) for each in own]
    return len({tuple(text[:stop]) for text in texts for stop in range(1, len(text))})


@settings(max_examples=25)
@given(
    pairs=st.lists(
        st.tuples(few_tokens, st.lists(few_tokens, min_size=1, max_size=4)), min_size=1, max_size=5
    ),
    block_size=st.sampled_from([1, 4, 16]),
    spare_blocks=st.sampled_from([0, 1, 3, 400]),
    max_num_batched_tokens=st.sampled_from([3, 20, 256]),
    readings=st.sampled_from([1, 5, 1024]),
)
def test_scores_are_the_models_and_each_distinct_token_is_computed_once(
    llama, pairs, spare_blocks, readings, **limits
):
    prompts, groups = [COMMON[:6] + prompt for prompt, _ in pairs], [own for _, own in pairs]
    llm = kg.LLM(llama, num_blocks=-(-19 // limits["block_size"]) + spare_blocks, **limits)
    counts = count_tokens(llm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "MAX_READINGS", readings)
        for is_cold in (True, False):
            results = llm.score([{"prompt_token_ids": each} for each in prompts], groups)
            assert [[each.token_ids for each in result.outputs] for result in results] == groups
            check(llama, results)
            assert holds_nothing(llm)
            if is_cold and spare_blocks == 400:
                assert sum(counts) == distinct_prefixes(prompts, groups)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3", "gpt2"])
def test_other_families_and_a_temperature(family, place):
    model = tiny(family).to(place)
    llm = kg.LLM(model, num_blocks=32)
    greedy = llm.generate(COMMON, sampled(temperature=0))[0].outputs[0].token_ids
    (result,) = llm.score(COMMON, [greedy, [*greedy[:3], 7], greedy[:1]], temperature=0.5)
    assert [each.is_greedy for each in result.outputs] == [True, False, True]
    check(model, [result], temperature=0.5)


def test_the_head_sees_only_scored_positions_and_few_at_a_time(llama, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_READINGS", 16)
    llm, rows = kg.LLM(llama, num_blocks=32), []
    head = llm._engine.model._module.lm_head
    head.register_forward_hook(lambda module, args, out: rows.append(out.shape[1]))
    llm.score(random_tokens(100), [random_tokens(40, seed) for seed in (1, 2)])
    assert max(rows) <= 16
    assert sum(rows) == 1 + 2 * 39


def test_a_prompt_that_is_cached_is_not_computed_again(llama):
    llm = kg.LLM(llama, block_size=4, num_blocks=64)
    prompts = [COMMON[:3] + random_tokens(18, seed) for seed in (1, 2)]
    llm.generate(prompts, sampled(max_tokens=1))
    counts = count_tokens(llm)
    check(llama, llm.score(prompts, [[[5, 6]], [[5, 6]]]))
    assert sum(counts) == 2 * 2


@pytest.mark.parametrize(
    ("prompts", "continuations", "expected"),
    [
        ([1, 2], [3, 4], [[[3, 4]]]),
        ([1, 2], [[3], [4]], [[[3], [4]]]),
        ([[1, 2]], [[[3], [4]]], [[[3], [4]]]),
        ([[1], [2]], torch.tensor([[3, 4], [5, 6]]), [[[3, 4]], [[5, 6]]]),
        ([], [], []),
    ],
)
def test_one_prompt_or_one_continuation_needs_no_list(llama, prompts, continuations, expected):
    results = kg.LLM(llama, num_blocks=4).score(prompts, continuations)
    assert [[each.token_ids for each in result.outputs] for result in results] == expected


@pytest.fixture(scope="module")
def merging(llama):
    vocabulary = ["a", "b", " ", " b", "ab"]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, [(" ", "b"), ("a", "b")]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    return kg.LLM(llama, tokenizer=tokenizer, num_blocks=4, max_model_len=20)


@pytest.mark.parametrize(
    ("prompt", "continuation", "context", "tokens"),
    [
        ("a", " b", [0], [3]),
        ("a ", "b", [0], [3]),
        ("ba", "bb", [1, 0], [1]),  # of "b", "ab", "b": as in lm-eval, a merged token is lost
        (" ", "a", [2], [0]),
        ([0, 2], "b", [0, 2], [1]),
        ("a ", [1], [0, 2], [1]),
    ],
)
def test_text_is_split_as_lm_eval_splits_it(merging, prompt, continuation, context, tokens):
    (score,) = merging.score([prompt], [[continuation]])[0].outputs
    assert (score.prompt_token_ids, score.token_ids) == (context, tokens)


def test_a_reply_to_a_chat(llama):
    tokenizer = byte_tokenizer()
    llm = kg.LLM(llama, tokenizer=tokenizer, num_blocks=4)
    (result,) = llm.score([{"role": "user", "content": "Hi"}], ["yes", "no"])
    assert tokenizer.decode(result.outputs[1].prompt_token_ids) == "user: Hi<end>assistant:"
    assert [tokenizer.decode(each.token_ids) for each in result.outputs] == ["yes", "no"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("", "it is empty"),
        ([], "it is empty"),
        ("b", "merges into the prompt's last token"),
        ([VOCAB], "below 320"),
        ([1] * 21, "22 tokens, too many for a context of 20"),
        (None, "tokens must be"),
    ],
)
def test_a_bad_continuation_is_refused_by_its_index_before_any_work(merging, bad, message):
    before = merging.stats
    with pytest.raises((ValueError, TypeError), match=f"prompt 1, continuation 2: .*{message}"):
        merging.score(["b", "a"], [["a"], [[1] * 20, "a", bad]])
    assert merging.stats == before


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_scored(llama, side):
    tokenizer, texts = byte_tokenizer(), ["a grove", "oak"]
    tokenizer.pad_token, tokenizer.padding_side = "<end>", side
    llm, batch = kg.LLM(llama, tokenizer=tokenizer, num_blocks=4), tokenizer(texts, padding=True)
    own = [tokenizer.encode(text) for text in texts]
    assert token_ids(llm.score(["a", "b"], batch)) == [[each] for each in own]
    assert token_ids(llm.score(["a", "b"], [batch, tokenizer("oak")])) == [own, own[1:]]
    assert token_ids(llm.score("a", batch)) == [own]

    rows = batch["input_ids"]
    for prompts, padded, name in [
        (["a", "b"], torch.tensor(rows), "continuation 1"),
        (["a", "b"], ["c", rows], "prompt 1: continuation 1"),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: it .* padding"):
            llm.score(prompts, padded)
    assert token_ids(llm.score("a", [{"input_ids": row} for row in rows])) == [rows]
    samples = [[1, 2, 3], [1, 2, tokenizer.eos_token_id]]
    assert token_ids(llm.score("a", samples)) == [samples]


def test_other_bad_calls_are_refused(merging):
    with pytest.raises(ValueError, match="an entry for each of the 2 prompts, got 1"):
        merging.score(["a", "b"], [["a"]])
    with pytest.raises(ValueError, match="prompt 1: it has no continuation"):
        merging.score(["a", "b"], [[1], []])
    with pytest.raises(ValueError, match="temperature must be above 0"):
        merging.score("a", "a", temperature=0)


def test_logits_that_are_not_finite_are_an_error():
    model = tiny("llama")
    llm = kg.LLM(model, num_blocks=8)
    model.model.embed_tokens.weight.data[300] = torch.nan
    with pytest.raises(ValueError, match=r"prompt 1: .* not finite"):
        llm.score([[1], [1, 300]], [[2], [2]])


@settings(max_examples=8)
@given(
    spare_blocks=st.sampled_from([0, 2, 40]),
    max_num_seqs=st.sampled_from([1, 2, 32]),
    max_num_batched_tokens=st.sampled_from([7, 256]),
)
def test_prompt_logprobs_are_whole_after_a_hit_and_a_preemption(llama, spare_blocks, **limits):
    llm = kg.LLM(llama, block_size=4, num_blocks=8 + spare_blocks, **limits)
    prompts, params = [COMMON, COMMON[:9], [5], COMMON], sampled(n=3, prompt_logprobs=2)
    plain = llm.generate(prompts, sampled(n=3))
    for result, same in zip(llm.generate(prompts, params), plain, strict=True):
        assert (result.outputs, same.prompt_logprobs) == (same.outputs, None)
        first, *listed = result.prompt_logprobs
        tokens = result.prompt_token_ids
        assert first is None
        rows = own_logits(llama, tokens)[:-1].log_softmax(1)
        for token, found, row in zip(tokens[1:], listed, rows, strict=True):
            assert list(found) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
            assert found[token].logprob == pytest.approx(float(row[token]), abs=2e-4)
            assert found[token].rank == 1 + (row > row[token]).sum()
