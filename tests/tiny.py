"""Tiny models with random weights, and what transformers itself makes of them."""

from inspect import signature

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import kvgrove as kg

VOCAB = 320
END, IMAGE, VIDEO, VISION_START = range(256, 260)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<vision><image>' }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

_USUAL = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = _EXPERTS | {
    **{"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 20},
    **{"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1},
    "first_k_dense_replace": 1,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 32}
_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 2}
_DELTA = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12, "num_hidden_layers": 3},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_SPARSE = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}

HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SPARSE,
    "qwen3_next": _DELTA | _SPARSE,
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    | {"conv_bias": True},
}
SHARED_KV = {
    **{"num_hidden_layers": 6, "num_kv_shared_layers": 2, "sliding_window": 8, "head_dim": 16},
    **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
    "layer_types": ["sliding_attention"] * 3 + ["full_attention", *_MIXED["layer_types"]],
}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3 | _SHORT},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": _EXPERTS | {"head_dim": 16, "num_experts": 4},
    "mistral": {"sliding_window": 8},
    "gemma2": _MIXED | {"head_dim": 16, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gemma3_text": _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 9},
    "gemma3n_text": _MIXED
    | {"head_dim": 16, "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
    | {"num_kv_shared_layers": 0, "laurel_rank": 4, "activation_sparsity_pattern": [0.0, 0.0]},
    "gemma4_text": SHARED_KV | {"global_head_dim": 32},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 24, "rope_parameters": _YARN | _SHORT},
    "qwen2_vl": _TOWER | {"embed_dim": 32, "hidden_size": 64},
    "qwen2_5_vl": _TOWER | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64},
}
_QWEN3_TOWER = FAMILIES["qwen2_5_vl"] | {"depth": 3, "num_position_embeddings": 16}
_TOWERS = {  # with the text model's settings
    "qwen2_vl": (FAMILIES["qwen2_vl"], {}),
    "qwen2_5_vl": (FAMILIES["qwen2_5_vl"], {}),
    "qwen3_vl": (_QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}, FAMILIES["qwen3"]),
    "qwen3_vl_moe": (_QWEN3_TOWER | {"deepstack_visual_indexes": [1]}, FAMILIES["qwen3_moe"]),
    "qwen3_5": (_QWEN3_TOWER, HYBRIDS["qwen3_5_text"] | {"head_dim": 64}),
    "qwen3_5_moe": (_QWEN3_TOWER, HYBRIDS["qwen3_5_moe_text"] | {"head_dim": 64}),
}


def tiny(family, **changes):
    torch.manual_seed(0)
    settings, loader = (FAMILIES | HYBRIDS).get(family, {}), transformers.AutoModelForCausalLM
    if family in _TOWERS:
        tower, text = _TOWERS[family]
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        settings = {
            "text_config": _USUAL | text | {"rope_parameters": rope},
            "vision_config": tower | {"initializer_range": 0.1},
            **{"image_token_id": IMAGE, "video_token_id": VIDEO},
            **{"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_START},
        }
        loader = transformers.AutoModelForImageTextToText
    elif family == "gemma3":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        settings = {
            "text_config": _USUAL | FAMILIES["gemma3_text"],
            "vision_config": tower | {"num_attention_heads": 2},
        }
    else:
        settings = _USUAL | settings
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    return stir(loader.from_config(config, attn_implementation="eager").eval())


def tiny_if_supported(family, **changes):
    """Some versions of transformers give LFM2's convolution no keywords, so it is refused."""
    model = tiny(family, **changes)
    if (
        family == "lfm2"
        and "kwargs" not in signature(model.model.layers[0].conv.forward).parameters
    ):
        with pytest.raises(ValueError, match=r"Lfm2ForCausalLM: .*conv do not pass extra"):
            kg.LLM(model)
        pytest.skip("this transformers cannot run LFM2 on packed rows")
    return model


def stir(model):
    """Norms, biases, gates and adapters start as ones and zeros, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # and a state would fade within a token or two
            weight.data.fill_(-1.5)
        if weight.ndim == 1 or not weight.any():
            weight.data += 0.2 * torch.randn_like(weight)
    return model


class TokenShift(torch.nn.Module):
    """It mixes tokens, but does nothing until its gate has been trained."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * torch.nn.functional.pad(x, (0, 0, 1, -1))


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<end>", "<image>", "<video>", "<vision>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    )


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def sampled(**changes):
    return kg.SamplingParams(**{"max_tokens": 8, "seed": 0, "ignore_eos": True} | changes)


def token_ids(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def count_tokens(llm):
    """A list that gets the number of tokens in each of the model's steps."""
    counts, embed = [], llm._engine.model._module.model.embed_tokens
    embed.register_forward_hook(lambda module, args, out: counts.append(out.shape[1]))
    return counts


def holds_nothing(llm):
    cache = llm._engine.blocks
    tiers = (cache._store.device, cache._pool.device)
    return (
        cache.num_free_blocks == cache.num_blocks
        and all(tier.num_free == tier.num_blocks for tier in tiers)
        and (not cache.states or cache.states.num_free == cache.states.size)
    )


@torch.no_grad()
def own_logits(model, tokens):
    """[tokens, vocabulary], on the CPU."""
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].cpu()


@torch.no_grad()
def logprob_errors(model, results, **inputs):
    """For each generated token, the largest error among the log-probabilities it came with."""
    errors = []
    for result in results:
        for output in result.outputs:
            tokens = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
            extra = dict(inputs)
            if inputs:
                extra["mm_token_type_ids"] = (tokens == IMAGE).int()
            extra = {name: value.to(model.device) for name, value in extra.items()}
            logits = model(tokens.to(model.device), use_cache=False, **extra).logits[0]
            rows = logits[-len(output.token_ids) :].float().log_softmax(1).tolist()
            for row, listed in zip(rows, output.logprobs, strict=True):
                errors.append(max(abs(row[token] - got.logprob) for token, got in listed.items()))
    return torch.tensor(errors)
