import pytest
import torch

from kvgrove.runtime.autograd import overwrite, refuse_backward

COMPILERS = {
    "plain": lambda function: function,
    "compiled": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
}


def double(x, out):
    """Writes as a kernel does, which neither records itself nor counts as a new version."""
    out.detach().numpy()[:] = 2 * x.detach().numpy()
    refuse_backward("double", (x, None, 2.0), (out,))


@pytest.mark.parametrize("how", COMPILERS)
def test_the_forward_runs_and_any_backward_through_it_raises(how):
    def loss(x, weight):
        scaled = x * weight
        out = 2 * scaled.detach()
        refuse_backward("double", (scaled, None, 2.0), (out,))
        return (x + out).sum()

    x, weight = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    for backward in (torch.Tensor.backward, lambda value: torch.autograd.grad(value, weight)):
        value = COMPILERS[how](loss)(x, weight)
        assert value.item() == 18
        with pytest.raises(NotImplementedError, match="double has no gradient"):
            backward(value)


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_write_to_a_view_shows_in_its_base(mode, has_history):
    base = torch.zeros(2, 3, requires_grad=has_history).clone()
    with mode():
        views = base.unbind(0)
    for view in views:
        double(torch.ones(3, requires_grad=True), view)
    assert base.sum().item() == 12
    for tensor in (base, *views):
        with pytest.raises(NotImplementedError, match="double"):
            tensor.sum().backward(retain_graph=True)


def test_a_write_to_a_parameter():
    whole, part = torch.zeros(2, 3, requires_grad=True), torch.zeros(2, 3)[1].requires_grad_()
    for leaf, out in ((whole, whole[0]), (part, part)):
        double(torch.ones(3, requires_grad=True), out)
        with pytest.raises(NotImplementedError, match="double"):
            leaf.sum().backward()


def test_what_needs_no_gradient_gets_no_history():
    out = torch.zeros(3)
    double(torch.ones(3), out)
    with torch.no_grad():
        double(torch.ones(3, requires_grad=True), out)
    assert not out.requires_grad


def test_a_backward_that_needs_the_old_contents_raises():
    out = torch.ones(3)
    loss = (out * torch.ones(3, requires_grad=True)).sum()
    double(torch.ones(3), out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("how", COMPILERS)
def test_overwriting_a_leaf_and_the_parts_of_a_split(how):
    def loss(x):
        first, second = (whole := x + 0).chunk(2)
        for part, value in ((first, 2 * first), (second, 3 * second)):
            overwrite(part, value)
        return whole.sum() + overwrite(x, 10 * x).sum()

    x = torch.ones(2, requires_grad=True)
    COMPILERS[how](loss)(x).backward()
    assert (x.tolist(), x.grad.tolist()) == ([10, 10], [12, 13])
