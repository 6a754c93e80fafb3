import pytest
import torch

import kvgrove as kg
from tests.tiny import FAMILIES, VOCAB, logprob_errors, random_tokens, sampled, tiny

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COMMON = random_tokens(37)
PROMPTS = [COMMON + random_tokens(5, 1), COMMON + random_tokens(11, 2), [7]]
LLAMA4 = {
    **{"num_local_experts": 2, "intermediate_size_mlp": 8, "attention_chunk_size": 8192},
    **{"no_rope_layers": [1, 0], "layer_types": ["full_attention"] * 2},
}


def errors_of(model, prompts=PROMPTS, **params):
    llm = kg.LLM(model, num_blocks=32, max_num_batched_tokens=24, max_num_seqs=8)
    for tensor in llm._engine.runner.cache.tensors:
        tensor.fill_(torch.nan)
    results = llm.generate(prompts, sampled(**{"n": 2, "logprobs": VOCAB} | params))
    return logprob_errors(model, results)


@pytest.mark.filterwarnings("ignore:this model waits")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_logits_match_transformers(family, place):
    assert errors_of(tiny(family).to(place)).max() < 2e-4


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gemma3n_text"])
def test_logits_are_close_in_bfloat16(family, place):
    assert errors_of(tiny(family).to(place, torch.bfloat16)).median() < 0.1


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_logits_match_on_each_backend(family, device):
    model = tiny(family, num_hidden_layers=1).to(device)
    assert errors_of(model, [random_tokens(18)], max_tokens=2).max() < 2e-4


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_deepseek_caches_only_latents(family):
    cache = kg.LLM(tiny(family), num_blocks=4)._engine.runner.cache
    assert [tensor[0, 0].numel() for tensor in cache.tensors] == [32, 32, 16, 16]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 8}, "chunked_attention"),
        ("llama4_text", LLAMA4 | {"floor_scale": 32}, "positions from the tokens' order"),
        ("llama4_text", LLAMA4, "positions from the tokens' order"),
        ("phimoe", {"sliding_window": 100, "num_local_experts": 2}, "window of 100"),
        ("mamba2", {"num_heads": 8, "head_dim": 16}, r"Mamba2Mixer\) are no gated delta rule"),
        ("jamba", {"attn_layer_offset": 1, "num_experts": 1}, "JambaMambaMixer"),
        ("bloom", {}, "does not let its attention be replaced"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(family, changes, reason):
    with pytest.raises(ValueError, match=f"cannot run .*{reason}"):
        kg.LLM(tiny(family, **changes))


def test_longrope_stops_where_its_frequencies_change():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", **factors}
    model = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=50)
    assert errors_of(model).max() < 2e-4
    with pytest.raises(ValueError, match="max_model_len must be between 2 and 50"):
        kg.LLM(model, max_model_len=51)


def test_a_model_in_training_is_left_as_it_was():
    model, tokens = tiny("gpt2").train(), torch.tensor([COMMON])
    (result,) = kg.LLM(model, num_blocks=4).generate(COMMON, sampled(logprobs=5))
    assert all(module.training for module in model.modules())
    assert model.config._attn_implementation == "eager"
    model(tokens, labels=tokens).loss.backward()
    assert logprob_errors(model.eval(), [result]).max() < 2e-4
