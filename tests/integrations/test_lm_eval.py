"""The model `kvgrove` beside lm-eval's `hf` model: `make test-eval`. This downloads SmolLM2."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from lm_eval import simple_evaluate
from lm_eval.api.model import CachingLM, hash_args
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers import processors

import kvgrove as kg
from kvgrove.integrations.lm_eval import KvgroveLM
from tests.integrations.eval_tasks import write_tasks
from tests.tiny import END, TEMPLATE, VIDEO, byte_tokenizer, count_tokens, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = "THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG, AND THEN BACK AGAIN."
PAIRS = [
    (LONG, " Why?"),
    ("Short:", " a"),
    (LONG, " Why not?"),
    ("Another start. " + LONG, " Why?"),
    ("Ends in spaces  ", "b"),
    ("", "No context"),
    ("", "<end>Has its prefix"),
    ("<video>Has a start", " c"),
    ("Just fits", "x" * 24),
    (LONG, " Why?"),
]


def asked(*each):
    return [SimpleNamespace(args=args) for args in each]


def assert_same_scores(ours, theirs):
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def both(model, tokenizer=None, **args):
    tokenizer = tokenizer or byte_tokenizer()
    ours = KvgroveLM(model, tokenizer=tokenizer, **args)
    return ours, HFLM(model, tokenizer=tokenizer, **args)


def greedy(model, text, count):
    tokenizer = byte_tokenizer()
    inputs = tokenizer(text, return_tensors="pt")
    return model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, -count:].tolist()


@pytest.fixture(scope="module")
def speller():
    """A tiny model that writes only lower-case letters, so that each token is a character."""
    model = tiny("llama", initializer_range=0.3)
    letters = byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    others = [token for token in range(model.config.vocab_size) if token not in letters]
    model.lm_head.weight.data[others] = 0
    return model


@pytest.fixture(scope="module")
def llm(speller):
    return kg.LLM(speller, tokenizer=byte_tokenizer())


@pytest.fixture(scope="module")
def smol():
    return kg.LLM(model := transformers.AutoModelForCausalLM.from_pretrained(SMOL).float()), model


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = write_tasks(tmp_path_factory.mktemp("tasks"))
    return TaskManager(include_path=str(folder), include_defaults=False)


@pytest.mark.parametrize(
    ("task", "chat", "max_length"),
    [
        ("quiz", False, None),
        ("quiz", True, None),
        ("prose", False, 16),
        ("reply", True, None),
    ],
)
def test_a_task_comes_out_as_with_the_hf_model(smol, tasks, task, chat, max_length):
    def run(model):
        options = {"apply_chat_template": chat, "fewshot_as_multiturn": chat, "bootstrap_iters": 0}
        found = simple_evaluate(model, tasks=[task], task_manager=tasks, **options)
        answers = [each for sample in found["samples"][task] for each in sample["filtered_resps"]]
        return found["results"][task], answers

    llm, model = smol
    metrics, ours = run(KvgroveLM(llm, max_length=max_length))
    expected, theirs = run(HFLM(model, tokenizer=llm.get_tokenizer(), max_length=max_length))
    assert metrics == pytest.approx(expected, abs=1e-5)
    if task == "quiz":
        assert_same_scores(ours, theirs)
    else:
        assert all(theirs)
        assert ours == (theirs if task == "reply" else pytest.approx(theirs, abs=1e-3))


def test_registering_leaves_the_other_models_in_place():
    assert (get_model("kvgrove"), get_model("hf")) == (KvgroveLM, HFLM)


@pytest.mark.parametrize("args", [{}, {"max_length": 24}, {"prefix_token_id": VIDEO}])
def test_pairs_are_split_and_truncated_as_by_the_hf_model(llama, args):
    ours, theirs = both(llama, **args)
    assert_same_scores(ours.loglikelihood(asked(*PAIRS)), theirs.loglikelihood(asked(*PAIRS)))


@pytest.mark.parametrize("add_bos_token", [None, True, False])
@pytest.mark.parametrize("by_default", [True, False])
def test_texts_start_as_with_the_hf_model(speller, tmp_path, by_default, add_bos_token):
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<video>"
    if by_default:
        start = processors.TemplateProcessing("<video> $A", special_tokens=[("<video>", VIDEO)])
        tokenizer.backend_tokenizer.post_processor = start
    tokenizer.save_pretrained(tmp_path)
    ours, theirs = both(speller, str(tmp_path), add_bos_token=add_bos_token)
    has_bos = by_default if add_bos_token is None else add_bos_token
    assert ours.tok_encode("a").count(VIDEO) == has_bos
    assert_same_scores(ours.loglikelihood(asked(*PAIRS)), theirs.loglikelihood(asked(*PAIRS)))
    requests = asked(*((text, {"max_gen_toks": 6}) for text in ("a", "<video>a")))
    assert ours.generate_until(requests) == theirs.generate_until(requests)


def test_a_window_may_be_the_models_whole_context(llama):
    ours, theirs = both(llama)
    pair, texts = asked((LONG * 5, " End")), asked((LONG * 5,), ("",), ("x" * 256,), ("y",))
    assert_same_scores(ours.loglikelihood(pair), theirs.loglikelihood(pair))
    expected = theirs.loglikelihood_rolling(texts)
    assert ours.loglikelihood_rolling(texts) == pytest.approx(expected, abs=1e-3)


def test_the_likeliest_continuation_is_greedy(speller, llm):
    best = byte_tokenizer().decode(greedy(speller, LONG, 3))
    scores = KvgroveLM(llm).loglikelihood(asked((LONG, best), (LONG, best + "!")))
    assert [is_greedy for _, is_greedy in scores] == [True, False]


def test_a_context_is_computed_once(llama):
    ours = KvgroveLM(llama, tokenizer=byte_tokenizer())
    counts = count_tokens(ours.llm)
    ours.loglikelihood(asked((LONG, "ab"), ("Other", "cd"), (LONG, "ef")))
    assert sum(counts) == len(LONG) + len("Other") + 3


def test_a_context_of_no_tokens_becomes_the_prefix_token(llm):
    ours = KvgroveLM(llm)
    assert_same_scores(ours.loglikelihood(asked((" ", "a"))), ours.loglikelihood(asked(("", " a"))))
    empty, prefix = ours.generate_until(asked(*((t, {"max_gen_toks": 4}) for t in ("", "<end>"))))
    assert empty == prefix != ""


@pytest.mark.parametrize(("continuation", "count"), [("", 0), ("x" * 9, 9)])
def test_a_continuation_that_cannot_be_scored_is_refused(llm, continuation, count):
    with pytest.raises(ValueError, match=f"request 1: .* must add 1 to 8 tokens, got {count}"):
        KvgroveLM(llm, max_length=8).loglikelihood(asked(("a", "b"), ("a", continuation)))


def test_no_requests_give_no_answers(llm):
    ours = KvgroveLM(llm)
    assert ours.loglikelihood([]) == ours.loglikelihood_rolling([]) == ours.generate_until([]) == []


def test_generation_is_cut_and_stopped_as_by_the_hf_model(speller):
    ours, theirs = both(speller, max_length=40)
    (whole,) = theirs.generate_until(asked((LONG, {"max_gen_toks": 12})))
    settings = [
        {"max_gen_toks": 12},
        {"max_gen_toks": 12, "until": whole[7:9]},
        {"max_gen_toks": 12, "until": [whole[8:10], whole[3:6]], "num_beams": 1},
        {"max_new_tokens": 20, "do_sample": False, "temperature": 1},
        {"max_gen_toks": 12, "repetition_penalty": 3.0},
        {"max_gen_toks": 12, "do_sample": True, "temperature": 2.0, "top_k": 1},
    ]
    requests = asked(*((LONG, each) for each in settings))
    expected = theirs.generate_until(requests)
    assert ours.generate_until(requests) == expected
    assert len(set(expected)) == 5


def test_the_checkpoints_penalty_applies_unless_the_task_has_one(speller, monkeypatch):
    monkeypatch.setattr(speller.generation_config, "repetition_penalty", 3.0)
    ours, theirs = both(speller)
    settings = {"max_gen_toks": 12}
    requests = asked((LONG, settings), (LONG, settings | {"repetition_penalty": 1.0}))
    with_it, without = theirs.generate_until(requests)
    assert ours.generate_until(requests) == [with_it, without]
    assert with_it != without


def test_the_engines_own_settings_reach_it(llm):
    ours, (a,) = KvgroveLM(llm), byte_tokenizer().encode("a")
    ending = {"logit_bias": {END: 100, a: 50}}
    settings = [
        ending,
        ending | {"min_new_tokens": 2},
        ending | {"ignore_eos": True, "skip_special_tokens": False},
        {"allowed_token_ids": [a], "stop": "aaa"},
        {"structured_outputs": {"choice": ["YES"]}},
    ]
    requests = asked(*((LONG, {"max_gen_toks": 4} | each) for each in settings))
    assert ours.generate_until(requests) == ["", "aa", "<end>" * 4, "", "YES"]


def test_samples_differ_and_follow_torchs_seed(speller):
    def draw(seed):
        torch.manual_seed(seed)
        requests = asked((LONG, {"max_gen_toks": 12, "do_sample": True})) * 2
        return KvgroveLM(speller, tokenizer=byte_tokenizer()).generate_until(requests)

    first = draw(1)
    assert first == draw(1) != draw(2)
    assert first[0] != first[1]


@pytest.mark.parametrize("as_token", [False, True])
def test_the_answer_follows_the_thinking_whatever_stops_are_in_that(speller, llm, as_token):
    tokens = greedy(speller, LONG, 12)
    text = byte_tokenizer().decode(tokens)
    place = next(i for i in range(2, 11) if text[i] not in text[i + 1 :])
    end = tokens[place] if as_token else text[place]
    ours, theirs = both(speller, think_end_token=end)
    request = asked((LONG, {"max_gen_toks": 12}))
    assert ours.generate_until(request) == theirs.generate_until(request) == [text[place + 1 :]]
    request = asked((LONG, {"max_gen_toks": 12, "until": text[: place + 1]}))
    assert ours.generate_until(request) == [text[place + 1 :]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typical_p": 0.5}, "gen_kwargs cannot have typical_p"),
        ({"n": 2}, "gen_kwargs cannot have n"),
        ({"num_beams": 4}, "num_beams must be 1"),
        ({"max_gen_toks": 256}, "max_gen_toks is 256, which leaves no context"),
        ({"top_p": 2}, "top_p must be"),
    ],
)
def test_gen_kwargs_are_refused_by_name_before_any_work(llm, settings, message):
    fine, before = {"max_gen_toks": 2}, llm.stats
    with pytest.raises(ValueError, match=f"request 1: {message}"):
        KvgroveLM(llm).generate_until(asked(("a", fine), ("a", fine | settings)))
    assert llm.stats == before


def test_chats_are_written_as_by_the_hf_model(llama):
    tokenizer = byte_tokenizer()
    refusal = "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}"
    tokenizer.chat_template = refusal + "{{ enable_thinking }} {{ mood }} " + TEMPLATE
    args = {"enable_thinking": False, "chat_template_args": {"mood": "calm"}}
    ours, theirs = both(llama, tokenizer, **args)
    chat = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant")]
    assert ours.apply_chat_template(chat[:2]) == "False calm user: Hi<end>assistant:"
    assert ours.apply_chat_template(chat, False) == theirs.apply_chat_template(chat, False)
    with pytest.raises(ValueError, match="the chat template refused the messages: users first"):
        ours.apply_chat_template(chat[2:])


def test_each_answer_is_cached_without_waiting_for_the_call_to_return(llm, tmp_path):
    ours = KvgroveLM(llm, max_length=16)
    cache = CachingLM(ours, str(tmp_path / "answers.db")).dbdict
    expected = {}
    for kind, requests in {
        "loglikelihood": asked((LONG, " a"), ("b ", "c"), (LONG, " d")),
        "loglikelihood_rolling": asked((LONG,), ("e",)),
        "generate_until": asked((LONG, {"max_gen_toks": 3}), ("f", {"max_gen_toks": 2})),
    }.items():
        keys = [hash_args(kind, request.args) for request in requests]
        expected |= zip(keys, getattr(ours, kind)(requests), strict=True)
    assert dict(cache) == expected


def test_what_lm_eval_adds_to_the_arguments_suits_any_model(folder, llama, llm):
    added = {"device": "cuda:0", "batch_size": "auto", "max_batch_size": None}
    text = f"pretrained={folder},max_model_len=32,dtype=float16,trust_remote_code=True"
    loaded = KvgroveLM.create_from_arg_string(text, added)
    assert (loaded.max_length, loaded.get_model_info()["model_dtype"]) == (32, "torch.float16")
    assert loaded.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert KvgroveLM.create_from_arg_string(f"{text},device=cpu", added).device.type == "cpu"
    given = {"pretrained": llama, "tokenizer": byte_tokenizer()}
    assert KvgroveLM.create_from_arg_obj(given, added).device == llama.device
    for device in ("cuda:0", "cpu"):
        assert KvgroveLM.create_from_arg_obj({"pretrained": llm}, {"device": device}).llm is llm


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"revision": "main", "peft": "x"}, "model_args cannot have revision, peft: .* max_length"),
        ({"pretrained": None}, "needs pretrained="),
        ({"block_size": 8}, "an LLM is used as it is: leave out block_size"),
        ({"max_length": 257}, "max_length must be"),
        ({"prefix_token_id": 320}, "prefix_token_id must be"),
        ({"add_bos_token": "yes"}, "add_bos_token must be True or False"),
        ({"enable_thinking": True}, "enable_thinking needs think_end_token"),
    ],
)
def test_model_args_are_refused_by_name(llm, args, message):
    with pytest.raises(ValueError, match=message):
        KvgroveLM.create_from_arg_obj({"pretrained": llm} | args)


def test_a_model_without_a_tokenizer_is_refused():
    with pytest.raises(ValueError, match="lm-eval needs a tokenizer"):
        KvgroveLM(tiny("llama"))
