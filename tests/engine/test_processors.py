"""Penalties, biases, bans and grammars, against their definitions on the model's own logits."""

import json
import math
import re
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove as kg
from tests.engine.test_text import byte_fallback, byte_level
from tests.tiny import (
    END,
    VOCAB,
    byte_tokenizer,
    own_logits,
    random_tokens,
    sampled,
    tiny,
    token_ids,
)

PROMPT = random_tokens(9)
OPTIONS = {
    "repetition_penalty": st.sampled_from([0.5, 1.7]),
    "presence_penalty": st.sampled_from([-2, 0.6]),
    "frequency_penalty": st.sampled_from([-1.5, 2]),
    "logit_bias": st.just({PROMPT[0]: 3.0, 7: -math.inf, END: 2.5}),
    "allowed_token_ids": st.just([*PROMPT[:3], 7, 8, 319, END]),
    "min_tokens": st.just(5),
    "min_p": st.sampled_from([0.3, 1]),
    "top_k": st.just(4),
    "top_p": st.just(0.7),
    "temperature": st.sampled_from([0, 0.6]),
}
options = st.fixed_dictionaries({}, optional=OPTIONS)


def defined(logits, params, earlier):
    """The log-probabilities that a token is to be drawn by."""
    x = logits.double().clone()
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    x[list({*range(VOCAB)} - {*(params.allowed_token_ids or range(VOCAB))})] = -math.inf
    for token in {*PROMPT, *earlier}:
        x[token] *= 1 / params.repetition_penalty if x[token] > 0 else params.repetition_penalty
    for token, count in Counter(earlier).items():
        x[token] -= params.presence_penalty + count * params.frequency_penalty
    if len(earlier) < params.min_tokens:
        x[END] = -math.inf
    if params.temperature:
        x /= params.temperature
        x[x.softmax(0) < params.min_p * x.softmax(0).max()] = -math.inf
        x[x < x.topk(params.top_k or VOCAB).values[-1]] = -math.inf
        ranked = x.softmax(0).sort(descending=True)
        x[
            ranked.indices[ranked.values.cumsum(0) - ranked.values >= params.top_p + 1e-9]
        ] = -math.inf
    return x.log_softmax(0)


def check(model, result, params):
    for output in result.outputs:
        tokens = output.token_ids
        rows = own_logits(model, PROMPT + tokens[:-1])[-len(tokens) :]
        for step, (row, listed) in enumerate(zip(rows, output.logprobs, strict=True)):
            expected = defined(row, params, tokens[:step])
            assert len(listed) >= min(3, expected.isfinite().sum())
            found = [each.logprob for each in listed.values()]
            assert found == pytest.approx(expected[list(listed)].tolist(), abs=5e-4)
            assert output.token_logprobs[step] == found[0] > -math.inf
            assert params.temperature or tokens[step] == expected.argmax()


@pytest.fixture(scope="module")
def roomy(llama):
    settings = {"tokenizer": byte_tokenizer(), "logprobs_mode": "processed_logprobs"}
    return kg.LLM(llama, num_blocks=99, **settings)


@pytest.fixture(scope="module")
def tight(llama):
    return kg.LLM(llama, tokenizer=byte_tokenizer(), block_size=4, num_blocks=14, max_num_seqs=5)


@settings(max_examples=30)
@given(st.lists(options, min_size=1, max_size=3))
def test_tokens_are_drawn_as_defined_in_any_batch_and_under_preemption(llama, roomy, tight, chosen):
    params = [sampled(n=3, max_tokens=12, ignore_eos=False, logprobs=3, **own) for own in chosen]
    results = roomy.generate([PROMPT] * len(params), params)
    for result, own in zip(results, params, strict=True):
        check(llama, result, own)
    crowded = tight.generate([PROMPT] * (1 + len(params)), [sampled(n=2), *params])
    assert token_ids(crowded[1:]) == token_ids(results)


def test_the_kernel_draws_by_the_same_rules(device):
    model = tiny("llama").to(device)
    llm = kg.LLM(model, num_blocks=4, logprobs_mode="processed_logprobs")
    params = sampled(max_tokens=3, logprobs=3, min_p=0.4, top_p=0.9, repetition_penalty=1.5)
    check(model, llm.generate(PROMPT, params)[0], params)


@pytest.mark.gpu
def test_the_rules_hold_under_graphs_and_preemption():
    model, tokenizer = tiny("llama").cuda(), byte_tokenizer()
    sizes = {"block_size": 4, "num_blocks": 14, "max_num_seqs": 8}
    llm = kg.LLM(model, tokenizer=tokenizer, logprobs_mode="processed_logprobs", **sizes)
    penalties = {"repetition_penalty": 1.7, "presence_penalty": 0.6, "frequency_penalty": 2}
    chosen = [penalties, {"logit_bias": {7: 3.0}, "allowed_token_ids": [7, 8, 9]}, {}]
    params = [sampled(n=3, max_tokens=12, logprobs=3, **own) for own in chosen]
    digits = kg.StructuredOutputsParams(regex="[0-9]{3}-[0-9]{4}")
    last = sampled(n=3, max_tokens=12, ignore_eos=False, structured_outputs=digits)
    *results, constrained = llm.generate([PROMPT] * 4, [*params, last])
    for result, own in zip(results, params, strict=True):
        check(model, result, own)
    assert all(re.fullmatch(digits.regex, each.text) for each in constrained.outputs)
    assert llm.stats.preemptions


def test_a_token_beyond_the_tokenizers_may_be_allowed_beside_a_grammar(roomy):
    letters = sampled(structured_outputs=kg.StructuredOutputsParams(regex="[a-z]{20}"))
    result, _ = roomy.generate([PROMPT] * 2, [sampled(allowed_token_ids=[VOCAB - 1]), letters])
    assert result.outputs[0].token_ids == [VOCAB - 1] * 8


def test_by_default_logprobs_are_the_models_own(llama, tight):
    params = sampled(logprobs=0, temperature=0.5, logit_bias={"7": 99})  # as JSON has the key
    (output,) = tight.generate(PROMPT, params)[0].outputs
    expected = own_logits(llama, PROMPT + [7] * 7)[-8:].log_softmax(1)[:, 7]
    assert output.token_logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def only(llm, letters):
    return {"allowed_token_ids": llm.get_tokenizer().encode(letters)}


def test_a_bad_words_last_token_never_follows_the_others(roomy):
    params = sampled(n=8, max_tokens=30, bad_words=["ab", " c", "aaa"], **only(roomy, "abc "))
    texts = [output.text for output in roomy.generate(PROMPT, params)[0].outputs]
    assert not re.search("ab|c|aaa", "|".join(texts))
    assert all(any(allowed in text for text in texts) for allowed in ("aa", "ba", " b"))


def test_nothing_stops_a_sample_before_min_tokens(roomy):
    (letter,) = roomy.get_tokenizer().encode("a")
    (output,) = roomy.generate(PROMPT, sampled(min_tokens=5, stop="aa", **only(roomy, "a")))[
        0
    ].outputs
    assert (output.text, len(output.token_ids), output.stop_reason) == ("aaaa", 6, "aa")
    params = sampled(min_tokens=5, stop_token_ids=[letter], logit_bias={letter: 99})
    (output,) = roomy.generate(PROMPT, params)[0].outputs
    assert output.token_ids.index(letter) == 5


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tree": {"enum": ["oak", "épicéa"]}},
    "required": ["ok", "tree"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("structure", "is_right"),
    [
        ({"json": SCHEMA}, lambda text: json.loads(text)["tree"] in ("oak", "épicéa")),
        ({"json": json.dumps(SCHEMA)}, lambda text: list(json.loads(text)) == ["ok", "tree"]),
        ({"regex": r"[0-9]{2,5}-[a-c]"}, re.compile(r"[0-9]{2,5}-[a-c]").fullmatch),
        ({"choice": ["yes", 'say "no"', "🌲"]}, ["yes", 'say "no"', "🌲"].__contains__),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, lambda text: text.strip("()") == "x"),
    ],
    ids=["schema", "schema as text", "regex", "choice", "grammar"],
)
def test_structured_outputs_hold_under_forks_and_preemption(roomy, tight, structure, is_right):
    params = sampled(n=6, max_tokens=45, structured_outputs=kg.StructuredOutputsParams(**structure))
    plain, result = tight.generate([PROMPT, PROMPT], [sampled(), params])
    assert all(each.finish_reason == "stop" and is_right(each.text) for each in result.outputs)
    assert len({each.text for each in result.outputs}) > 1
    assert token_ids([plain, result]) == token_ids(
        [roomy.generate(PROMPT, own)[0] for own in (sampled(), params)]
    )


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_grammars_text_may_name_added_and_special_tokens(llama, make):
    tokenizer = make()
    tokenizer.add_tokens(["<think>"])
    text = f"a<think> 森{tokenizer.eos_token}b"
    structure = kg.StructuredOutputsParams(choice=[text])
    llm = kg.LLM(llama, tokenizer=tokenizer, num_blocks=8)
    params = sampled(n=2, min_tokens=30, max_tokens=30, structured_outputs=structure)
    for output in llm.generate("a", params)[0].outputs:
        assert (output.text, output.finish_reason) == (text, "stop")
        assert tokenizer.convert_tokens_to_ids("<think>") in output.token_ids


def test_any_json_object(roomy):
    structure = kg.StructuredOutputsParams(json_object=True)
    closing = dict.fromkeys(roomy.get_tokenizer().encode("}"), 99)
    (result,) = roomy.generate(PROMPT, sampled(structured_outputs=structure, logit_bias=closing))
    assert json.loads(result.outputs[0].text) == {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"min_p": 1.5}, "min_p must be between 0 and 1"),
        ({"min_tokens": 9}, "min_tokens is 9, but max_tokens 8"),
        ({"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ({"presence_penalty": 3}, "presence_penalty must be between -2 and 2"),
        ({"logit_bias": {1: math.nan}}, "logit_bias must be finite"),
        ({"logit_bias": {"oak": 1}}, "each of logit_bias must be an integer"),
        ({"logit_bias": {VOCAB: 1}}, "prompt 1: each of logit_bias must be between 0 and 319"),
        ({"allowed_token_ids": []}, "at least one token"),
        ({"allowed_token_ids": [VOCAB]}, "prompt 1: each of allowed_token_ids"),
        ({"bad_words": [""]}, "bad_words must hold strings that are not empty"),
        ({"prompt_logprobs": VOCAB + 1}, "prompt 1: prompt_logprobs"),
        ({"structured_outputs": SCHEMA}, "must be StructuredOutputsParams, got dict"),
    ],
)
def test_a_bad_value_is_refused_before_any_work(roomy, changes, message):
    before = roomy.stats
    with pytest.raises((ValueError, TypeError), match=message):
        roomy.generate([[1], [2]], [sampled(), sampled(**changes)])
    assert roomy.stats == before


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"type": "tree"}}, "prompt 0: .* bad json: .*tree"),
        ({"json": "{"}, "prompt 0: .* bad json"),
        ({"regex": "("}, "prompt 0: .* bad regex"),
        ({"grammar": "root ::= leaf"}, "prompt 0: .* bad grammar"),
        ({"choice": []}, "at least one text"),
        ({"regex": 1}, "regex must be text"),
        ({"regex": "a", "choice": ["a"]}, r"one of json, .* got \['regex', 'choice'\]"),
        ({}, "got none"),
    ],
)
def test_a_bad_structure_is_refused(roomy, structure, message):
    with pytest.raises((ValueError, TypeError), match=message):
        roomy.generate([1], sampled(structured_outputs=kg.StructuredOutputsParams(**structure)))


def test_settings_that_allow_no_token_are_an_error(roomy):
    with pytest.raises(ValueError, match="prompt 0: its settings allow no token"):
        roomy.generate([1], sampled(allowed_token_ids=[7], logit_bias={7: -torch.inf}))
