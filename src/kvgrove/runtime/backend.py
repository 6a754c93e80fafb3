"""The choice between an op's Triton kernel and its PyTorch reference."""

from functools import cache
from importlib.util import find_spec

import torch

from kvgrove.runtime.environment import backend_choice, interpreting

CPU = torch.device("cpu")


def uses_triton(device: torch.device) -> bool:
    """Whether ops on `device` run Triton kernels: on CUDA, unless KVGROVE_BACKEND overrides it."""
    choice = backend_choice() or "auto"
    if choice == "auto":
        return device.type == "cuda" and _has_triton()
    if choice == "torch":
        return False
    if choice != "triton":
        raise ValueError(f"KVGROVE_BACKEND must be 'auto', 'torch' or 'triton', got {choice!r}")
    if not _has_triton():
        raise ValueError("KVGROVE_BACKEND=triton needs Triton: pip install triton")
    if device.type != "cuda" and not interpreting():
        raise ValueError(
            f"KVGROVE_BACKEND=triton needs CUDA tensors or TRITON_INTERPRET=1, got {device} tensors"
        )
    return True


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def device_type(device: torch.device) -> str:
    """`device.type`, which PyTorch takes a microsecond to spell out."""
    return device.type


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device meant by `device`, as tensors report it. None means the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = device if isinstance(device, torch.device) else torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or device_type(found) not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if device_type(found) == "cpu":
        return CPU
    if (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {found} was asked for, but PyTorch sees {count} CUDA devices")
    return found if found.index is not None else torch.device("cuda", torch.cuda.current_device())
