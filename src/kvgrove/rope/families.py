"""What a `model_type` says about the rotation, and its config does not."""

from collections.abc import Mapping
from typing import Any

# These pair neighbouring channels, as GPT-J does.
NEIGHBOUR_PAIRS = frozenset(
    {"blt", "blt_local_decoder", "blt_local_encoder", "blt_patcher", "codegen", "cohere", "cohere2"}
    | {"cohere2_moe", "ernie4_5", "ernie4_5_moe", "glm", "glm4", "glm4v", "glm_ocr", "gptj"}
    | {"ergo", "helium", "llama4", "moonshine", "moonshine_streaming", "openai_privacy_filter"}
)

# Latent attention pairs neighbouring channels too, except in these.
LATENT_NEOX = frozenset({"minicpm3"})

# These rotate in ways of their own: backwards, from the far end, or with reordered frequencies.
UNSUPPORTED = frozenset(
    {"chatglm", "cohere_compass", "deepseek_v4", "ernie4_5_vl_moe", "ernie4_5_moe_vl"}
    | {"hunyuan_vl", "nanochat", "neomme"}
)

# In these, rope_scaling applies only to the layers with full attention.
SLIDING_UNSCALED = frozenset({"gemma3", "gemma3n", "olmo3"})

_USUAL = {"rope_theta": 10_000.0}
_QWEN2_VL = {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}
_QWEN3_VL = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
_QWEN3_5 = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
_GLM_VL = {"mrope_section": [8, 12, 12]}
_HALF = {**_USUAL, "partial_rotary_factor": 0.5}
_QUARTER = {**_USUAL, "partial_rotary_factor": 0.25}
_GEMMA3 = {"rope_theta": 1e6, "rope_local_base_freq": 10_000.0, "head_dim": 256}


def _sizes(hidden: int, heads: int, kv_heads: int | None, length: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": length,
    }


# Older checkpoints, and the text_config of newer ones, leave out what equals the family's default.
DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    **dict.fromkeys(["codegen", "falcon", "gptj", "phi3"], _USUAL),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], _USUAL | {"qk_rope_head_dim": 64}),
    **dict.fromkeys(["cohere2", "granite", "olmo", "olmo2", "qwen2_moe", "starcoder2"], _USUAL),
    **dict.fromkeys(
        ["bamba", "glm4_moe", "nemotron", "persimmon", "phi", "recurrent_gemma"], _HALF
    ),
    **dict.fromkeys(["gpt_neox", "stablelm"], _QUARTER),
    **dict.fromkeys(["glm", "glm4"], _HALF | {"head_dim": 128}),
    **dict.fromkeys(["gemma", "gemma2"], _USUAL | {"head_dim": 256}),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "qwen2_5_omni_talker"], _QWEN2_VL),
    **dict.fromkeys(["qwen3_vl_moe", "qwen3_omni_moe", "qwen3_omni_moe_talker"], _QWEN3_VL),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _QWEN3_5 | {"head_dim": 256}),
    **dict.fromkeys(["glm4v", "glm_image", "glm_ocr"], _GLM_VL),
    "cosmos3_edge": _QWEN3_VL | {"head_dim": 128},
    "gemma3": _GEMMA3 | _sizes(2304, 8, 4, 131_072),
    "gemma3n": _GEMMA3 | _sizes(2048, 8, 2, 32_768),
    "glm4v_moe": _GLM_VL | _HALF,
    "gpt_oss": {"head_dim": 64},
    "hy_v4_vl": {"mrope_section": [12, 10, 10], "mrope_interleaved": True},
    "llama": _USUAL | _sizes(4096, 32, None, 2048),
    "llama4": {"rope_theta": 5e5, "head_dim": 128},
    "mistral": _USUAL | _sizes(4096, 32, 8, 131_072),
    "mixtral": {"rope_theta": 1e6},
    "paddleocr_vl": {"mrope_section": [16, 24, 24], "head_dim": 128},
    "qwen2": _USUAL | _sizes(4096, 32, None, 32_768),
    "qwen3": _USUAL | {"head_dim": 128},
    "qwen3_next": _QUARTER | {"head_dim": 256},
    "qwen3_vl": _QWEN3_VL | {"head_dim": 128},
    "qwen4_exp": {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "head_dim": 256},
}
