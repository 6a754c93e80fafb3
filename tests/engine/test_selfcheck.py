"""The check at load passes no model that packed rows would make wrong, in any dtype."""

from functools import partial

import pytest
import torch
import transformers
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

import kvgrove as kg
from tests.tiny import VOCAB, logprob_errors, sampled, tiny

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def at(indices):
    def hook(module, args, out):
        out = out.clone()
        out[:, indices] *= -1
        return out

    return hook


FAULTS = {
    "a running sum": lambda module, args, out: out.cumsum(1),
    "a shift by one token": lambda module, args, out: out + out.roll(1, 1) / 2,
    "the last token only": at(-1),
    "the first token only": at(0),
    "tokens late in the row": at(slice(1000, None)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_layer_that_depends_on_the_packed_row_is_refused(fault, dtype, place):
    model = tiny("llama").to(place, dtype)
    model.model.layers[0].mlp.register_forward_hook(FAULTS[fault])
    with pytest.raises(ValueError, match=r"logits are off by .* times its rounding"):
        kg.LLM(model)


def steer_after(token, model):
    seen = {}
    model.model.embed_tokens.register_forward_pre_hook(lambda m, args: seen.update(ids=args[0]))
    return lambda m, args, out: out + (seen["ids"] == token).cummax(1).values[..., None]


RARE_FAULTS = {
    "steps of one token": lambda _: lambda m, args, out: out + (out.shape[1] == 1),
    "one index": lambda _: at(slice(18, 19)),
    "what follows a special token": partial(steer_after, VOCAB - 5),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", RARE_FAULTS)
def test_so_is_a_hook_that_seldom_does(fault, dtype, place):
    model = tiny("llama").to(place, dtype)
    model.model.layers[0].mlp.register_forward_hook(RARE_FAULTS[fault](model))
    with pytest.raises(ValueError, match=r"logits are off by .* on model\.layers\.0\.mlp"):
        kg.LLM(model, max_num_batched_tokens=64)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "gemma4_text", "qwen3_vl"])
def test_a_hook_that_treats_all_tokens_alike_is_not(family, place):
    model = tiny(family).to(place)
    model.get_input_embeddings().register_forward_hook(lambda m, args, out: out + 0.1)
    llm = kg.LLM(model, num_blocks=4, max_num_batched_tokens=64)
    assert logprob_errors(model, llm.generate([1, 2], sampled(logprobs=5))).max() < 2e-4


@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float32, 3e-4), (torch.float16, 0.02), (torch.bfloat16, 0.15)]
)
def test_the_margin_is_the_models_own_rounding(dtype, share):
    model = tiny("llama").to(dtype)
    model.model.norm.register_forward_hook(lambda m, args, out: out + share * out.roll(1, 1))
    with pytest.raises(ValueError, match="logits are off by"):
        kg.LLM(model)


def test_what_differs_only_at_far_positions_is_refused():
    def by_the_longest_row(module, args, kwargs, out):
        return tuple(each * (1 + (kwargs["position_ids"].max() > 200)) for each in out)

    model = tiny("llama")
    model.model.rotary_emb.register_forward_hook(by_the_longest_row, with_kwargs=True)
    with pytest.raises(ValueError, match="logits are off by"):
        kg.LLM(model)
    assert kg.LLM(model, max_model_len=200).generate([1])


def sharper(module, q, *args, **kwargs):
    return eager_attention_forward(module, 2 * q, *args, **kwargs)


@pytest.mark.parametrize("name", ["sharper", "sharper_eager"])
def test_an_attention_function_of_the_callers_own_is_not_dropped(name):
    transformers.AttentionInterface.register(name, sharper)
    transformers.AttentionMaskInterface.register(name, eager_mask)
    model = tiny("llama")
    model.set_attn_implementation(name)
    with pytest.raises(ValueError, match="logits are off by"):
        kg.LLM(model)


@pytest.mark.parametrize("owner", ["transformers", "torch"])
def test_nor_is_one_that_takes_the_place_of_sdpa(owner, monkeypatch):
    (model := tiny("llama")).set_attn_implementation("sdpa")
    llm = kg.LLM(model, num_blocks=4, max_num_batched_tokens=64)
    if owner == "transformers":
        table, name = transformers.AttentionInterface._global_mapping, "sdpa"
    else:
        table, name = vars(torch.nn.functional), "scaled_dot_product_attention"
    old = table[name]
    monkeypatch.setitem(table, name, lambda a, b, *args, **kwargs: old(a, 2 * b, *args, **kwargs))
    with pytest.raises(ValueError, match="logits are off by"):
        llm.generate([1])


def test_banned_tokens_are_no_fault():
    model = tiny("llama")
    banned = torch.arange(1, model.config.vocab_size)
    model.lm_head.register_forward_hook(lambda m, args, out: out.index_fill(2, banned, -torch.inf))
    (result,) = kg.LLM(model).generate([1], kg.SamplingParams(max_tokens=3))
    assert result.outputs[0].token_ids == [0, 0, 0]


@pytest.mark.gpu
def test_tf32_is_no_fault(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert kg.LLM(tiny("llama").cuda(), num_blocks=4).generate([1])
