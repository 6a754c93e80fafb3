"""Stand-ins for what some of vLLM's models need, and its CUDA build lacks on a CPU."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.functional import conv1d, normalize, rms_norm, silu, softplus
from transformers.models.auto.video_processing_auto import AutoVideoProcessor
from transformers.models.gemma4 import Gemma4Processor, image_processing_pil_gemma4
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform


def for_dflash(monkeypatch):
    def norm(out, values, weight, eps):
        weight = weight[:, None, None] if weight.ndim == 2 else weight  # a row for each layer
        out.copy_(rms_norm(values, values.shape[-1:], eps=eps) * weight)

    def rotate(positions, query, key, head_size, cos_sin, neox):
        sizes = (head_size, cos_sin.shape[-1])
        query.copy_(RotaryEmbedding.forward_static(positions, query, key, *sizes, cos_sin, neox)[0])

    monkeypatch.setattr(_custom_ops, "rms_norm", norm)
    monkeypatch.setattr(_custom_ops, "rotary_embedding", rotate)


def for_gated_delta_nets(monkeypatch):
    """Their states lie in vLLM's pool, in pages of the size of attention's."""

    def core(mixed, b, a, out, name):
        context, name = get_forward_context(), getattr(name, "value", name)
        layer, batch = context.no_compile_layers[name], context.attn_metadata[name]
        windows, states = layer.kv_cache
        windows = windows if is_conv_state_dim_first() else windows.mT
        starts = batch.non_spec_query_start_loc.tolist()
        decays = (-layer.A_log.exp() * softplus(a + layer.dt_bias)).exp()
        for row, slot in enumerate(batch.non_spec_state_indices_tensor.tolist()):
            if batch.has_initial_state is not None and not batch.has_initial_state[row]:
                windows[slot] = states[slot] = 0
            inputs = torch.cat([windows[slot], mixed[starts[row] : starts[row + 1]].T], 1)
            windows[slot] = inputs[:, -windows.shape[2] :]
            filtered = silu(conv1d(inputs, layer.conv1d.weight, groups=len(inputs)))
            q, k, v = (part[0] for part in layer.rearrange_mixed_qkv(filtered.T))
            q, k, state = normalize(q, dim=2), normalize(k, dim=2), states[slot]
            for index, token in enumerate(range(starts[row], starts[row + 1])):
                state *= decays[token, :, None, None]
                error = v[index, :, :, None] - state @ k[index, :, :, None]
                state += b[token, :, None, None].sigmoid() * error * k[index, :, None]
                out[token] = (state @ q[index, :, :, None])[..., 0] * q.shape[2] ** -0.5

    gdn_attention.register_cpu_gdn_attention_ops()
    monkeypatch.setattr(torch.ops.vllm, "cpu_gdn_attention_core", core)


def for_mla(monkeypatch):
    """The CPU platform would turn off prefix caching and chunked prefill, for its own kernel."""
    platform = type(current_platform)
    update = platform.check_and_update_config

    def keep_settings(config):
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        update(config)
        scheduler.max_num_batched_tokens, cache.enable_prefix_caching = kept
        scheduler.enable_chunked_prefill = True

    monkeypatch.setattr(platform, "check_and_update_config", staticmethod(keep_settings))


def for_torchvision(monkeypatch):
    """vLLM's models import processors that need it. The one that runs uses PIL instead."""
    for family, kind in (("gemma3", "image"), ("qwen2_vl", "image"), ("qwen3_vl", "video")):
        name = f"transformers.models.{family}.{kind}_processing_{family}"
        monkeypatch.setitem(sys.modules, name, MagicMock(__spec__=None))


def for_gemma4_processor(monkeypatch):
    """Without torchvision, images go to the processor that uses PIL. Videos get no processor."""
    name = "transformers.models.gemma4.image_processing_gemma4"
    monkeypatch.setitem(sys.modules, name, image_processing_pil_gemma4)
    monkeypatch.setattr(AutoVideoProcessor, "from_pretrained", lambda *args, **kwargs: None)
    monkeypatch.setattr(Gemma4Processor, "check_argument_for_proper_class", lambda *args: None)
