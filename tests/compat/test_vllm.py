import json
import random
import sys

import numpy as np
import pytest
import torch
import transformers

import kvgrove as kg
from kvgrove.compat.vllm import FlexibleArgumentParser, current_platform, get_config


def test_flags_take_dashes_or_underscores_and_values_stay_as_typed():
    parser = FlexibleArgumentParser()
    parser.add_argument("--model-name")
    parser.add_argument("--num_tokens", type=int, nargs="+")
    parser.add_argument("rest", nargs="*")
    got = parser.parse_args(["--num-tokens", "1", "2", "--model_name=a_b-c", "--", "--model_name"])
    assert vars(got) == {"model_name": "a_b-c", "num_tokens": [1, 2], "rest": ["--model_name"]}
    assert parser.parse_known_args(["--other_flag"])[1] == ["--other_flag"]


def test_seed_everything():
    def draws(seed):
        current_platform.seed_everything(seed)
        return random.random(), np.random.rand(), torch.rand(1).item()

    first = draws(7)
    assert draws(7) == first
    assert set(draws(None)).isdisjoint(first)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Qwen2-VL-2B", (1536, 12, 2, 32768)),
        ("Qwen2-VL-7B", (3584, 28, 4, 32768)),
        ("Qwen2-VL-72B", (8192, 64, 8, 32768)),
        ("Qwen2.5-VL-3B", (2048, 16, 2, 128000)),
        ("Qwen2.5-VL-7B", (3584, 28, 4, 128000)),
        ("Qwen2.5-VL-72B", (8192, 64, 8, 128000)),
    ],
)
def test_the_qwen_models_need_no_download(monkeypatch, name, sizes):
    monkeypatch.setitem(sys.modules, "transformers", None)
    c = get_config(f"Qwen/{name}-Instruct", trust_remote_code=True)
    assert (c.hidden_size, c.num_attention_heads, c.num_key_value_heads) == sizes[:3]
    assert (c.max_position_embeddings, c.rope_theta) == (sizes[3], 1e6)
    older = kg.get_rope(128, 128, c.max_position_embeddings, c.rope_theta, True, c.rope_scaling)
    newer = kg.get_rope(128, c.max_position_embeddings, True, c.rope_parameters)
    for rope in (older, newer, kg.rope_from_config(c)):
        assert rope.mrope_section == [16, 24, 24]


def test_a_saved_config_is_flattened(tmp_path):
    text = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    transformers.Qwen2_5_VLConfig(text_config=text | {"rope_theta": 5.0}).save_pretrained(tmp_path)
    config = get_config(tmp_path)
    assert (config.hidden_size, config.num_key_value_heads, config.rope_theta) == (256, 1, 5.0)
    assert config.rope_scaling["mrope_section"] == [16, 24, 24]


def test_a_folder_runs_its_own_code_only_when_trusted(tmp_path, monkeypatch):
    raw = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 9}
    (tmp_path / "config.json").write_text(json.dumps(raw | {"auto_map": {"AutoConfig": "own.Own"}}))
    loaded = raw | {"hidden_size": 128}
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda *args, **kwargs: loaded)
    config = get_config(tmp_path)
    assert (config.hidden_size, config.num_key_value_heads, config.rope_scaling) == (64, 4, None)
    assert get_config(tmp_path, trust_remote_code=True).hidden_size == 128


def test_a_name_that_cannot_be_found(monkeypatch):
    def absent(name, trust_remote_code):
        raise OSError("no such\nmodel")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", absent)
    with pytest.raises(ValueError, match="cannot read the config of some/model: no such model"):
        get_config("some/model")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r'needs transformers: pip install "\.\[models]"'):
        get_config("some/model")


@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma3n_text", "llama", "mistral", "qwen2"])
def test_sizes_that_a_text_config_leaves_to_its_family(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"model_type": model_type}}))
    got = get_config(tmp_path).get_text_config()
    expected = transformers.AutoConfig.for_model(model_type)
    heads = ("num_attention_heads", "num_key_value_heads")
    for key in ("hidden_size", "max_position_embeddings", *heads):
        assert getattr(got, key) == getattr(expected, key)


def test_a_missing_folder_is_not_looked_up_as_a_name(tmp_path):
    for path in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with pytest.raises(ValueError, match="no such file or folder"):
            get_config(path)
