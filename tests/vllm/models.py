"""Tiny models with random weights, each with features that attention must get right."""

import torch
import transformers
from safetensors.torch import save_file

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,  # at the default, attention is so even that faults would not show
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 64,
    "first_k_dense_replace": 2,
}
FEATURES = {
    "plain": ("qwen3", {}),
    "soft-cap": (
        "gemma2",
        {
            **WINDOWED,
            "attn_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 16,
            "tie_word_embeddings": True,
        },
    ),
    "sinks": ("granite_swa", {**WINDOWED, "attention_multiplier": 0.2}),
    "chunks": (
        "llama4_text",
        {
            "attention_chunk_size": 16,
            "no_rope_layers": [1, 0],
            "moe_layers": [],
            "interleave_moe_layer_step": 3,
            "intermediate_size_mlp": 64,
        },
    ),
    "shared-kv": (
        "gemma4_text",
        {
            **WINDOWED,
            "layer_types": WINDOWED["layer_types"] * 2,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 256,
            "tie_word_embeddings": True,
        },
    ),
    "mla": ("deepseek_v3", LATENT),
    "glm-mla": (  # GLM-4.7-Flash's heads. Its own class needs experts, which no CPU op here runs.
        "deepseek_v2",
        {**LATENT, "num_attention_heads": 20, "num_key_value_heads": 20, "hidden_size": 160},
    ),
    "hybrid": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "mrope_section": [4, 2, 2],
            },
        },
    ),
    "alibi": ("bloom", {"tie_word_embeddings": True}),
}


def save_model(feature, folder, dtype=torch.float32, **changes):
    kind, settings = FEATURES[feature]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(2, 1)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def save_dflash(folder, window):
    """A drafter for the plain model, of one layer whose queries all see each other."""
    settings = {"mask_token_id": 3, "target_layer_ids": [0], "use_swa": True}
    sizes = SIZES | {"num_hidden_layers": 1}
    config = transformers.Qwen3Config(**sizes, dflash_config=settings | {"swa_window_size": window})
    torch.manual_seed(1)
    weights, width = transformers.Qwen3Model(config).state_dict(), config.hidden_size
    del weights["embed_tokens.weight"]
    weights |= {"fc.weight": torch.eye(width), "hidden_norm.weight": torch.ones(width)}
    config.architectures = ["DFlashDraftModel"]
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return str(folder)


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        rounded = (part.to(torch.float8_e4m3fn).to(part.dtype) for part in (keys, values))
        return super().update(*rounded, *args, **kwargs)


def prompt_tree():
    """Five prompts. Four begin with the same two blocks, and two of those share a third."""
    root, branch = [*range(10, 45)], [*range(50, 66)]
    tails = [[*branch, 70, 71], [*branch, 72], [*range(80, 89)], [90]]
    return [*(root + tail for tail in tails), [*range(100, 107)]]
