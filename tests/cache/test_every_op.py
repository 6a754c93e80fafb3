import pytest
import torch

from kvgrove import cache_ops
from tests.cache.calls import OPS, typical_call
from tests.cache.layouts import assert_same_bits


@pytest.mark.parametrize("op", OPS)
def test_under_a_default_device_and_inference_mode(device, op):
    plain, expected = typical_call(op, device)
    plain()
    call, got = typical_call(op, device)
    # A stray tensor on the default device fails on "meta" as it would on a GPU.
    with torch.device(device if device.type == "cuda" else "meta"), torch.inference_mode():
        call()
    assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_graph_replays_the_op_and_nothing_is_allocated(op):
    call, tensors = typical_call(op, "cuda")
    before = [tensor.clone() for tensor in tensors]

    def result_of(run):
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(old)
        run()
        return [tensor.cpu() for tensor in tensors]

    expected = result_of(call)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    call()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert_same_bits(result_of(call), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    assert_same_bits(result_of(graph.replay), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mapping_device", ["cpu", "cuda"])
def test_a_graph_replays_a_swap_to_the_host(mapping_device):
    cache, host = torch.ones(4, 16, device="cuda"), torch.zeros(4, 16).pin_memory()
    pairs = torch.tensor([[0, 2], [3, 1]], device=mapping_device)
    cache_ops.swap_blocks(cache, host, pairs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cache_ops.swap_blocks(cache, host, pairs)
    cache.fill_(5)
    graph.replay()
    torch.cuda.synchronize()
    assert host.mean(1).tolist() == [0, 5, 5, 0]
