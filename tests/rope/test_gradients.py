"""A rotation in place has the gradient of `forward_native`."""

import pytest
import torch

import kvgrove as kg
from tests.cache.layouts import random

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit")

ROPE = kg.get_rope(8, max_position=64, is_neox_style=False)
YARN = {"type": "yarn", "factor": 4, "mrope_section": [1, 1, 1], "rope_dim": 6}
MROPE = kg.get_rope(8, 64, True, YARN)

# Each takes a call that rotates, positions [6], and rows [6, 48] that need a gradient.
USES = {
    "query": lambda rotate, at, x: rotate(ROPE, at, x)[:1],
    "split": lambda rotate, at, x: rotate(ROPE, at, *x.split([32, 16], 1)),
    "slices": lambda rotate, at, x: (*rotate(ROPE, at, x[:, :16], x[:, 16:32]), x[:, 32:]),
    "key only": lambda rotate, at, x: rotate(ROPE, at, x.detach() + 1, x.view(6, 6, 8), at),
    "batched": lambda rotate, at, x: rotate(ROPE, at.view(2, 3), x.view(2, 3, 48))[:1],
    "mrope": lambda rotate, at, x: rotate(MROPE, torch.stack([at, 2 * at, at // 2]), x)[:1],
}


def native(rope, *arguments):
    return rope.forward_native(*arguments)


def in_place(rope, *arguments):
    return rope(*arguments)


def ignoring_the_result(rope, positions, *tensors):
    rope(positions, *tensors)
    return tensors[:2]


def result_and_gradient(use, rotate, device, prepare=lambda function: function):
    def model(x, weight, positions):
        return torch.cat([part.reshape(6, -1) for part in use(rotate, positions, x @ weight)], 1)

    x, weight = (random(n, 48, dtype=torch.float32, device=device) / 4 for n in (6, 48))
    out = prepare(model)(x, weight.requires_grad_(), torch.arange(6, device=device) + 5)
    (out * random(*out.shape, dtype=torch.float32, device=device, seed=1)).sum().backward()
    return out, weight.grad


@pytest.mark.parametrize("rotate", [in_place, ignoring_the_result])
@pytest.mark.parametrize("use", USES)
def test_the_gradient_is_that_of_forward_native(device, use, rotate):
    got, expected = (result_and_gradient(USES[use], how, device) for how in (rotate, native))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("use", USES)
def test_the_compiled_gradient_is_that_of_forward_native(use):
    def prepare(model):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend="aot_eager")

    got = result_and_gradient(USES[use], in_place, "cpu", prepare)
    torch.testing.assert_close(got, result_and_gradient(USES[use], native, "cpu"))


def test_a_leaf_is_rotated_and_gets_its_gradient_through_the_result(device):
    query, copy = (torch.ones(2, 8, device=device, requires_grad=True) for _ in range(2))
    positions = torch.tensor([3, 9], device=device)
    got, expected = ROPE(positions, query)[0], ROPE.forward_native(positions, copy)[0]
    (got + expected)[:, 0].sum().backward()
    torch.testing.assert_close((query, got, query.grad), (expected, expected, copy.grad))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_backward_that_needs_the_unrotated_values_raises(device, needs_grad):
    query = torch.ones(2, 8, device=device, requires_grad=needs_grad).clone()
    loss = (query * torch.ones(8, device=device, requires_grad=True)).sum()
    ROPE(torch.arange(2, device=device), query)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
