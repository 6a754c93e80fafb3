import copy
import json
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers

import kvgrove as kg
from tests.cache.layouts import random
from tests.rope.reference import cos_sin, frequencies, spectrum

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 1024}
ORIGINAL = {"original_max_position_embeddings": 256}
YARN = {"type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {
    "short_factor": [1 + i / 8 for i in range(8)],
    "long_factor": [1.0 + i for i in range(8)],
}
MROPE = {"type": "mrope", "mrope_section": [4, 2, 2]}

# A model type, its rotary module in transformers, and its config.json as version 4 wrote it.
CHECKPOINTS = [
    ("llama", "Llama", {}),
    ("llama", "Llama", {"rope_theta": 5e5, "head_dim": 32, "rope_scaling": LLAMA3 | ORIGINAL}),
    ("llama", "Llama", {"rope_scaling": {"type": "linear", "factor": 3}}),
    ("llama", "Llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ("qwen2", "Qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}),
    ("qwen2", "Qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
    ("qwen2", "Qwen2", {"rope_scaling": YARN | {"attention_factor": 0.9, "truncate": False}}),
    ("qwen2", "Qwen2", {"rope_scaling": YARN | {"mscale": 0.7, "beta_fast": 8, "beta_slow": 2}}),
    ("qwen2", "Qwen2", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}}),
    ("qwen3", "Qwen3", {"rope_theta": 1e6}),
    ("phi3", "Phi3", {"rope_scaling": {"type": "longrope", **FACTORS}, **ORIGINAL}),
    ("phi3", "Phi3", {"rope_scaling": {"type": "su", **FACTORS, **ORIGINAL}, **ORIGINAL}),
    ("phi3", "Phi3", {"rope_scaling": {"type": "yarn", **FACTORS}, **ORIGINAL}),
    ("phi", "Phi", {}),
    ("gpt_neox", "GPTNeoX", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    ("cohere", "Cohere", {"rope_theta": 8e6}),
    ("glm4", "Glm4", {}),
    ("qwen2_vl_text", "Qwen2VL", {"rope_scaling": MROPE}),
    ("qwen2_5_vl_text", "Qwen2_5_VL", {"rope_scaling": MROPE | YARN}),
    ("qwen3_vl_text", "Qwen3VLText", {"rope_theta": 5e6}),
    ("glm4v_text", "Glm4vText", {"rope_theta": 1e4, "head_dim": 128, "partial_rotary_factor": 0.5}),
]


def their_module(model_type, prefix, config):
    folder = model_type.removesuffix("_text")
    modeling = import_module(f"transformers.models.{folder}.modeling_{folder}")
    return getattr(modeling, f"{prefix}RotaryEmbedding")(config)


def assert_same_waves(rope, theirs, positions, *layer_type):
    """The frequencies may differ in float32's last bits, which position 3,000 magnifies."""
    waves = theirs(torch.zeros(1), positions[..., None, :], *layer_type)
    for got, wave in zip(cos_sin(rope, positions), waves, strict=True):
        halves = wave[0].chunk(2, -1)  # each value comes twice: in both halves, or side by side
        expected = halves[0] if torch.equal(*halves) else wave[0, :, ::2]
        torch.testing.assert_close(got, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("model_type", "prefix", "keys"), CHECKPOINTS)
def test_against_transformers_in_both_spellings(model_type, prefix, keys):
    raw = {"model_type": model_type, **SIZES, **keys}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(raw))
    for spelling in (raw, config, json.loads(config.to_json_string())):
        for longest, max_model_len in ((255, None), (255, 256), (256, 257), (3000, 3001)):
            rope = kg.rope_from_config(spelling, max_model_len=max_model_len)
            assert rope.is_neox_style == (model_type not in ("cohere", "glm4", "glm4v_text"))
            positions = torch.tensor([[0, 7, longest], [3, 100, 9], [200, 1, 50]])
            positions = positions if "vl" in model_type or "4v" in model_type else positions[0]
            assert_same_waves(rope, their_module(model_type, prefix, config), positions)


@pytest.mark.parametrize(
    ("model_type", "prefix", "keys"),
    [
        ("gemma3_text", "Gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma3_text", "Gemma3", {"rope_theta": 5e5, "rope_local_base_freq": 100.0}),
        ("olmo3", "Olmo3", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "yarn", **YARN}}),
    ],
)
def test_layer_types_that_rotate_differently(model_type, prefix, keys):
    raw = {"model_type": model_type, **SIZES, **keys}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(raw))
    theirs = their_module(model_type, prefix, config)
    for spelling in (raw, config):
        for layer_type in ("full_attention", "sliding_attention"):
            rope = kg.rope_from_config(spelling, layer_type=layer_type)
            assert_same_waves(rope, theirs, torch.tensor([1, 900]), layer_type)
        for layer_type in (None, "other"):
            with pytest.raises(ValueError, match="layer_type must be one of"):
                kg.rope_from_config(spelling, layer_type=layer_type)


@pytest.mark.parametrize("interleave", [True, False])
def test_deepseek_gives_the_scores_that_transformers_gives(interleave):
    scaling = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
    config = transformers.DeepseekV3Config(rope_scaling=scaling, rope_interleave=interleave)
    theirs = their_module("deepseek_v3", "DeepseekV3", config)
    modeling = sys.modules[type(theirs).__module__]
    apply = getattr(modeling, "apply_rotary_pos_emb" + "_interleave" * interleave)
    (q, k), positions = random(2, 5, 64, dtype=torch.float32), torch.arange(5) * 9
    their_q, their_k = apply(q[None, None], k[None, None], *theirs(q, positions[None]))
    q, k = kg.rope_from_config(config)(positions, q, k)
    torch.testing.assert_close(q @ k.T, (their_q @ their_k.mT)[0, 0], rtol=0, atol=1e-4)


recent = pytest.mark.skipif(
    "hy_v4_vl_text" not in transformers.CONFIG_MAPPING,
    reason="this transformers lacks the model or the function to compare with",
)


@pytest.mark.parametrize(
    ("model_type", "prefix", "suffix", "layer_type"),
    [
        pytest.param("ergo", "Ergo", "", ["sliding_attention"], marks=recent),
        pytest.param("hy_v4", "HYV4", "_interleave", [], marks=recent),
        pytest.param("hy_v4_vl_text", "HYV4VL", "_interleave", [], marks=recent),
        ("minicpm3", "MiniCPM3", "", []),
    ],
)
def test_the_pairing_gives_the_scores_that_transformers_gives(
    model_type, prefix, suffix, layer_type
):
    config = transformers.AutoConfig.for_model(model_type)
    theirs = their_module(model_type, prefix, config)
    apply = getattr(sys.modules[type(theirs).__module__], "apply_rotary_pos_emb" + suffix)
    rope = kg.rope_from_config(config, layer_type=next(iter(layer_type), None))
    q, k = random(2, 5, rope.head_size, dtype=torch.float32)
    positions = torch.arange(15).view(3, 5) if "vl" in model_type else torch.arange(5) * 9
    waves = theirs(q, positions[..., None, :], *layer_type)
    their_q, their_k = apply(q[None, None], k[None, None], *waves)
    q, k = rope(positions, q, k)
    torch.testing.assert_close(q @ k.T, (their_q @ their_k.mT)[0, 0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "llama4_text", "gpt_oss"])
def test_a_head_size_that_a_checkpoint_leaves_to_its_family(model_type):
    raw = {"model_type": model_type, **SIZES, "rope_theta": 1e4}
    saved = transformers.AutoConfig.for_model(**raw)
    assert repr(kg.rope_from_config(raw)) == repr(kg.rope_from_config(saved))


def test_a_file_a_folder_and_gptj_names(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"model_type": "gptj", "n_embd": 64, "n_head": 2, "rotary_dim": 8}')
    for where in (path, str(path), tmp_path):
        rope = kg.rope_from_config(where)
        assert (rope.head_size, rope.rotary_dim, rope.is_neox_style) == (32, 8, False)
    assert kg.rope_from_config(path, is_neox_style=True).is_neox_style
    path.write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not JSON"):
        kg.rope_from_config(path)


@pytest.mark.parametrize("make", [dict, SimpleNamespace])
@pytest.mark.parametrize("where", ["outer", "inner"])
def test_an_override_keeps_the_base_and_the_sections(make, where):
    inner = {**SIZES, "rope_parameters": {"rope_theta": 1e6, "rope_type": "default", **MROPE}}
    outer = {"hidden_size": 2048, "vision_config": {"rope_theta": 100}}
    (outer if where == "outer" else inner)["rope_scaling"] = YARN
    rope = kg.rope_from_config(make(text_config=make(**inner), **outer))
    got, amplitude = spectrum(rope)
    assert rope.mrope_section == [4, 2, 2]
    assert got[-1] == pytest.approx(frequencies(16, 1e6)[-1] / 4)
    assert amplitude == pytest.approx(1.1386, abs=1e-4)


def test_overrides_on_a_transformers_config():
    config = transformers.Qwen2VLConfig(text_config={**SIZES, "rope_scaling": dict(MROPE)})
    config.rope_parameters = dict(YARN)
    assert spectrum(kg.rope_from_config(config))[1] == pytest.approx(1.1386, abs=1e-4)
    config.text_config.rope_parameters = dict(YARN)
    with pytest.raises(ValueError, match="needs rope_theta"):
        kg.rope_from_config(config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_ratio": 500}, "rope_ratio=500, which may change the rotation"),
        ({"use_dynamic_ntk": True}, "use_dynamic_ntk=True"),
        ({"alibi": True}, "alibi=True"),
        ({"qk_rope_head_dim": 8, "mla_use_nope": True}, "mla_use_nope=True"),
        ({"rope_theta": float("nan")}, "rope_theta must be finite"),
        ({"position_embedding_type": "absolute"}, "position_embedding_type='absolute'"),
        ({"model_type": "nanochat"}, "rotation that is not supported"),
        ({"model_type": "gpt2"}, "needs rope_theta"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "cannot honour llama_4"),
        ({"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "rope_theta is given twice"),
        ({"rope_theta": 5, "text_config": {**SIZES, "rope_theta": 6}}, "rope_theta is given twice"),
        ({"rope_scaling": LLAMA3, "max_position_embeddings": None}, "needs max_position_embed"),
        ({"hidden_size": None}, "needs head_dim, or hidden_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        kg.rope_from_config(SIZES | keys)
