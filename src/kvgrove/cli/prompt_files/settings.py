"""The keys of a row that are settings, under vLLM's, OpenAI's and transformers' names."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import lru_cache
from itertools import chain
from typing import Any

from kvgrove.cli.prompt_files import structures
from kvgrove.engine.params import BeamSearchParams, SamplingParams

PROMPT_FORMS = ("prompt", "messages", "prompt_token_ids")
TEMPLATE_VARIABLES = ("enable_thinking", "reasoning_effort")
TEMPLATE_KEYS = (
    *("system", "tools", "chat_template", "chat_template_kwargs", *TEMPLATE_VARIABLES),
    *("add_generation_prompt", "continue_final_message", "chat_template_content_format"),
)
_SAMPLING = tuple(field.name for field in fields(SamplingParams) if field.name != "detokenize")
_SYNONYMS = {
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("stop_strings", "stop_sequence", "stop_sequences"), "stop"),
    "num_return_sequences": "n",
    "min_new_tokens": "min_tokens",
    "num_beams": "beam_width",
    "system_prompt": "system",
}
_APPLIED = {*PROMPT_FORMS, *TEMPLATE_KEYS, *_SAMPLING, *_SYNONYMS}
_APPLIED |= {"multi_modal_data", "do_sample", "top_logprobs", "suppress_tokens", *structures.KEYS}
_APPLIED |= {"beam_width", "length_penalty"}
_LEFT_OUT_IF_EMPTY = {"logit_bias", "allowed_token_ids", "bad_words", "suppress_tokens"}
_LEFT_OUT_IF_EMPTY |= {*structures.KEYS}
_WITH_BEAMS = ("n", "max_tokens", "ignore_eos", "skip_special_tokens", "logprobs", "seed")
_GREEDY = SamplingParams(temperature=0)

# Each holds settings, and nothing else.
_GROUPS: tuple[str, ...] = ("sampling_params", "generation_config", "extra_body")
_GROUPS += ("generation_kwargs", "generate_kwargs", "gen_kwargs")
_OBJECTS = ("logit_bias", "chat_template_kwargs", "multi_modal_data", *structures.KEYS)
# These change no result. Outside a group they are the user's own, like any unknown key.
_BOOKKEEPING = """model user metadata store stream stream_options service_tier safety_identifier
    prompt_cache_key priority request_id use_cache cache_implementation pad_token_id bos_token_id
    transformers_version _from_model_config""".split()  # noqa: SIM905

# What kvgrove cannot do, by the value that asks for none of it. An empty value never asks.
_REFUSED_UNLESS: list[tuple[Any, str]] = [
    (1, "encoder_repetition_penalty typical_p best_of num_beam_groups guidance_scale"),
    (
        0,
        """diversity_penalty top_a epsilon_cutoff eta_cutoff penalty_alpha min_length echo
        no_repeat_ngram_size encoder_no_repeat_ngram_size use_beam_search early_stopping
        renormalize_logits remove_invalid_values output_scores output_logits output_attentions
        output_hidden_states return_dict_in_generate token_healing""",
    ),
    (True, "detokenize spaces_between_special_tokens parallel_tool_calls"),
    ("auto", "tool_choice function_call"),
    (["text"], "modalities"),
    (
        None,
        """max_length max_time top_h sequence_bias bad_words_ids force_words_ids
        begin_suppress_tokens eos_token_id guided_whitespace_pattern structural_tag
        forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty dola_layers
        watermarking_config logits_processor logits_processors logprob_token_ids
        prompt_lookup_num_tokens num_assistant_tokens decoder_start_token_id
        prompt_logprob_start prompt_logprob_token_ids truncate_prompt_tokens
        add_special_tokens thinking_token_budget repetition_detection extra_args vllm_xargs
        lora_request cache_salt prompt_embeds mm_processor_kwargs functions web_search_options
        verbosity suffix image images image_url image_urls image_path image_paths pixel_values
        video videos video_url audio audios audio_url""",
    ),
]
_NEUTRAL = {name: value for value, names in _REFUSED_UNLESS for name in names.split()}
_BY_LETTERS = {name.replace("_", ""): name for name in (*_APPLIED, *_GROUPS, *_NEUTRAL)}

_TEXT = {"prompt", "stop", "system", "reasoning_effort"}
_TEXT |= {"chat_template", "chat_template_content_format", "guided_regex", "guided_grammar"}
_FRACTIONS = {"temperature", "top_p", "min_p", *(name for name in _APPLIED if "penalty" in name)}
_LITERAL_TOKENS = re.compile(r""" '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | [\w.+-]+ | \S """, re.X)
_FLAGS = {field.name for field in fields(SamplingParams) if field.type is bool}
LIST_OF_TEXT = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)


def is_given(value: Any) -> bool:
    """A table has null or NaN wherever a row gave no value."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Parquet gives every message and tool the keys of all the others, which templates print."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def setting_name(key: str, is_header: bool) -> str:
    """`maxTokens` is `max_tokens`. A lone word like `N` is respelled only in a table's header."""
    name = _BY_LETTERS.get(re.sub(r"[\s_-]", "", key).lower(), key)
    return name if is_header or "_" in name else key


def read_settings(
    record: Mapping[str, Any], has_cells: bool, body: Mapping[str, Any]
) -> dict[str, Any]:
    """What a row and its request's body ask for, under kvgrove's names."""
    found: dict[str, Any] = {}
    keys: dict[str, str] = {}
    walks = _walk(record, has_cells, is_group=False), _walk(body, has_cells=False, is_group=True)
    for key, name, value in chain(*walks):
        if found.setdefault(name, value) != value:
            raise ValueError(f"{keys[name]} and {key} are one setting, and they differ")
        keys[name] = key
    return found


def sampling_params(settings: Mapping[str, Any], usual: SamplingParams) -> SamplingParams:
    own = {name: settings[name] for name in _SAMPLING if name in settings}
    if isinstance(wanted := own.get("logprobs", True), bool):  # as in OpenAI's chats
        if "logprobs" in own or "top_logprobs" in settings:
            own["logprobs"] = settings.get("top_logprobs", 0) if wanted else None
    elif settings.get("top_logprobs", wanted) != wanted:
        raise ValueError("logprobs and top_logprobs are one setting, and they differ")
    if (do_sample := settings.get("do_sample")) not in (None, True, False):
        raise TypeError(f"do_sample must be True or False, got {do_sample!r:.60}")
    if do_sample is not None and not do_sample:
        own["temperature"] = 0.0
    elif do_sample and not own.get("temperature", usual.temperature):
        raise ValueError("do_sample needs a temperature above 0")
    if "response_format" in settings:  # it asks for free text
        own.setdefault("structured_outputs", None)
    params = replace(usual, **own) if own else usual
    if (banned := settings.get("suppress_tokens")) is None:
        return params
    if not isinstance(banned, list) or not all(type(token) is int for token in banned):
        raise TypeError(f"suppress_tokens must be a list of token ids, got {banned!r:.60}")
    biases = {**(params.logit_bias or {}), **dict.fromkeys(banned, -math.inf)}
    return replace(params, logit_bias=biases)


def beam_search_params(
    settings: Mapping[str, Any], options: Mapping[str, Any], params: SamplingParams
) -> tuple[SamplingParams, BeamSearchParams | None]:
    """The search that a row's `settings` or the command's `options` ask for, and `params` for it.

    A row's width of 1 is how transformers says that it wants no search.
    """
    if settings.get("beam_width", 1) == 1 and "beam_width" not in options:
        if (penalty := settings.get("length_penalty", 1)) != 1:
            raise ValueError(f"length_penalty = {penalty!r:.60} needs a beam_width above 1")
        return params, None
    stated = {**options, **settings}
    search = {name: stated[name] for name in ("beam_width", "length_penalty") if name in stated}
    beams = BeamSearchParams(
        max_tokens=params.max_tokens or 0, ignore_eos=params.ignore_eos, **search
    )
    temperature = params.temperature if "temperature" in stated else 0.0
    params = replace(params, n=stated.get("n", beams.beam_width), temperature=temperature)
    clashes = ["do_sample"] * bool(stated.get("do_sample"))
    clashes += ["logprobs_mode"] * (stated.get("logprobs_mode") == "processed_logprobs")
    clashes += [
        name
        for name in _SAMPLING
        if name not in _WITH_BEAMS and getattr(params, name) != getattr(_GREEDY, name)
        if (name, getattr(params, name)) != ("top_k", -1)
    ]
    if clashes:
        raise ValueError(f"beam search cannot go with {', '.join(clashes)}")
    for name, most in (("n", beams.beam_width), ("logprobs", 2 * beams.beam_width)):
        if (value := getattr(params, name) or 0) > most:
            raise ValueError(
                f"{name} must be at most {most} with a beam_width of {beams.beam_width}, "
                f"got {value}"
            )
    return params, beams


def parse_cell(key: str, text: str) -> Any:
    """JSON, or Python's spelling of it, as pandas writes a list or a dict in a cell."""
    text = text.strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if text.startswith(("[", "{")):
            return ast.literal_eval(_with_commas(text))
    with suppress(ValueError):
        return float(text)
    expected = "valid JSON" if text.startswith(("[", "{")) else "a number, true, false or JSON"
    raise ValueError(f"{key} must be {expected}, got {text!r:.60}")


def _with_commas(text: str) -> str:
    """NumPy prints an array without them, and Python would join the strings of one."""
    parts: list[str] = []
    for token in _LITERAL_TOKENS.findall(text):
        follows_a_value = parts and parts[-1] not in "[{(,:"
        parts += [",", token] if follows_a_value and token not in "]}),:" else [token]
    return "".join(parts)


def _walk(
    record: Mapping[str, Any], has_cells: bool, is_group: bool
) -> Iterator[tuple[str, str, Any]]:
    """Each setting's key, its name in kvgrove, and its value. A group has no keys of its own."""
    for key, value in record.items():
        name = setting_name(key, has_cells)
        if not is_given(value) or name in _BOOKKEEPING:
            continue
        outer, _, inner = key.partition(".")  # as a flattened table names what an object held
        if inner and setting_name(outer, has_cells) in _GROUPS:
            yield from _walk({inner: value}, has_cells, is_group=True)
        elif inner and setting_name(outer, has_cells) in _OBJECTS:
            raise ValueError(f"kvgrove cannot apply {key}; give {outer} whole, as one object")
        elif name in _GROUPS:
            if not isinstance(group := _typed(key, name, value, has_cells), dict):
                raise TypeError(f"{key} must be an object of settings, got {value!r:.60}")
            yield from _walk(group, has_cells=False, is_group=True)
        elif name in _APPLIED:
            name = _SYNONYMS.get(name, name)
            value = _typed(key, name, value, has_cells)
            if not is_given(value) or (name in _LEFT_OUT_IF_EMPTY and value in ("", [], {})):
                continue
            if name not in structures.KEYS:
                yield key, name, value
            elif structure := structures.read_structure(name, value):
                yield key, "structured_outputs", structure
            elif name == "response_format":
                yield key, name, "text"
        elif (is_group or name in _NEUTRAL) and not _is_neutral(name, value):
            remedy = "remove it" if is_group else f"if it is only data, pass --own-key {key!r}"
            raise ValueError(f"kvgrove cannot apply {key} = {value!r:.60}; {remedy}")


def _words(key: str, text: str) -> Any:
    """A list as a cell spells it, or one word."""
    if LIST_OF_TEXT.fullmatch(text.strip()):
        return parse_cell(key, text)
    if re.search(r"\S\s*[,;|\n]\s*\S", text):
        raise ValueError(f'{key} is {text!r:.60}, which may be several: write a list, ["a", "b"]')
    return [text.strip()] if text.strip() else None


def _is_neutral(name: str, value: Any) -> bool:
    harmless: tuple[Any, ...] = ("", [], {}, _NEUTRAL.get(name))
    with suppress(ValueError):
        return value in harmless or _typed(name, name, value, has_cells=True) in harmless
    return False


def _typed(key: str, name: str, value: Any, has_cells: bool) -> Any:
    """Tables turn numbers and lists into text, and whole numbers into floats."""
    if isinstance(value, str):
        if name == "bad_words":
            value = _words(key, value)
        elif name not in _TEXT:
            value = re.sub(r"^(\s*\d+),(?=0\s*$)", r"\1.", value)  # a decimal comma
            if name in _FRACTIONS:
                value = re.sub(r"^(\s*[+-]?\d),(?=\d)", r"\1.", value)
            elif name in ("max_tokens", "min_tokens") and re.fullmatch(r"\s*\d+\.000\s*", value):
                raise ValueError(f"{key} is {value}, which may mean thousands: write no point")
            value = parse_cell(key, value) if value.strip() else None
        elif name == "stop" and has_cells and LIST_OF_TEXT.fullmatch(value):
            value = parse_cell(key, value)
    if name in _FLAGS and value in (0, 1):
        return bool(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
