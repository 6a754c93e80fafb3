import sys
from types import SimpleNamespace

import pytest
import torch

from kvgrove.integrations import vllm as plugin
from kvgrove.integrations.vllm.layer import AttentionLayer

OUT = torch.ones(3, 4, 32)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"alibi_slopes": [0.5] * 4}, "ALiBi"),
        ({"attn_type": "encoder_only"}, "encoder_only attention"),
        ({"kv_cache_dtype": "nvfp4"}, "the cache dtype nvfp4"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_a_layer_that_would_come_out_wrong_is_refused(options, name):
    with pytest.raises(ValueError, match=f"kvgrove does not support {name}; use --"):
        AttentionLayer(4, 32, 1.0, **options)


def test_quantized_output_is_refused():
    with pytest.raises(ValueError, match="does not support fused output quantization"):
        AttentionLayer(4, 32, 1.0).forward(None, OUT, None, None, OUT, None, OUT, torch.ones(1))


def test_without_a_cache_the_output_is_zero():
    out = OUT.clone()
    AttentionLayer(4, 32, 1.0).forward(None, OUT, OUT, OUT, torch.tensor([]), None, out)
    assert not out.any()


@pytest.mark.parametrize(
    ("version", "cause"), [("0.34.2", "it is too old"), ("0.99.0", "No module named 'vllm")]
)
def test_a_vllm_that_it_cannot_run_in_is_refused_only_when_selected(version, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    message = rf"tested with vLLM 0\.35 to 0\.36, and cannot run in {version}: {cause}"
    with pytest.warns(UserWarning, match=message):
        plugin.register()
    with pytest.raises(ImportError, match=message):
        plugin.KvgroveBackend  # noqa: B018
