import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import kvgrove as kg
from tests.tiny import byte_tokenizer, sampled

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"default": None}}}]
HI = [{"role": "user", "content": "Hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "Oak"}]
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{% for m in messages %}"
    "{{ m.role + ': ' + m.content }}{% if 'tool_calls' in m %}!{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endif %};{% endfor %}"
    "{% if add_generation_prompt %}>{% endif %}"
)
PRINTS = "{% for m in messages %}{{ m.content }}{% endfor %}"
LOOPS = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def llm(llama):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": WITH_TOOLS, "bare": PRINTS}
    return kg.LLM(llama, tokenizer=tokenizer, num_blocks=16)


def texts(results):
    return [result.prompt for result in results]


def render(llm, messages, **options):
    (result,) = llm.generate({"messages": messages, **options}, sampled(max_tokens=1))
    return result.prompt


OPTIONS = [
    ({}, "user: Hi;assistant: Oak;>"),
    ({"tools": TOOLS}, json.dumps(TOOLS) + "user: Hi;assistant: Oak;>"),
    ({"tools": json.dumps(TOOLS)}, json.dumps(TOOLS) + "user: Hi;assistant: Oak;>"),
    ({"tools": None, "add_generation_prompt": None}, "user: Hi;assistant: Oak;>"),
    ({"add_generation_prompt": False}, "user: Hi;assistant: Oak;"),
    ({"continue_final_message": True}, "user: Hi;assistant: Oak"),
    ({"continue_final_message": True, "add_generation_prompt": False}, "user: Hi;assistant: Oak"),
    ({"chat_template_kwargs": {"continue_final_message": True}}, "user: Hi;assistant: Oak"),
    ({"chat_template_kwargs": {"mood": "calm "}}, "calm user: Hi;assistant: Oak;>"),
    ({"chat_template": LOOPS}, "HiOak"),
    ({"chat_template": "bare"}, "HiOak"),
]


@pytest.mark.parametrize(("options", "text"), OPTIONS)
def test_a_prompt_has_options_for_itself_alone(llm, options, text):
    results = llm.generate([{"messages": BEGUN, **options}, HI], sampled(max_tokens=1))
    assert texts(results) == [text, "user: Hi;>"]


@pytest.mark.parametrize(("options", "text"), OPTIONS)
def test_chat_takes_vllms_arguments(llm, options, text):
    results = llm.chat(messages=[BEGUN, BEGUN], sampling_params=sampled(max_tokens=1), **options)
    assert texts(results) == [text] * 2
    assert [each.request_id for each in results] == ["0", "1"]


def test_a_prompts_options_replace_the_calls(llm):
    own = [{"continue_final_message": True}, {"tools": [], "chat_template_kwargs": {"mood": "!"}}]
    results = llm.chat(
        [{"messages": HI} | options for options in own],
        sampled(max_tokens=1),
        add_generation_prompt=True,
        tools=TOOLS,
        chat_template_kwargs={"mood": "?"},
    )
    assert texts(results) == [json.dumps(TOOLS) + "?user: Hi", "!user: Hi;>"]
    closed = {"messages": HI, "continue_final_message": False}
    assert texts(llm.chat(closed, continue_final_message=True)) == ["user: Hi;>"]


def test_a_string_is_a_users_message_to_chat(llm):
    params = sampled(max_tokens=1)
    results = llm.chat("Hi", params) + llm.chat(HI[0], params) + llm.chat(["Hi", HI], params)
    assert texts(results) == ["user: Hi;>"] * 4
    assert texts(llm.chat({"prompt": "Hi"}, params)) == ["Hi"]


def test_a_tool_may_be_a_function(llm):
    def fell():
        """Fells a tree."""

    assert '"name": "fell", "description": "Fells a tree."' in render(llm, HI, tools=[fell])


def test_none_counts_as_left_out(llm):
    row = dict.fromkeys(["prompt", "messages", "prompt_token_ids", "tools", "multi_modal_data"])
    part = {"type": "text", "text": "Hi", "image": None}
    chat = np.array([{"role": "user", "content": np.array([part]), "tool_calls": None}])
    prompts = [row | {"prompt": "hi"}, row | {"messages": chat}, chat]
    assert texts(llm.generate(prompts, sampled(max_tokens=1))) == ["hi", *["user: Hi;>"] * 2]


class Dumped:
    """As much of a pydantic model as is used."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def model_dump(self):
        return vars(self)


@dataclass(slots=True)
class Reply:
    role: str
    content: str | None
    tool_calls: list


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
@pytest.mark.parametrize("kind", [dict, Dumped, SimpleNamespace, Reply])
def test_a_tool_call_is_taken_as_a_client_returns_it(llm, kind, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "2"}]}
    chat = [kind(role="user", content="Hi", tool_calls=[])]
    chat += [kind(role="assistant", content=None, tool_calls=[call]), answer]
    before = copy.deepcopy([call, answer])
    (result,) = llm.generate(chat, sampled(max_tokens=1))
    assert result.prompt == 'user: Hi;assistant: !add{"a": 1};tool: 2;>'
    assert [call, answer] == before


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"role": "assistant", "content": None, "refusal": "No"}, "assistant: No"),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, "assistant: No"),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": ""}}, "assistant: !f{}"),
        ({"role": "function", "name": "f", "content": "2"}, "tool: 2"),
        ({"role": "user", "content": [{"type": "input_text", "text": "a"}, "b"]}, "user: a\nb"),
        ({"role": "developer", "content": "Be brief"}, "system: Be brief"),
    ],
)
def test_openais_other_messages(llm, message, text):
    assert render(llm, [message, *HI]) == text + ";user: Hi;>"


def test_a_developer_is_kept_only_for_a_template_that_knows_one(llm):
    chat = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    knowing = WITH_TOOLS + "{% if messages[0].role == 'developer' %}{% endif %}"
    assert render(llm, chat) == "system: a\nb;>"
    assert render(llm, chat, chat_template=knowing) == "system: a;developer: b;>"


def test_a_malformed_call_and_a_variable_of_none_reach_the_template(llm):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    template = "{{ messages[0].tool_calls[0].function.arguments }} {{ x is defined }}"
    (result,) = llm.chat([call], chat_template=template, chat_template_kwargs={"x": None})
    assert result.prompt == "{ True"


def test_a_template_may_want_arguments_as_json(llm):
    call = {"function": {"name": "add", "arguments": '{"a":1}'}}
    template = "{{ 'add' + messages[0].tool_calls[0].function.arguments }}"
    chat = [{"role": "assistant", "tool_calls": [call]}]
    assert render(llm, chat, chat_template=template) == 'add{"a":1}'


EITHER = "{% if messages[0].content is string %}" + PRINTS + "{% else %}[" + LOOPS + "]{% endif %}"


@pytest.mark.parametrize(
    ("template", "form", "of_string", "of_parts"),
    [
        (PRINTS, "auto", "ab", "a\nb"),
        (LOOPS, "auto", "ab", "ab"),
        (EITHER, "auto", "ab", "[ab]"),
        (EITHER, "string", "ab", "a\nb"),
        (EITHER, "openai", "[ab]", "[ab]"),
    ],
    ids=range(5),
)
def test_content_comes_in_a_format_that_the_template_reads(
    llm, template, form, of_string, of_parts
):
    options = {"chat_template": template, "chat_template_content_format": form}
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert render(llm, [{"role": "user", "content": "ab"}], **options) == of_string
    assert render(llm, [{"role": "user", "content": parts}], **options) == of_parts


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": "add"}, "tools must be valid JSON"),
        ({"chat_template": "chat.jinja"}, "chat_template must be a template's text"),
        ({"chat_template": 3}, "chat_template must be a string"),
        ({"chat_template": "{{ raise_exception('no') }}"}, "the chat template refuses it: no"),
        ({"chat_template": "{% if %}"}, "the chat template refuses it"),
        ({"chat_template_kwargs": "calm"}, "chat_template_kwargs must be a dict"),
        ({"chat_template_content_format": "parts"}, "chat_template_content_format must be one of"),
        ({"add_generation_prompt": "false"}, "add_generation_prompt must be True or False"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "only one of"),
        ({"prompt": "x"}, "it must have one of prompt and messages"),
        ({"prompt": "x", "messages": None, "tools": TOOLS}, "tools is for the chat template"),
        ({"messages": "Hi"}, "messages must be a list"),
        (
            {
                "messages": [{"role": "user", "content": [{"type": "image"}]}],
                "chat_template": LOOPS,
            },
            "1 of its 1 image parts have no image",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, ".* parts must"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, ".* parts must"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "tool_calls must be a list"),
        ({"chat_template": "{{ 1 / 0 }}"}, "the chat template refuses it: division by zero"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_by_index(llm, changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^prompt 1: {message}"):
        llm.generate([HI, {"messages": HI} | changes])
