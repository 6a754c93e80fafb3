"""Tiny models with random weights, each with features that attention must get right."""

import torch
import transformers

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
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 256,
            "tie_word_embeddings": True,
        },
    ),
    "alibi": ("bloom", {"tie_word_embeddings": True}),
}


def save_model(feature, folder):
    kind, settings = FEATURES[feature]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(2, 1)
    model.save_pretrained(folder)
    return str(folder)


def prompt_tree():
    """Five prompts. Four begin with the same two blocks, and two of those share a third."""
    root, branch = [*range(10, 45)], [*range(50, 66)]
    tails = [[*branch, 70, 71], [*branch, 72], [*range(80, 89)], [90]]
    return [*(root + tail for tail in tails), [*range(100, 107)]]
