"""Real models' proportions at any size, for timing with random weights. Nothing is downloaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

_HEAD_DIM = 128


class Sizes(NamedTuple):
    layers: int
    hidden_size: int  # a multiple of 512
    vocab_size: int


class Shape(NamedTuple):
    model_type: str
    sizes: Sizes  # the real model's
    proportions: Callable[[Sizes], dict[str, Any]]  # the rest of its config

    def config(self, sizes: Sizes) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(
            self.model_type,
            num_hidden_layers=sizes.layers,
            hidden_size=sizes.hidden_size,
            vocab_size=sizes.vocab_size,
            **self.proportions(sizes),
        )


def _llama(sizes: Sizes) -> dict[str, Any]:
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
    return {
        "intermediate_size": sizes.hidden_size * 7 // 2,
        "num_attention_heads": sizes.hidden_size // _HEAD_DIM,
        "num_key_value_heads": sizes.hidden_size // _HEAD_DIM // 4,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": rope | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    }


def _qwen2(sizes: Sizes) -> dict[str, Any]:
    return {
        "intermediate_size": sizes.hidden_size * 35 // 6 // 64 * 64,
        "num_attention_heads": sizes.hidden_size // _HEAD_DIM,
        "num_key_value_heads": min(sizes.hidden_size // 512, 2),
        "tie_word_embeddings": True,
    }


def _qwen3_5(sizes: Sizes) -> dict[str, Any]:
    kv_heads = max(sizes.hidden_size // 640, 1)
    return {
        "layer_types": [
            "linear_attention" if after % 4 else "full_attention"
            for after in reversed(range(sizes.layers))
        ],
        "intermediate_size": sizes.hidden_size * 18 // 5 // 64 * 64,
        "num_attention_heads": 4 * kv_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 4 * kv_heads,
        "linear_num_value_heads": 8 * kv_heads,
        "linear_key_head_dim": _HEAD_DIM,
        "linear_value_head_dim": _HEAD_DIM,
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": True,
    }


SHAPES = {
    "llama-3.1-8b": Shape("llama", Sizes(32, 4096, 128_256), _llama),
    "qwen2.5-1.5b": Shape("qwen2", Sizes(28, 1536, 151_936), _qwen2),
    "qwen3.5-4b": Shape("qwen3_5_text", Sizes(32, 2560, 248_320), _qwen3_5),
}
TOY = Sizes(2, 512, 1024)
