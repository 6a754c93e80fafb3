import sys
from types import SimpleNamespace

import pytest
import torch

from kvgrove.integrations import vllm as plugin
from kvgrove.integrations.vllm.layer import AttentionLayer
from kvgrove.integrations.vllm.planning import StepPlanner

OUT = torch.ones(3, 4, 32)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"alibi_slopes": [0.5] * 4}, "ALiBi"),
        ({"attn_type": "encoder_only"}, "encoder_only attention"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_a_layer_that_would_come_out_wrong_is_refused(options, name):
    with pytest.raises(ValueError, match=f"kvgrove does not support {name};"):
        AttentionLayer(4, 32, 1.0, **options)


@pytest.mark.parametrize("causal", [False, torch.tensor([True, False])])
def test_a_batch_that_is_not_causal_is_refused(causal):
    planner = StepPlanner([AttentionLayer(4, 32, 1.0)], max_rows=2, max_seq_len=16, block_size=16)
    with pytest.raises(ValueError, match="does not support non-causal attention"):
        planner.plan(SimpleNamespace(causal=causal))


def test_quantized_output_is_refused():
    with pytest.raises(ValueError, match="does not support fused output quantization"):
        AttentionLayer(4, 32, 1.0).forward(None, OUT, None, None, OUT, None, OUT, torch.ones(1))


def test_without_a_cache_the_output_is_zero():
    out = OUT.clone()
    AttentionLayer(4, 32, 1.0).forward(None, OUT, OUT, OUT, torch.tensor([]), None, out)
    assert not out.any()


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0", "0.350.0", "dev"])
def test_another_version_of_vllm_is_refused_only_when_selected(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    message = rf"needs vLLM 0\.35, got {version}"
    with pytest.warns(UserWarning, match=message):  # this one has no registry
        plugin.register()
    with pytest.raises(ImportError, match=message):
        plugin.KvgroveBackend  # noqa: B018
