"""Text against the tokenizer's own decode, for both ways of spelling rare characters."""

from random import Random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import kvgrove as kg
from kvgrove.engine.outputs import Logprob
from kvgrove.engine.text import Detokenizer, Transcript
from tests.tiny import VOCAB, byte_tokenizer, sampled, tiny

BROKEN = "\ufffd"
SPECIALS = ["<s>", "</s>", "<turn>"]
WORDS = ["a", "b", " ", " a", "ab", "\n", "é", "木", "森林", "🌲", "<turn>", "</s>"]


def wrap(core):
    core.add_special_tokens(SPECIALS)
    start = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<turn>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def byte_fallback():
    """As Llama 2's."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return wrap(core)


def byte_level():
    """As GPT-2's, with tokens that end one character and begin another."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [split.pre_tokenize_str(text)[0][0] for text in ("森林", " 木", " a")]
    merges = [tuple(spelled[0][2:4]), *(tuple(each[:2]) for each in spelled[1:])]
    pieces = [*sorted(split.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer, core.decoder = split, decoders.ByteLevel()
    return wrap(core)


@pytest.fixture(scope="module", params=[byte_fallback, byte_level])
def tokenizer(request):
    return request.param()


@pytest.fixture(scope="module")
def llm(llama, tokenizer):
    return kg.LLM(llama, tokenizer=tokenizer, num_blocks=16)


def examples(tokenizer, count, length=12):
    """Prompts and replies. Either may end inside a character, and a reply may have stray bytes."""
    random = Random(0)
    for _ in range(count):
        tokens = tokenizer.encode("".join(random.choices(WORDS, k=length)))
        start = random.randrange(1, min(len(tokens), 20))
        prompt, reply = tokens[:start], tokens[start : random.randint(start + 1, len(tokens))]
        if random.random() < 0.3:
            reply.insert(random.randrange(len(reply)), random.randrange(len(tokenizer) + 2))
        yield prompt, reply


def added_text(tokenizer, prompt, reply, skip):
    """What the reply adds to the whole decoded prompt, less any characters of it that it breaks."""
    whole = tokenizer.decode(prompt + reply, skip_special_tokens=skip)
    sound = len(prompt)
    while tokenizer.decode(prompt[:sound], skip_special_tokens=skip).endswith(BROKEN):
        sound -= 1
    before = tokenizer.decode(prompt[:sound], skip_special_tokens=skip)
    if not whole.startswith(before):  # byte fallback spoils a run as a whole
        return tokenizer.decode(reply, skip_special_tokens=skip)
    rest, kept = tokenizer.decode(prompt, skip_special_tokens=skip), len(before)
    while kept < len(rest) and whole.startswith(rest[: kept + 1]):
        kept += 1
    return whole[kept:]


def transcript(tokenizer, prompt, **settings):
    return Transcript(Detokenizer(tokenizer), prompt, kg.SamplingParams(**settings))


def first_stop(tokenizer, prompt, reply, **settings):
    watch = transcript(tokenizer, prompt, **settings)
    found = ((count, watch.find_stop(reply[:count])) for count in range(1, len(reply) + 1))
    return next(((count, *stop) for count, stop in found if stop), None)


def tokens_of(tokenizer, text):
    """As in the middle of a text."""
    return tokenizer.encode("<turn>" + text, add_special_tokens=False)[1:]


@pytest.mark.parametrize("skip", [True, False])
def test_text_is_what_the_reply_adds_to_the_prompt(tokenizer, skip):
    for prompt, reply in examples(tokenizer, 400):
        text = transcript(tokenizer, prompt, skip_special_tokens=skip).text(reply)
        assert text == added_text(tokenizer, prompt, reply, skip), (prompt, reply)


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [("森林", "木"), ("🌲", " 木"), ("a" + "<turn>" * 9, " a"), (BROKEN * 3, "木"), (" ", " a")],
    ids=ascii,
)
def test_a_reply_reads_the_same_after_any_prompt(tokenizer, prompt, reply):
    assert (
        transcript(tokenizer, tokenizer.encode(prompt)).text(tokens_of(tokenizer, reply)) == reply
    )


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_fires_at_the_token_that_puts_it_in_the_text(tokenizer, skip):
    random, fired = Random(1), 0
    for prompt, reply in examples(tokenizer, 60, length=120):
        counts = range(1, len(reply) + 1)
        texts = [added_text(tokenizer, prompt, reply[:count], skip) for count in counts]
        start = random.randint(0, len(texts[-1]))
        stop = texts[-1][start : start + random.randint(1, 8)].replace(BROKEN, "") or "木"
        hits = [(n, stop, t.partition(stop)[0]) for n, t in enumerate(texts, 1) if stop in t]
        found = first_stop(tokenizer, prompt, reply, stop=stop, skip_special_tokens=skip)
        assert found == (hits[0] if hits else None), (prompt, reply, stop)
        fired += bool(found and found[0] > 60)
    assert fired > 5


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("lead", [0, 5, 33, 34, 200])
def test_a_stop_is_found_across_tokens_and_never_in_the_prompt(tokenizer, lead, include):
    reply = tokens_of(tokenizer, "z" + "木" * lead + "é世" + "<turn>" * 50 + "界")
    settings = {"stop": ["zz", "é世界"], "include_stop_str_in_output": include}
    found = first_stop(tokenizer, tokenizer.encode("zz"), reply, **settings)
    assert found == (len(reply), "é世界", "z" + "木" * lead + "é世界" * include)


@pytest.mark.parametrize("lead", [0, 70])
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("stop", ["<turn>", "木<turn>", "<turn>ab", "\n木<turn>a"], ids=ascii)
def test_a_stop_may_name_a_special_token(tokenizer, stop, skip, lead):
    reply = "é" * lead + " a</s>b\n木<turn>ab a"
    before = reply.partition(stop)[0]
    settings = {"stop": stop, "skip_special_tokens": skip}
    found = first_stop(tokenizer, tokenizer.encode("a"), tokens_of(tokenizer, reply), **settings)
    assert found[1:] == (stop, before.replace("</s>", "") if skip else before)
    assert found[0] <= len(tokens_of(tokenizer, before + stop))


def test_a_stop_does_not_look_inside_a_skipped_token(tokenizer):
    reply = tokens_of(tokenizer, "a<turn>b")
    assert first_stop(tokenizer, reply, reply, stop=["turn", ">", "<turn>a"]) is None


def spelled(tokenizer, prompt, reply, others=()):
    spell = Detokenizer(tokenizer).spell
    logprobs = [{t: Logprob(0, 1, spell(t)) for t in (token, *others)} for token in reply]
    transcript(tokenizer, prompt).respell(reply, logprobs)
    return [[entry.decoded_token for entry in listed.values()] for listed in logprobs]


def test_the_decoded_tokens_add_up_to_the_text(tokenizer):
    for prompt, reply in examples(tokenizer, 400):
        text = "".join(chosen for (chosen,) in spelled(tokenizer, prompt, reply))
        assert text == added_text(tokenizer, prompt, reply, False), (prompt, reply)


def test_a_character_belongs_to_the_token_that_completes_it(tokenizer):
    reply, other = tokens_of(tokenizer, "木 a<turn>"), tokens_of(tokenizer, "本")[-1]
    chosen, others = zip(*spelled(tokenizer, tokenizer.encode("森林"), reply, [other]), strict=True)
    assert chosen == ("", "", "木", " a", "<turn>")
    assert others[2:] == ("本", BROKEN, BROKEN)


def test_the_text_of_an_unfinished_sample_only_grows(tokenizer):
    tokens = tokenizer.encode("a森林🌲b", add_special_tokens=False)
    transcript = Transcript(Detokenizer(tokenizer), tokenizer.encode("a"), kg.SamplingParams())
    texts = [transcript.settled_text(tokens[:count]) for count in range(len(tokens) + 1)]
    assert texts[-1].strip() == "a森林🌲b"
    assert all(texts[count + 1].startswith(texts[count]) for count in range(len(tokens)))


def test_the_engine_gives_that_text_and_those_tokens(llm, tokenizer):
    params = sampled(n=8, max_tokens=24, logprobs=1, skip_special_tokens=False)
    (result,) = llm.generate("森林", params)
    for output in result.outputs:
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        assert output.text == added_text(
            tokenizer, result.prompt_token_ids, output.token_ids, False
        )
        assert output.text == "".join(listed[token].decoded_token for token, listed in pairs)


def chosen_texts(tokens, logprobs):
    return [listed[token].decoded_token for token, listed in zip(tokens, logprobs, strict=True)]


def test_a_prompts_decoded_tokens_add_up_to_its_text(llama, tokenizer):
    llm = kg.LLM(llama, tokenizer=tokenizer, num_blocks=16, max_num_batched_tokens=4)
    (result,) = llm.generate("<turn>森林 a🌲", sampled(max_tokens=1, prompt_logprobs=1))
    texts = chosen_texts(result.prompt_token_ids[1:], result.prompt_logprobs[1:])
    assert "".join(texts) == "<turn>森林 a🌲"


def test_each_beams_decoded_tokens_add_up_to_its_text(llm, tokenizer):
    prompt = tokenizer.encode("aé")[:-1]
    for beam in llm.beam_search(prompt, kg.BeamSearchParams(24, 4))[0].sequences:
        reply = beam.tokens[len(prompt) :]
        text = "".join(chosen_texts(reply, beam.logprobs))
        assert text == transcript(tokenizer, prompt, skip_special_tokens=False).text(reply)


def test_the_engine_stops_at_a_special_token(tokenizer):
    model, turn = tiny("llama"), tokenizer.convert_tokens_to_ids("<turn>")
    model.lm_head.bias = torch.nn.Parameter(5 * torch.eye(VOCAB)[turn])  # so that it comes often
    llm = kg.LLM(model, tokenizer=tokenizer, num_blocks=16)
    by_id, by_text = (
        llm.generate("a", sampled(n=8, **stop))[0].outputs
        for stop in ({"stop_token_ids": [turn]}, {"stop": "<turn>"})
    )
    assert [(o.token_ids, o.text) for o in by_text] == [(o.token_ids, o.text) for o in by_id]
    assert "<turn>" in [output.stop_reason for output in by_text]


def test_text_that_begins_with_bos_gets_no_second(llm, tokenizer):
    chat = [{"role": "user", "content": "ab"}]
    prompts = [chat, tokenizer.apply_chat_template(chat, tokenize=False), "ab", "<s><s>ab"]
    tokens = [result.prompt_token_ids for result in llm.generate(prompts, sampled(max_tokens=1))]
    assert tokens[0] == tokens[1]
    assert [each.count(tokenizer.bos_token_id) for each in tokens] == [1, 1, 1, 2]


def test_without_detokenize_there_are_the_same_tokens_and_no_text(llama):
    llm = kg.LLM(llama, tokenizer=byte_tokenizer(), num_blocks=8)
    both = [sampled(logprobs=2, prompt_logprobs=0, detokenize=wanted) for wanted in (True, False)]
    results = llm.generate(["A grove"] * 2, both)
    usual, bare = (result.outputs[0] for result in results)
    assert (bare.token_ids, bare.text) == (usual.token_ids, "")
    assert usual.text
    listed = [*bare.logprobs, *results[1].prompt_logprobs[1:]]
    assert {each.decoded_token for row in listed for each in row.values()} == {None}
    with pytest.raises(ValueError, match=r"stop strings .* need detokenize=True"):
        sampled(stop="a", detokenize=False)
