import pytest
import torch

from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.runtime.capture import can_capture

pytestmark = pytest.mark.gpu
WAITS = {
    "item": lambda x: x.sum().item(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "upload": lambda x: torch.tensor([1.0], device="cuda"),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_found_and_leaves_pytorch_sound(wait):
    x, stream = torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    assert not can_capture(lambda: WAITS[wait](x @ x), stream)
    assert torch.rand(3, device="cuda").shape == (3,)
    assert can_capture(lambda: x.add_(x @ x), stream)
    assert x.sum().item() == 64


def test_an_old_graph_may_be_freed_during_a_capture():
    x, old, calls = torch.ones(1, 2, device="cuda"), [DecodeGraphs(2)], []
    old[0].run(x, lambda x: 2 * x.T)

    def forward(x):
        calls.append(torch.cuda.is_current_stream_capturing())
        if len(calls) == 3:
            old.clear()
        return 3 * x.T

    graphs = DecodeGraphs(2)
    assert [graphs.run(x * k, forward).sum().item() for k in (1, 2)] == [6, 12]
    assert calls == [False, True, True]
