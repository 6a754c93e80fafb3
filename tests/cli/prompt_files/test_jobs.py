import json
import math
from dataclasses import replace

import pytest

import kvgrove as kg
from kvgrove.cli.prompt_files.formats import Format, Row
from kvgrove.cli.prompt_files.jobs import JobReader
from kvgrove.cli.prompt_files.settings import TEMPLATE_KEYS
from kvgrove.engine.chat import CHAT_OPTIONS

USUAL = kg.SamplingParams(max_tokens=128)
CHAT = [{"role": "user", "content": "Hi"}]
SYSTEM = {"role": "system", "content": "Be brief"}
BEGUN = [*CHAT, {"role": "assistant", "content": "Well"}]
TOOLS = [{"type": "function", "function": {"name": "saw"}}]
VERL = {"data_source": "sums", "ability": "math", "reward_model": {"ground_truth": "4"}}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}


def job(record, format=Format.jsonl, index=0, **options):
    return JobReader(USUAL, **options).read(index, Row("line 7", record, format))


def structured(**kind):
    return {"structured_outputs": kg.StructuredOutputsParams(**kind)}


def request(url, **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "gpt", **body}}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Hi", "messages": None, "id": 1, "answer": "x", "N": 5}, {"messages": CHAT}),
        ({"prompt": "Hi", "body": {"n": 3}, "model": "gpt", "images": []}, {"messages": CHAT}),
        ({"prompt": CHAT, "extra_info": {"seed": 1}, **VERL}, {"messages": CHAT}),
        ({"prompt": CHAT, "chosen": BEGUN[1:], "rejected": BEGUN[1:]}, {"messages": CHAT}),
        ({"prompt": [1, 2]}, {"prompt_token_ids": [1, 2]}),
        ({"prompt": "Hi", "system": "Be brief"}, {"messages": [SYSTEM, *CHAT]}),
        ({"messages": [SYSTEM, *CHAT], "system": "Be brief"}, {"messages": [SYSTEM, *CHAT]}),
        ({"prompt": "Hi", "system": "", "tools": []}, {"messages": CHAT}),
        ({"prompt": CHAT, "tools": json.dumps(TOOLS)}, {"messages": CHAT, "tools": TOOLS}),
        (
            {"prompt": "Hi", "enable_thinking": False, "chat_template_kwargs": {"a": 1}},
            {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False, "a": 1}},
        ),
        ({"messages": BEGUN}, {"messages": BEGUN}),
        (
            {"prompt": BEGUN},
            {"messages": BEGUN, "add_generation_prompt": False, "continue_final_message": True},
        ),
        (
            request("/v1/chat/completions", messages=CHAT, tools=TOOLS, tool_choice="auto"),
            {"messages": CHAT, "tools": TOOLS},
        ),
        (request("/v1/completions", prompt="Hi", user="me"), {"prompt": "Hi"}),
        (
            request("/v1/responses", input="Hi", instructions="Be brief"),
            {"messages": [SYSTEM, *CHAT]},
        ),
    ],
)
def test_a_row_becomes_a_prompt(record, prompt):
    made = job(record)
    assert (made.for_engine(has_template=True), made.params) == (prompt, USUAL)


@pytest.mark.parametrize(
    ("asked", "changes"),
    [
        ({"max_tokens": 20.0, "n": float("nan")}, {"max_tokens": 20}),
        ({"max_new_tokens": 3, "num_return_sequences": 2}, {"max_tokens": 3, "n": 2}),
        ({"max_completion_tokens": 3, "max_tokens": 3}, {"max_tokens": 3}),
        ({"maxTokens": 3, "top-p": 0.5}, {"max_tokens": 3, "top_p": 0.5}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"do_sample": True, "stop_strings": ["a"]}, {"stop": ["a"]}),
        ({"stop": '["a"]'}, {"stop": ['["a"]']}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": False}, {}),
        ({"sampling_params": {"top_k": 5}, "extra_body": {"seed": 1}}, {"top_k": 5, "seed": 1}),
        ({"repetition_penalty": 1.0, "presence_penalty": 0, "logit_bias": {}}, {}),
        ({"allowed_token_ids": [], "guided_regex": "", "num_beams": 1, "length_penalty": 1}, {}),
        ({"repetition_penalty": 1.1, "min_p": 0.1}, {"repetition_penalty": 1.1, "min_p": 0.1}),
        ({"min_new_tokens": 2, "prompt_logprobs": 0}, {"min_tokens": 2, "prompt_logprobs": 0}),
        ({"logit_bias": {"5": -100}}, {"logit_bias": {5: -100}}),
        ({"logit_bias": {"5": 1}, "suppress_tokens": [6]}, {"logit_bias": {5: 1, 6: -math.inf}}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, structured(json_object=True)),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "tree", "strict": True, "schema": SCHEMA},
                }
            },
            structured(json=SCHEMA),
        ),
        ({"guided_json": json.dumps(SCHEMA)}, structured(json=SCHEMA)),
        ({"generate_kwargs": {"max_new_tokens": 3}}, {"max_tokens": 3}),
        ({"stop_sequence": "a"}, {"stop": "a"}),
        ({"guided_regex": "[12]"}, structured(regex="[12]")),
        ({"extra_body": {"guided_choice": ["a", "b"]}}, structured(choice=["a", "b"])),
        ({"guided_grammar": 'root ::= "a"'}, structured(grammar='root ::= "a"')),
        (
            {"structured_outputs": {"regex": "a", "json": None, "disable_fallback": False}},
            structured(regex="a"),
        ),
    ],
)
def test_settings_are_applied_under_any_name(asked, changes):
    expected = replace(USUAL, **changes)
    assert job({"prompt": "Hi", **asked}).params == expected
    assert job(request("/v1/completions", prompt="Hi", **asked)).params == expected


def test_no_chat_option_of_the_engine_is_taken_for_the_users_own():
    assert set(CHAT_OPTIONS) <= set(TEMPLATE_KEYS)


def test_cells_are_read_as_what_they_stand_for():
    cells = {"Prompt": str(CHAT), "Max Tokens": "20.0", "temperature": "0,5", "N": " 2", "seed": ""}
    cells |= {"ignore_eos": "TRUE", "stop": "['a', 'b']", "top_p": ".5", "min_p": "0.0"}
    made = job(cells, Format.csv)
    assert made.prompt == {"messages": CHAT}
    assert made.params == kg.SamplingParams(
        max_tokens=20, temperature=0.5, n=2, ignore_eos=True, stop=["a", "b"], top_p=0.5
    )
    made = job({"prompt": "[1, 2]", "stop": "[END]"}, Format.csv)
    assert (made.prompt, made.params.stop) == ({"prompt": "[1, 2]"}, ["[END]"])


@pytest.mark.parametrize("format", [Format.csv, Format.jsonl, Format.parquet])
def test_a_flattened_row_keeps_its_settings(format):
    record = {
        "prompt": "Hi",
        "sampling_params.temperature": "0.5",
        "gen_kwargs.stop": "a",
        "extra_info.seed": "3",
    }
    assert job(record, format).params == replace(USUAL, temperature=0.5, stop="a")


def test_cells_hold_penalties_words_and_schemas():
    cells = {"prompt": "Hi", "Presence Penalty": "-0,5", "repetition_penalty": "1,15"}
    cells |= {"logit_bias": "{5: -1.5}", "bad_words": "['oak' 'elm']", "guided_json": str(SCHEMA)}
    cells["allowed_token_ids"] = "[5 6]"
    assert job(cells, Format.csv).params == replace(
        USUAL,
        presence_penalty=-0.5,
        repetition_penalty=1.15,
        logit_bias={5: -1.5},
        bad_words=["oak", "elm"],
        allowed_token_ids=[5, 6],
        **structured(json=SCHEMA),
    )
    assert job({"prompt": "Hi", "bad_words": "oak"}, Format.csv).params.bad_words == ["oak"]


def test_a_responses_request_has_its_schema_under_text():
    text = {"format": {"type": "json_schema", "name": "tree", "schema": SCHEMA}}
    made = job(request("/v1/responses", input="Hi", text=text))
    assert made.params == replace(USUAL, **structured(json=SCHEMA))


def test_a_row_can_lift_the_commands_constraint():
    row = Row("", {"prompt": "Hi", "response_format": {"type": "text"}}, Format.jsonl)
    assert JobReader(replace(USUAL, **structured(regex="a"))).read(0, row).params == USUAL


def test_a_row_can_ask_for_beams():
    made = job({"prompt": "Hi", "num_beams": "4", "length_penalty": "0,5", "max_new_tokens": 3})
    assert (made.beams, made.params.n) == (kg.BeamSearchParams(4, 3, length_penalty=0.5), 4)
    assert job({"prompt": "Hi", "num_beams": 4, "num_return_sequences": 1}).params.n == 1
    assert job({"prompt": "Hi", "num_beams": 1}).beams is None


def test_parquets_filler_reaches_no_template():
    made = job({"prompt": [CHAT[0] | {"tool_calls": None}]}, Format.parquet)
    assert made.prompt == {"messages": CHAT}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"prompt": None, "question": "x"}, "keys are 'prompt', 'question'.*--prompt-field"),
        ({"messages": CHAT}, "prompt and messages: choose one"),
        ({"prompt": 7}, "prompt must be text, messages or token ids, got 7"),
        ({"typical_p": 0.9}, "cannot apply typical_p"),
        ({"bad_words_ids": [[1, 2]]}, "cannot apply bad_words_ids"),
        ({"bad_words": "oak, elm"}, "may be several: write a list"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice"),
        ({"structured_outputs": {"structural_tag": "x"}}, "apply structured_outputs.structural"),
        ({"structured_outputs": {"choice": "a|b"}}, "must be a list"),
        ({"response_format": {"type": "json_schema"}}, "cannot apply response_format"),
        ({"length_penalty": 2}, "needs a beam_width"),
        ({"num_beams": 2, "do_sample": True, "stop": "a"}, "cannot go with do_sample, stop"),
        ({"num_beams": 2, "n": 3}, "n must be at most 2"),
        ({"image": "a.png"}, "cannot apply image.*--own-key 'image'"),
        (
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            "cannot apply response_format",
        ),
        ({"video_url": "a.mp4"}, "cannot apply video_url"),
        ({"sampling_params.new_knob": 1}, "cannot apply .*new_knob"),
        ({"response_format.type": "json_object"}, "give response_format whole"),
        ({"num_beam_groups": "4"}, "cannot apply num_beam_groups"),
        ({"sampling_params": {"new_knob": 1}}, "cannot apply new_knob"),
        ({"prompt": None, **request("/v1/completions", prompt="x", knob=1)}, "cannot apply knob"),
        ({"prompt": None, **request("/v1/embeddings", input="x")}, "url must"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_tokens and max_new_tokens"),
        ({"max_tokens": 2.5}, "max_tokens must be an integer"),
        ({"max_tokens": "2.000"}, "may mean thousands"),
        ({"max_tokens": "1,200"}, "max_tokens must be a number"),
        ({"do_sample": True, "temperature": 0}, "do_sample needs"),
        ({"prompt": [SYSTEM, *CHAT], "system": "Ramble"}, "also a system message"),
        ({"prompt": [1], "tools": TOOLS}, "tools needs a chat template"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(asked, message):
    with pytest.raises(ValueError, match=f"line 7: .*{message}"):
        job({"prompt": "Hi", **asked}).for_engine(has_template=True)


@pytest.mark.parametrize(("raw", "has_template"), [(True, True), (False, False)])
def test_raw_text_cannot_take_a_system_message(raw, has_template):
    assert job({"prompt": "Hi"}, raw=raw).for_engine(has_template) == {"prompt": "Hi"}
    with pytest.raises(ValueError, match="system needs a chat template"):
        job({"prompt": "Hi", "system": "x"}, raw=raw).for_engine(has_template)


def test_a_huge_prompt_is_refused_before_any_model_is_loaded():
    with pytest.raises(ValueError, match="over the limit of 33,554,432 characters"):
        job({"prompt": "x" * (2**25 + 1)})


def test_the_user_says_which_key_is_the_prompt_and_which_are_data():
    record = {"prompt": "no", "messages": CHAT, "info": {"q": "Why?"}, "image": "a.png", "n": 9}
    for field, prompt in [("messages", {"messages": CHAT}), ("info.q", {"prompt": "Why?"})]:
        made = job(record, field=field, own_keys=["image", "n"])
        assert (made.prompt, made.params, made.row.record) == (prompt, USUAL, record)
    with pytest.raises(ValueError, match="nothing under 'q'; its keys are 'prompt', 'messages'"):
        job(record, field="q")


def test_each_row_has_a_seed_of_its_own():
    pairs = [(seed, index) for seed in range(12) for index in range(12)]
    seeds = {job({"prompt": "x"}, index=index, seed=seed).params.seed for seed, index in pairs}
    assert len(seeds) == len(pairs)
    assert job({"prompt": "x", "seed": 0}, seed=1).params.seed == 0


def test_cells_as_numpy_and_other_locales_write_them():
    cells = {"stop": "['\\n\\n' 'Q:']", "max_tokens": "3,0", "ignore_eos": "1"}
    cells["prompt"] = (
        "[{'role': 'user', 'content': 'Hi'}\n {'role': 'assistant', 'content': 'Well'}]"
    )
    found = job(cells, Format.csv)
    assert found.params == replace(USUAL, stop=["\n\n", "Q:"], max_tokens=3, ignore_eos=True)
    assert found.prompt == {"messages": BEGUN}


@pytest.mark.parametrize(
    ("record", "format"),
    [
        ({"input_ids": "[0 5 6]", "attention_mask": "[0, 1, 1]"}, Format.csv),
        ({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, Format.parquet),
    ],
)
def test_a_tokenized_row_loses_its_padding(record, format):
    assert job(record, format, field="input_ids").prompt == {"prompt_token_ids": [5, 6]}


def test_a_request_keeps_its_settings_when_its_prompt_is_named():
    record = request("/v1/chat/completions", messages=CHAT, max_tokens=3)
    found = job(record, field="body.messages")
    assert (found.prompt, found.params.max_tokens) == ({"messages": CHAT}, 3)
