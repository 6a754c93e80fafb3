"""The helpers that scripts written around vLLM's cache ops and `get_rope` also import."""

import argparse
import os
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from kvgrove.rope.checkpoint import language_model, read_config, size
from kvgrove.rope.config import head_size, rope_parameters
from kvgrove.runtime.checks import check_int
from kvgrove.runtime.extras import require

__all__ = ["FlexibleArgumentParser", "current_platform", "get_config"]

# Model type, query heads, KV heads and max_position_embeddings. All have heads of 128.
_QWEN_VL = {
    "Qwen/Qwen2-VL-2B-Instruct": ("qwen2_vl", 12, 2, 32_768),
    "Qwen/Qwen2-VL-7B-Instruct": ("qwen2_vl", 28, 4, 32_768),
    "Qwen/Qwen2-VL-72B-Instruct": ("qwen2_vl", 64, 8, 32_768),
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2_5_vl", 16, 2, 128_000),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", 28, 4, 128_000),
    "Qwen/Qwen2.5-VL-72B-Instruct": ("qwen2_5_vl", 64, 8, 128_000),
}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """An `ArgumentParser` for which dashes and underscores in a long flag are the same."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        declared = self._option_string_actions
        spellings = {flag.replace("_", "-"): flag for flag in declared}
        for index, word in enumerate(words):
            if word == "--":
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and flag not in declared:
                words[index] = spellings.get(flag.replace("_", "-"), flag) + equals + value
        return super().parse_known_args(words, namespace)


class _Platform:
    @staticmethod
    def seed_everything(seed: int | None = None) -> None:
        """Seed Python, NumPy and PyTorch, on every device. None changes nothing."""
        if seed is not None:
            seed = check_int("seed", seed, 0, 2**32 - 1)
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)


current_platform = _Platform()


class _Config(SimpleNamespace):
    def get_text_config(self) -> Self:
        return self


def get_config(model: str | os.PathLike[str], trust_remote_code: bool = False) -> _Config:
    """The config of a model's language part, with its keys as flat attributes.

    It always has `hidden_size`, `num_attention_heads`, `num_key_value_heads`, `head_dim`,
    `max_position_embeddings`, `rope_theta`, `rope_scaling` (None if there is none) and
    `rope_parameters`. The last three are those of the layers with full attention.

    `model` is a folder, a config.json, or a name. Six Qwen VL models are known without a download;
    transformers looks up any other name.
    """
    text = language_model(_find_config(model, trust_remote_code))
    for key in ("hidden_size", "num_attention_heads", "max_position_embeddings"):
        if (found := size(text, key)) is None:
            raise ValueError(f"the config of {model} needs {key}, which is missing")
        text[key] = check_int(key, found, 1)
    kv_heads = size(text, "num_key_value_heads")
    kv_heads = text["num_attention_heads"] if kv_heads is None else kv_heads
    text["num_key_value_heads"] = check_int("num_key_value_heads", kv_heads, 1)
    text.setdefault("head_dim", head_size(text))

    parameters = rope_parameters(text, "full_attention")
    text["rope_parameters"] = {"rope_type": "default", **parameters}
    text["rope_theta"] = parameters.pop("rope_theta")
    if "partial_rotary_factor" in parameters:
        text["partial_rotary_factor"] = parameters.pop("partial_rotary_factor")
    kind = parameters.get("rope_type", "default")
    text["rope_scaling"] = {"type": kind, "rope_type": kind, **parameters} if parameters else None
    return _Config(**text)


def _find_config(model: str | os.PathLike[str], trust_remote_code: bool) -> object:
    if Path(model).exists():
        config = read_config(model)
        if not (trust_remote_code and "auto_map" in config):
            return config
    elif not isinstance(model, str) or model.startswith(".") or Path(model).is_absolute():
        raise ValueError(f"cannot read the config of {model}: there is no such file or folder")
    elif model in _QWEN_VL:
        model_type, heads, kv_heads, max_position = _QWEN_VL[model]
        return {
            "model_type": model_type,
            "hidden_size": 128 * heads,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "max_position_embeddings": max_position,
            "rope_theta": 1e6,
            "rope_scaling": {"mrope_section": [16, 24, 24]},
        }
    require("transformers", f"looking up the config of {model}")
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"cannot read the config of {model}: {reason}") from error
