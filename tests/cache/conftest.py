import pytest
import torch

from kvgrove.cache import blocks, indices
from kvgrove.compat.flashinfer import page


@pytest.fixture
def unchecked(monkeypatch):
    """Treats host indices as a GPU's, which reach the kernel or its reference unread."""
    for module in (blocks, indices, page):
        monkeypatch.setattr(module, "checkable", lambda tensor: False)


@pytest.fixture
def huge(device):
    """Makes float16 tensors of 4 GiB. On the host, only the pages that get touched take memory."""
    yield lambda *shape: torch.empty(shape, dtype=torch.float16, device=device)
    torch.cuda.empty_cache()
