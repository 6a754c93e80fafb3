"""Being installed changes nothing, and what cannot be done is refused by name."""

import subprocess
import sys

import pytest
import torch
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from kvgrove.integrations.vllm import register
from tests.vllm.engines import engine
from tests.vllm.models import save_model
from tests.vllm.worker import select_as_on_a_gpu

CUSTOM = AttentionBackendEnum.CUSTOM
LLAMA = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)


@pytest.fixture(autouse=True)
def plugins():
    load_general_plugins()


def test_the_entry_point_only_fills_in_custom():
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends
load_general_plugins()
print(*(backend.name for backend in backends if backend.is_overridden()))
print(*sorted(name for name in sys.modules if name.startswith("kvgrove")))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines[-2:] == ["CUSTOM", "kvgrove kvgrove.integrations kvgrove.integrations.vllm"]


def test_another_custom_backend_keeps_its_place():
    register_backend(CUSTOM, "theirs.Backend")
    try:
        register()
        assert CUSTOM.get_path() == "theirs.Backend"
    finally:
        CUSTOM.clear_override()
        register()


@pytest.mark.parametrize(
    "settings",
    [
        {"head_size": 256, "block_size": 528},
        {"kv_cache_dtype": "bfloat16", "use_batch_invariant": True},
        {"kv_cache_dtype": "fp8_e5m2", "use_per_head_quant_scales": True},
        {"has_sink": True, "has_sliding_window": True, "use_kv_connector": True},
    ],
    ids=str,
)
def test_accepted(settings):
    assert select_as_on_a_gpu(CUSTOM, LLAMA._replace(**settings)).endswith("KvgroveBackend")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"head_size": 512}, "head_size"),
        ({"block_size": 8}, "block_size"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "a float16 cache for a torch.bfloat16 model"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "partial multimodal token full attention"),
        ({"attn_type": "encoder_decoder"}, "attention type encoder_decoder"),
        ({"use_non_causal": True}, "non-causal attention"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
    ],
    ids=str,
)
def test_refused(settings, name):
    with pytest.raises(ValueError, match=f"^{name} not supported$"):
        select_as_on_a_gpu(CUSTOM, LLAMA._replace(**settings))


def test_an_alibi_model_does_not_start(tmp_path):
    model = save_model("alibi", tmp_path)
    with pytest.raises(ValueError, match="kvgrove does not support ALiBi"), engine(model):
        pass
