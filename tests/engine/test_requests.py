import itertools
import sys

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import kvgrove as kg
from kvgrove.engine.text import Detokenizer, Transcript
from tests.tiny import END, VOCAB, sampled, tiny, token_ids

CHAT = [{"role": "user", "content": "Hi"}]
CHAT_TEXT = "user: Hi<end>assistant:"


@pytest.fixture(scope="module")
def llm(folder):
    return kg.LLM(folder, device="cpu", num_blocks=8)


def test_every_form_of_a_prompt_gives_the_same_result(llm):
    ids = llm.get_tokenizer().encode(CHAT_TEXT)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    forms = [CHAT_TEXT, ids, np.array(ids), torch.tensor(ids), CHAT, parts]
    forms += [{"prompt": CHAT_TEXT}, {"prompt_token_ids": ids}, {"messages": CHAT}]
    forms += [llm.get_tokenizer()(CHAT_TEXT, return_tensors=kind) for kind in (None, "pt")]
    results = llm.generate(forms, sampled())
    results += [result for form in forms for result in llm.generate(form, sampled())]
    assert [result.prompt_token_ids for result in results] == [ids] * 2 * len(forms)
    assert token_ids(results) == token_ids(results[:1]) * len(results)
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "it is empty"),
        ([], {}, "it is empty"),
        ([{"role": "user", "content": ""}], {}, "it is empty"),
        ([{"role": "user", "content": [{"type": "text", "text": ""}]}], {}, "it is empty"),
        ([{"role": "system"}, *CHAT], {}, "content must be text"),
        ("x" * 256, {}, "256 tokens leave no room in a context of 256"),
        ("x" * 129, {"max_tokens": None}, "can never fit a cache of 128"),
        ("x" * 100, {"max_tokens": 30}, "100 tokens and 30 new ones can never fit"),
        ([VOCAB], {}, "tokens must be below 320"),
        ([-1], {}, "tokens must lie between"),
        ([1.5], {}, "integers"),
        (None, {}, "must be text, token ids"),
        ("\ud800", {}, "surrogates"),
        ({"text": "x"}, {}, "its keys must be"),
        ({"prompt": "x", "multi_modal_data": {"image": "a.png"}}, {}, "only Qwen2-VL"),
        ("x", {"logprobs": VOCAB + 1}, "logprobs must"),
        ("x", {"stop_token_ids": [VOCAB]}, "stop_token_ids must"),
        ("x", {"temperature": -1}, "temperature must"),
        ("x", {"temperature": 10**400}, "temperature must be finite"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_input_is_refused_by_index_before_any_work(llm, prompt, settings, message):
    before, params = llm.stats, sampled()
    vars(params).update(settings)
    with pytest.raises((TypeError, ValueError), match=f"prompt 1: .*{message}"):
        llm.generate(["fine", prompt], [sampled(), params])
    assert llm.stats == before


def test_a_refused_call_changes_no_later_sample(llama):
    fresh, used = kg.LLM(llama, seed=0), kg.LLM(llama, seed=0)
    with pytest.raises(ValueError, match="prompt 1"):
        used.generate([[1], []])
    assert token_ids(used.generate([1])) == token_ids(fresh.generate([1]))


@pytest.mark.parametrize("moment", ["call", "return"])
def test_ctrl_c_around_a_context_manager_leaves_the_engine_free(llama, moment):
    def strike(frame, event, _):
        if event == moment and frame.f_code.co_name in ("__enter__", "__exit__"):
            caller = frame.f_back.f_code.co_name
            if caller in ("refresh", "run") and next(countdown) == 0:
                raise KeyboardInterrupt

    llm, kept = kg.LLM(llama, num_blocks=1), []  # a notebook keeps the traceback
    for skipped in range(6):
        countdown = itertools.count(skipped, -1)
        sys.setprofile(strike)
        try:
            llm.generate([1], sampled(max_tokens=1))
        except KeyboardInterrupt as error:
            kept.append(error)
        finally:
            sys.setprofile(None)
        assert llm.generate([1], sampled(max_tokens=1))
    assert kept


def test_a_sample_ends_with_the_context_or_the_cache(llm, llama):
    short = kg.LLM(llama, max_model_len=10)
    (output,) = short.generate([1] * 7, sampled())[0].outputs
    assert (len(output.token_ids), output.finish_reason, output.text) == (3, "length", "")
    assert len(llm.generate([1] * 125, sampled(max_tokens=None))[0].outputs[0].token_ids) == 4
    with pytest.raises(ValueError, match="prompt 0: text needs a tokenizer"):
        short.generate("text")


def test_stop_tokens_and_the_end_token(llm):
    (free,) = token_ids(llm.generate("x", sampled()))[0]
    (output,) = llm.generate("x", sampled(stop_token_ids=[free[3]]))[0].outputs
    assert (output.token_ids, output.finish_reason) == (free[:4], "stop")
    assert output.stop_reason == free[3]
    assert output.text == llm.get_tokenizer().decode(free[:3], skip_special_tokens=True)

    model = tiny("llama", eos_token_id=[END, free[2]])
    (output,) = kg.LLM(model).generate([87], sampled(ignore_eos=False))[0].outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (free[:3], "stop", None)


def test_a_stop_string_cuts_the_text(llm):
    text = llm.generate("x", sampled(max_tokens=40))[0].outputs[0].text
    stop = next(text[i : i + 2] for i in range(9, 40) if text[i : i + 2].isascii())
    (output,) = llm.generate("x", sampled(max_tokens=40, stop=stop))[0].outputs
    assert (output.text, output.stop_reason) == (text.partition(stop)[0], stop)


def test_the_first_word_keeps_its_space():
    core = Tokenizer(models.WordLevel({"▁in": 0, "▁Paris": 1}))
    core.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    assert Transcript(Detokenizer(tokenizer), [0], kg.SamplingParams()).text([1]) == " Paris"


def test_logprobs_list_the_chosen_token_and_the_likeliest(llm):
    results = llm.generate(["x"] * 3, [sampled(logprobs=count) for count in (None, 2, VOCAB)])
    none, few, every = (result.outputs[0] for result in results)
    assert (none.logprobs, none.cumulative_logprob) == (None, None)
    chosen = []
    for token, listed, whole in zip(few.token_ids, few.logprobs, every.logprobs, strict=True):
        ranked = sorted(whole, key=lambda each, whole=whole: -whole[each].logprob)
        assert list(listed) == list(dict.fromkeys([token, *ranked[:2]]))
        assert [each.rank for each in listed.values()] == [ranked.index(t) + 1 for t in listed]
        chosen.append(whole[token].logprob)
    assert few.cumulative_logprob == pytest.approx(sum(chosen))


def test_samples_differ_unless_their_seeds_are_equal(llama):
    def run(seed):
        results = kg.LLM(llama, seed=seed).generate([[1], [1]], sampled(n=2, seed=None))
        return [tuple(tokens) for each in token_ids(results) for tokens in each]

    assert run(1) == run(1)
    assert len({*run(1), *run(2), *run(None), *run(None)}) == 16


def test_one_seed_gives_each_prompt_its_own_noise_in_any_batch(llama):
    llm, params = kg.LLM(llama, num_blocks=64), sampled(n=2, seed=7, max_tokens=4, temperature=1e9)
    prompts = [[token] for token in range(16)] + [[0] * count for count in range(2, 18)]
    results = token_ids(llm.generate(prompts, params))
    assert len({tuple(tokens) for each in results for tokens in each}) == 64
    assert token_ids(llm.generate(prompts[::-5], params)) == results[::-5]
    params.n = 1
    assert token_ids(llm.generate([prompts[9]] * 2, params)) == [results[9][:1]] * 2


def test_the_progress_bar_shows_on_a_terminal(llm, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    llm.generate("x", sampled(), use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate("x", sampled())
    assert "8 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "int8"}, "dtype must"),
        ({"dtype": "bfloat16"}, "a loaded model is used as it is"),
        ({"device": "tpu"}, "device must"),
        ({"max_model_len": 257}, "max_model_len must"),
        ({"gpu_memory_utilization": 2}, "gpu_memory_utilization must"),
        ({"num_blocks": 0}, "num_blocks must"),
        ({"num_blocks": 2**40}, "num_blocks is .* free memory for only"),
        ({"num_host_blocks": 2**40}, "num_host_blocks is .* free memory for only"),
    ],
    ids=str,
)
def test_a_bad_engine_setting_is_named(llama, settings, message):
    with pytest.raises(ValueError, match=message):
        kg.LLM(llama, **settings)


def test_a_folder_may_have_no_tokenizer_and_another_dtype(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    llm = kg.LLM(str(tmp_path), "bfloat16", "cpu")
    assert llm.get_tokenizer() is None
    assert llm._engine.runner.cache.keys[0].dtype == torch.bfloat16
