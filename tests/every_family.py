"""Every decoder that transformers can build tiny is right or refused: `make test-families`.

It takes minutes, so run it when transformers or the check at load changes. With `-rs`, the reasons
for skipping list the families that are refused, and those that cannot be built this way.
"""

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

import kvgrove as kg
from tests.tiny import VOCAB, logprob_errors, random_tokens, sampled, stir
from tests.training import batches

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
FAMILIES = sorted({*CAUSAL, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
COMMON = random_tokens(70)
PROMPTS = [COMMON + random_tokens(5, 1), COMMON + random_tokens(11, 2), [7]]
MOST_WEIGHTS = 40e6
NEVER_REFUSED = {
    *("llama", "mistral", "qwen3", "gemma3_text", "gemma3n_text", "gemma4_text", "gpt_oss"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "qwen3_vl"),
}

SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size n_embd d_model dim embed_dim word_embed_proj_dim embedding_size emb_dim "
    "out_hidden_size input_embedding_size output_embedding_size projection_dim",
    48: "intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim ffn_hidden_size dff "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size dense_intermediate_size expert_ffn_hidden_size",
    32: "kv_lora_rank q_lora_rank qk_head_dim",
    16: "head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_channels "
    "linear_key_head_dim linear_value_head_dim "
    "swa_head_dim rotary_dim hidden_size_per_layer_input sliding_window attention_chunk_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "linear_num_key_heads linear_num_value_heads "
    "swa_num_attention_heads num_hidden_layers n_layer n_layers num_layers decoder_layers depth",
    2: "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads "
    "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


UNSET = [
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
]
SECTIONS = (None, [2, 3, 3], [2, 1, 1])  # for M-RoPE, which not every config lists


def shrunk(settings, sections):
    """A config's dict with small sizes. Of its layers, four of the first and last are kept."""
    depth, small = settings.get("num_hidden_layers") or settings.get("num_layers") or 4, {}
    kept = [0, depth - 1, depth - 2, depth - 1]
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            own = {int(layer): each for layer, each in value.items()}
            value = {new: shrunk(own[old], None) for new, old in enumerate(kept) if old in own}
        elif isinstance(value, dict) and name != "id2label":
            value = shrunk(value, sections)
        elif isinstance(value, list) and len(value) == depth and name != "mrope_section":
            value = [SMALL.get(name, value[layer]) for layer in kept]
        elif name in SMALL and (value or name in UNSET) and type(value) in (int, type(None)):
            value = SMALL[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCAB:
            value = VOCAB - 1
        small[name] = 0.1 if name in ("initializer_range", "init_std") else value
    if small.get("kv_lora_rank"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if sections and "rope_type" in small:
        small["mrope_section"] = sections
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def build(family, sections):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind.from_dict(shrunk(kind().to_dict(), sections))
    auto = "AutoModelForCausalLM" if family in CAUSAL else "AutoModelForImageTextToText"
    loader = getattr(transformers, auto)
    with torch.device("meta"):
        if (size := loader.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = stir(loader.from_config(config, attn_implementation="eager").eval())
    if not model(torch.tensor([COMMON]), use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def build_or_skip(family):
    errors = []
    for sections in SECTIONS:
        try:
            return build(family, sections)
        except Exception as error:
            errors.append(" ".join(str(error).split()))
    pytest.skip(f"cannot build {family} tiny: {errors[0]:.200}")


def generate(model):
    """The results, or why the model is refused."""
    try:
        llm = kg.LLM(model, num_blocks=32, max_num_batched_tokens=48, max_num_seqs=8)
    except ValueError as error:
        if not str(error).startswith("cannot run"):
            raise
        return str(error)
    return llm.generate(PROMPTS, sampled(n=2, logprobs=20))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_is_right_or_refused(family):
    model = build_or_skip(family)
    single = generate(model)
    if not isinstance(single, str):
        assert logprob_errors(model, single).max() < 5e-4
    half = generate(model.bfloat16())
    if family in NEVER_REFUSED:
        assert [each for each in (single, half) if isinstance(each, str)] == []
    if isinstance(single, str):
        assert isinstance(half, str), f"bfloat16 hides this: {single}"
        pytest.skip(f"{family} is refused: {single:.200}")
    if isinstance(half, str):
        pytest.skip(f"{family} is refused in bfloat16 only: {half:.200}")
    tokens = torch.tensor([PROMPTS[0]])
    rounded, ours = model(tokens, use_cache=False).logits, logprob_errors(model, half)
    exact = model.float()(tokens, use_cache=False).logits.log_softmax(2)
    rounding = (rounded.float().log_softmax(2) - exact).abs().amax(2)
    assert ours.median() < 3 * rounding.median()


@pytest.mark.parametrize("family", FAMILIES)
def test_its_gradients_are_right_or_it_is_refused(family):
    model = build_or_skip(family)
    try:
        kg.share_prefixes(model).remove()
    except ValueError as error:
        if family in NEVER_REFUSED or not str(error).startswith("cannot run"):
            raise
        pytest.skip(f"{family} is refused for training: {error!s:.200}")
    expected = batches.outcome(model, batches.logits_alone(model))
    with kg.share_prefixes(model) as handle:
        got = batches.outcome(model, batches.logits_of(model, batches.padded(side="both")))
        batches.logits_of(model.train(), batches.padded())  # dropout must be noticed in time
    batches.assert_same(got, expected, 5e-4)
    assert handle.stats.fallbacks.keys() <= {"attention has dropout"}
    assert handle.stats.computed_tokens <= batches.DISTINCT + batches.TOKENS
