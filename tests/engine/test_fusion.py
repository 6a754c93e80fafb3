"""The fused ops on each backend against float64, and the models that use them."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import linear, silu, softplus

import kvgrove as kg
from kvgrove.engine.fusion import forwards, ops
from tests.offline import compile_launches
from tests.tiny import VOCAB, logprob_errors, own_logits, random_tokens, sampled, tiny

HALVES = [torch.float16, torch.bfloat16]


def assert_rounded(got, exact, ulps=1):
    assert (got - exact).abs().max() <= ulps * torch.finfo(got.dtype).eps * exact.abs().max()


def linears_of(width, sizes, bias, device, dtype):
    torch.manual_seed(0)
    return [nn.Linear(width, size, bias).to(device, dtype).requires_grad_(False) for size in sizes]


def fused_in(llm):
    found = (each for each in llm._engine.model._module.modules() if "forward" in vars(each))
    return {re.sub("Qwen(2|3_5|3Next)(Moe)?", "", type(each).__name__) for each in found}


def exactly(module, x):
    return linear(x.double(), *(each.double() for each in module.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    ("shape", "offset", "extra"),
    [((1, 3, 2560), 0, "residual"), ((37, 96), 0, "gate"), ((1, 5, 2, 24), 1, None)],
)
def test_rms_norm(device, dtype, shape, offset, extra):
    torch.manual_seed(0)
    x, other = torch.randn(2, *shape).to(device, dtype)
    weight = torch.randn(shape[-1]).to(device, dtype)
    total = x + other if extra == "residual" else x.clone()
    exact = torch.rms_norm(total.double(), shape[-1:], offset + weight.double(), 0.1)
    got = ops.rms_norm(x, weight, 0.1, offset, **{extra: other} if extra else {})
    assert_rounded(got, exact * silu(other.double()) if extra == "gate" else exact, 4)
    assert torch.equal(x, total)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "bias"), [(1, False), (16, True), (27, False), (65, True), (129, False)]
)
def test_projections(device, dtype, rows, bias):
    q, k, v, gate = linears_of(328, [128, 64, 192, 128], bias, device, dtype)
    x = torch.randn(1, rows, 328).to(device, dtype)
    assert ops.are_joinable([q, k, v])
    for linears in ((q, k, v), (v, k)):
        for module, got in zip(linears, ops.Projections(*linears)(x), strict=True):
            assert_rounded(got, exactly(module, x))
    swiglu = ops.swiglu_of(SimpleNamespace(gate_proj=gate, up_proj=q))
    assert_rounded(swiglu(x), silu(exactly(gate, x)) * exactly(q, x), 2)


def delta_net_of(width, heads, device, dtype):
    a, b = linears_of(width, [heads, heads], False, device, dtype)
    rate, bias = torch.randn(heads).to(device, dtype), torch.linspace(-30, 90, heads).to(device)
    return SimpleNamespace(in_proj_a=a, in_proj_b=b, A_log=rate, dt_bias=bias, num_v_heads=heads)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_the_gates_of_a_delta_rule(device, dtype, rows):
    net, x = delta_net_of(200, 32, device, dtype), torch.randn(1, rows, 200).to(device, dtype)
    g, beta = ops.DeltaGates(net)(x)
    exact = -net.A_log.double().exp() * softplus(exactly(net.in_proj_a, x)[0] + net.dt_bias)
    torch.testing.assert_close(g.double(), exact, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)
    assert_rounded(beta, exactly(net.in_proj_b, x)[0].sigmoid())


def test_only_plain_matrices_are_joined():
    hooked, turned, plain, ragged = linears_of(64, [64, 64, 64, 72], False, "cpu", torch.float16)
    hooked.register_forward_hook(lambda module, args, out: 2 * out)
    turned.weight.data = turned.weight.data.T
    (buffered,) = linears_of(64, [64], False, "cpu", torch.float16)
    del buffered.weight
    buffered.register_buffer("weight", turned.weight.data)
    for other in (
        hooked,
        turned,
        buffered,
        ragged,
        nn.Linear(64, 64).half(),
        nn.Linear(64, 64, False),
    ):
        assert not ops.are_joinable([plain, other])


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl"])
def test_rotation_and_write_are_fused(family, monkeypatch):
    llm, calls = kg.LLM(tiny(family), num_blocks=4), []
    monkeypatch.setattr(
        forwards, "rope_and_cache", lambda *a, **k: calls.append(kg.rope_and_cache(*a, **k))
    )
    llm.generate([1, 2], sampled(max_tokens=3))
    assert len(calls) == 2 * 3


@pytest.mark.parametrize(
    ("family", "dtype", "more"),
    [
        ("qwen2", torch.float16, {"RotaryEmbedding"}),
        ("qwen3_5_text", torch.float32, {"TextRotaryEmbedding", "GatedDeltaNet", "RMSNormGated"}),
    ],
)
def test_a_fused_model_is_right(device, family, dtype, more):
    model = tiny(family, intermediate_size=128, head_dim=32).to(device, dtype)
    llm = kg.LLM(model, num_blocks=8, max_num_batched_tokens=24, max_num_seqs=2)
    assert fused_in(llm) == {"DecoderLayer", "Attention", "MLP", "RMSNorm"} | more
    results = llm.generate(random_tokens(18), sampled(max_tokens=2, logprobs=VOCAB))
    assert logprob_errors(model, results).median() < 0.02


class Recorder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.seen = inner, []

    def forward(self, x):
        self.seen.append(out := self.inner(x))
        return out


@pytest.mark.parametrize("name", ["mlp.gate_proj", "self_attn.q_proj", "self_attn.k_proj"])
@pytest.mark.parametrize("is_hook", [False, True])
def test_what_the_callers_code_keeps_is_not_written_over(device, name, is_hook):
    model, prompt = tiny("llama", num_hidden_layers=1).to(device), random_tokens(9)
    recorder = Recorder(model.model.layers[0].get_submodule(name))
    seen = recorder.seen
    if is_hook:  # as on an adapter's base layer
        recorder.inner.register_forward_hook(lambda module, args, out: seen.append(out))
    model.model.layers[0].set_submodule(
        name, nn.Sequential(recorder.inner) if is_hook else recorder
    )
    kg.LLM(model, num_blocks=4, max_num_batched_tokens=16).generate(prompt, sampled(max_tokens=1))
    own_logits(model, prompt)
    torch.testing.assert_close(seen[-2], seen[-1], atol=1e-4, rtol=0)


def test_a_hook_may_return_what_only_broadcasts(device):
    model = tiny("llama", num_hidden_layers=1).to(device)
    mean = torch.randn(96).to(device)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: mean)
    llm = kg.LLM(model, num_blocks=4, max_num_batched_tokens=16)
    assert fused_in(llm) == {"LlamaAttention", "LlamaRotaryEmbedding", "LlamaRMSNorm"}
    results = llm.generate(random_tokens(9), sampled(max_tokens=2, logprobs=VOCAB))
    assert logprob_errors(model, results).max() < 2e-4


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"])
def test_the_check_at_load_accepts_the_fused_hybrids(family):
    assert {"Attention", "RMSNormGated"} <= fused_in(kg.LLM(tiny(family), num_blocks=4))


@torch.no_grad()
def layer_of_llama(capability):
    q, k, v, gate = linears_of(4096, [4096, 1024, 1024, 4096], False, "cpu", torch.bfloat16)
    few, many = (torch.zeros(1, rows, 4096).bfloat16() for rows in (1, 65))
    ops.rms_norm(many, few[0, 0], 1e-5, residual=many)
    ops.Projections(q, k, v)(few)
    for x in (few, many):
        ops.swiglu_of(SimpleNamespace(gate_proj=gate, up_proj=q))(x)
    ops.Projections(q, k)(many)
    ops.DeltaGates(delta_net_of(4096, 32, "cpu", torch.bfloat16))(many)
    ops.rms_norm(heads := many.view(-1, 128), heads[0], 1e-5, 1, gate=heads)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_with_wide_loads_and_no_spills(capability):
    binaries = compile_launches(layer_of_llama, capability)
    assert [each.stack for each in binaries] == [0] * 7
    assert not any("ld.global.b16" in each.ptx for each in binaries if "gates" not in each.name)
    assert all("cp.async.cg" in each.ptx for each in binaries if "project" in each.name)
