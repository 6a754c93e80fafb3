import pytest
import torch

from kvgrove.attn.planning import inputs
from kvgrove.runtime import gpu as gpus
from kvgrove.runtime import internals


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """New outputs and scratch start as NaN, and new index tensors as a wild number."""

    def poisoning(make):
        def make_poisoned(*args, **kwargs):
            tensor = make(*args, **kwargs)
            return tensor.fill_(
                torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2
            )

        return make_poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))

    def allocate_poisoned(size, stream, allocate=internals.allocate):
        torch.full((size // 4,), torch.nan, device="cuda")  # whose block is the next to be given
        return allocate(size, stream)

    monkeypatch.setattr(internals, "allocate", allocate_poisoned)


@pytest.fixture
def small_gpu(monkeypatch):
    """The interpreter plans for few multiprocessors: it is quick, and CTAs get many items."""
    monkeypatch.setattr(gpus, "H100", gpus.H100._replace(multiprocessors=5))
    gpus.describe_gpu.cache_clear()
    yield
    gpus.describe_gpu.cache_clear()


@pytest.fixture
def kernels(monkeypatch, small_gpu):
    """The kernels' device. Tensors on it are planned there, even if it is the interpreter's CPU."""
    monkeypatch.setenv("KVGROVE_BACKEND", "triton")
    if torch.cuda.is_available():
        return torch.device("cuda:0")
    monkeypatch.setattr(inputs, "_is_on", lambda values, _: torch.is_tensor(values))
    return torch.device("cpu")
