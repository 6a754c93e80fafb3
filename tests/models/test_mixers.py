"""Mixers on packed rows: the ops, and the route from a model to its context."""

import pytest
import torch

from kvgrove.models.layers import ConvSpec, DeltaSpec, LayerSpec, inspect_layers
from kvgrove.models.mixers import route_mixers
from kvgrove.models.recurrence import Rows, causal_conv, gated_delta_rule
from tests.tiny import HYBRIDS, own_logits, random_tokens, tiny, tiny_if_supported

LENGTHS = [1, 70, 2, 9]


def delta_inputs(device, dtype=torch.float32, dim=8):
    torch.manual_seed(0)
    count = sum(LENGTHS)
    q, k = torch.randn(2, count, 2, dim, dtype=dtype)
    v, beta = torch.randn(count, 4, 2 * dim, dtype=dtype), torch.rand(count, 4, dtype=dtype)
    g, initial = -torch.rand(count, 4).pow(8) * 5, torch.randn(len(LENGTHS), 4, dim, 2 * dim)
    return [x.to(device).requires_grad_() for x in (q, k, v, g, beta, initial)]


def token_by_token(q, k, v, g, beta, initial):
    q, k = (torch.nn.functional.normalize(x.double(), dim=2)[:, [0, 0, 1, 1]] for x in (q, k))
    outs, finals, tokens = [], [], iter(range(len(q)))
    for state, length in zip(initial.double(), LENGTHS, strict=True):
        for _, t in zip(range(length), tokens, strict=False):
            state = state * g[t].exp()[:, None, None]
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("hk,hv->hkv", k[t], beta[t, :, None] * error)
            outs.append(torch.einsum("hkv,hk->hv", state, q[t]) / q.shape[2] ** 0.5)
        finals.append(state)
    return torch.stack(outs), torch.stack(finals)


def with_gradients(results, inputs):
    loss = sum(each.double().sin().sum() for each in results)
    return [each.double() for each in (*results, *torch.autograd.grad(loss, inputs))]


def test_the_delta_rule_and_its_gradients_follow_the_recurrence(device):
    *tokens, initial = inputs = delta_inputs(device)
    got = with_gradients(gated_delta_rule(*tokens, Rows(LENGTHS, device), initial), inputs)
    expected = with_gradients(token_by_token(*inputs), inputs)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_flash_linear_attention_follows_the_recurrence(device):
    pytest.importorskip("fla")
    *tokens, initial = inputs = delta_inputs(device, torch.bfloat16, dim=64)
    got = with_gradients(gated_delta_rule(*tokens, Rows(LENGTHS, device), initial), inputs)
    for ours, theirs in zip(got, with_gradients(token_by_token(*inputs), inputs), strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_convolution_goes_on_from_each_rows_own_inputs(device, width):
    torch.manual_seed(0)
    shapes = (sum(LENGTHS), 6), (6, width), (6,), (len(LENGTHS), width - 1, 6)
    x, weight, bias, initial = (torch.randn(shape).to(device) for shape in shapes)
    out, final = causal_conv(x, weight, bias, Rows(LENGTHS, device), initial)
    for row, (new, got) in enumerate(zip(x.split(LENGTHS), out.split(LENGTHS), strict=True)):
        whole = torch.cat([initial[row], new])
        torch.testing.assert_close(got, (whole.unfold(0, width, 1) * weight).sum(2) + bias)
        assert torch.equal(final[row], whole[len(new) :])


class Apart:
    def __init__(self, lengths):
        self.rows = Rows(lengths, torch.device("cpu"))

    def convolve(self, x, weight, bias):
        return causal_conv(x, weight, bias, self.rows)[0]

    def delta_rule(self, *tensors):
        return gated_delta_rule(*tensors, self.rows)[0]


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_context_keeps_packed_rows_apart_under_autograd(family):
    model, rows = tiny_if_supported(family), [random_tokens(9), random_tokens(5, seed=1)]
    before = own_logits(model, rows[0])
    route_mixers(model)
    assert torch.equal(own_logits(model, rows[0]), before)

    weights = list(model.parameters())
    alone = torch.cat([model(torch.tensor([row]), use_cache=False).logits for row in rows], 1)
    packed = model(
        torch.tensor([rows[0] + rows[1]]),
        position_ids=torch.tensor([[*range(9), *range(5)]]),  # which keeps attention apart
        use_cache=False,
        kvgrove_context=Apart([9, 5]),
    ).logits
    got, expected = (with_gradients([each / 10], weights) for each in (packed, alone))
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-4)


def test_inspection_lists_each_kind_in_call_order():
    mixer = [ConvSpec(3, 80), DeltaSpec(4, 8, 12)]
    attention = LayerSpec(4, 2, 16, 16, None, False)
    assert inspect_layers(tiny("qwen3_5_text")) == [*mixer, attention, *mixer]
