"""A checkpoint's config as one flat dict about its language model, in one spelling."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvgrove.rope.families import DEFAULTS
from kvgrove.rope.settings import merge_parameters, put

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_SIZE_NAMES = {
    "n_embd": "hidden_size",
    "d_model": "hidden_size",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "kv_channels": "head_dim",
}
_ROPE_NAMES = {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "rope_pct": "partial_rotary_factor",
    "rotary_emb_fraction": "partial_rotary_factor",
    "rope_interleaved": "rope_interleave",
    "rotary_emb_interleaved": "rope_interleave",
    "rope_traditional": "rope_interleave",
}


def read_config(config: object) -> dict[str, Any]:
    """The keys that are not None, of a config object, a dict, a config.json or its folder."""
    if isinstance(config, str | os.PathLike):
        config = _read_json(Path(config))
    elif callable(to_dict := getattr(config, "to_dict", None)):
        config = to_dict()
    elif not isinstance(config, Mapping):
        config = getattr(config, "__dict__", config)
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a transformers config, a dict or a path, got {type(config).__name__}"
        )
    return {key: value for key, value in config.items() if value is not None}


def _read_json(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(found).__name__}")
    return found


def is_about_rope(key: object) -> bool:
    return not {"rope", "mrope", "rotary"}.isdisjoint(str(key).split("_"))


def family(config: Mapping[str, Any]) -> str:
    return str(config.get("model_type", "")).removesuffix("_text")


def language_model(config: object) -> dict[str, Any]:
    """The innermost text config. RoPE keys of the configs around it are merged in, never lost."""
    outer: dict[str, Any] = {}
    given = read_config(config)
    for key, value in given.items():
        if key in _SIZE_NAMES and _SIZE_NAMES[key] not in given:
            outer[_SIZE_NAMES[key]] = value
        put(outer, _ROPE_NAMES.get(key, key), value)
    nest = next((name for name in _NESTS if name in outer), None)
    if nest is None:
        return outer
    inner = language_model(outer[nest])
    for key, value in outer.items():
        if key in ("rope_parameters", "rope_scaling"):
            inner[key] = merge_parameters(key, inner.get(key), value)
        elif is_about_rope(key) or key == "original_max_position_embeddings":
            put(inner, key, value)
        elif key in ("model_type", "max_position_embeddings"):
            inner.setdefault(key, value)
    return inner


def size(config: Mapping[str, Any], key: str) -> Any:
    """A size from the config or its family's defaults, or None."""
    return config.get(key, DEFAULTS.get(family(config), {}).get(key))
