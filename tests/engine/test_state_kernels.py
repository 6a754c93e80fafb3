"""A step on slots, with each backend, against the ops on packed rows."""

import numpy as np
import pytest
import torch

from kvgrove.blocks.states import BLANK, SPARE
from kvgrove.engine.states.step import StateStep
from kvgrove.models.recurrence import Rows, causal_conv, gated_delta_rule
from tests.offline import compile_launches

# In place, from the blank state, two from one state, and a padded row.
SOURCES, TARGETS = [3, BLANK, 0, 0, SPARE], [3, 1, 2, 5, SPARE]
STEPS = [[1, 1, 1, 1, 1], [1, 1, 2, 35, 1], [3, 40, 1, 2, 2], [700, 2, 1, 33, 2]]


def check(lengths, states, on_slots, on_rows):
    slots = torch.tensor([SOURCES, TARGETS], device=states.device)
    step = StateStep.of(slots, np.array(lengths) if max(lengths) > 1 else None)
    after = states.clone()
    expected, after[TARGETS] = on_rows(Rows(lengths, states.device), states[SOURCES])
    torch.testing.assert_close((on_slots(step), states), (expected, after), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("lengths", STEPS)
@pytest.mark.parametrize(("width", "has_bias"), [(4, False), (3, True), (2, False)])
def test_convolution(device, lengths, width, has_bias):
    torch.manual_seed(0)
    shapes = (8, width - 1, 70), (70, sum(lengths)), (70, width), (70,)
    states, x, weight, bias = (torch.randn(shape).to(device) for shape in shapes)
    inputs = (x.T, weight, bias if has_bias else None)

    def on_rows(*rows):
        out, final = causal_conv(*inputs, *rows)
        return torch.nn.functional.silu(out) if width == 4 else out, final

    check(
        lengths,
        states,
        lambda step: step.convolve(states, *inputs, silu=width == 4),
        on_rows,
    )


@pytest.mark.parametrize("lengths", STEPS)
def test_delta_rule(device, lengths):
    torch.manual_seed(0)
    states, mixed = torch.randn(8, 4, 12, 40).to(device), torch.randn(sum(lengths), 208).to(device)
    q, k, v = mixed.split([24, 24, 160], 1)
    g, beta = torch.rand(2, sum(lengths), 4).to(device)
    inputs = (q.unflatten(1, (2, 12)), k.unflatten(1, (2, 12)), v.unflatten(1, (4, 40)), -g, beta)
    check(
        lengths,
        states,
        lambda step: step.delta_rule(states, *inputs),
        lambda *rows: gated_delta_rule(*inputs, *rows),
    )


def steps_of_qwen(capability):
    slots, x = torch.zeros(2, 3, dtype=torch.int64), torch.zeros(3, 8192).bfloat16()
    decode, mixed = StateStep.of(slots, None), StateStep.of(slots, np.array([1, 2]))
    mixed.convolve(x.new_zeros(4, 3, 8192), x, x.new_zeros(8192, 4), None, silu=True)
    q, k, v = (each.unflatten(1, (-1, 128)) for each in x.split([2048, 2048, 4096], 1))
    decode.delta_rule(torch.zeros(4, 32, 128, 128), q, k, v, torch.zeros(3, 32), x[:, :32])


def test_the_kernels_compile_with_wide_loads_and_no_spills():
    binaries = compile_launches(steps_of_qwen, 90)
    assert [each.stack for each in binaries] == [0, 0, 0]
    assert all("ld.global.v4" in each.ptx and "st.global.v4" in each.ptx for each in binaries)
