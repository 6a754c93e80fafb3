"""A row's structured outputs, in each of the ways that vLLM and OpenAI ask for them."""

from dataclasses import fields
from typing import Any

from kvgrove.engine.params import StructuredOutputsParams

_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
KEYS = (*_GUIDED, "structured_outputs", "guided_decoding", "response_format")

_KINDS = {field.name for field in fields(StructuredOutputsParams)}
_LABELS = ("name", "description", "strict")  # of a schema, which is always followed strictly


def read_structure(name: str, value: Any) -> StructuredOutputsParams | None:
    """`name` is one of `KEYS`. None leaves the text free."""
    if name in _GUIDED:
        value = {name.removeprefix("guided_"): value}
    elif not isinstance(value, dict):
        raise TypeError(f"{name} must be an object, got {value!r:.60}")
    elif name == "response_format":
        value = _of_response_format(value)
    given = {key: each for key, each in value.items() if each is not None and each is not False}
    if unknown := [key for key in given if key not in _KINDS]:
        raise ValueError(f"kvgrove cannot apply {name}.{unknown[0]}; remove it")
    if not isinstance(choice := given.get("choice", []), list):
        raise TypeError(f"the choice of {name} must be a list, got {choice!r:.60}")
    return StructuredOutputsParams(**given) if given else None


def _of_response_format(given: dict[str, Any]) -> dict[str, Any]:
    """Chat Completions has the schema under `json_schema`, and Responses beside its type."""
    nested = given.get("json_schema")
    flat = given | {"json_schema": None} | nested if isinstance(nested, dict) else given
    rest = {key: each for key, each in flat.items() if each is not None and key not in _LABELS}
    if rest == {"type": "text"}:
        return {}
    if rest == {"type": "json_object"}:
        return {"json_object": True}
    if rest.keys() == {"type", "schema"} and rest["type"] == "json_schema":
        return {"json": rest["schema"]}
    raise ValueError(
        f"kvgrove cannot apply response_format = {given!r:.80}; it takes the types text, "
        f"json_object, and json_schema with its schema"
    )
