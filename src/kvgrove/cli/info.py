"""`kvgrove info`."""

import platform
from importlib import metadata

import kvgrove
from kvgrove.cli import options
from kvgrove.cli.terminal import say
from kvgrove.runtime.extras import install_command

_PACKAGES = ("torch", "triton", "numba", "numpy", "transformers", "matplotlib", "vllm")


def info(device_name: options.DeviceName = None) -> None:
    """Print the versions, the device and the backend in use."""
    import torch

    from kvgrove.runtime.backend import resolve_device, uses_triton
    from kvgrove.runtime.environment import backend_choice, interpreting
    from kvgrove.runtime.gpu import describe_gpu

    _show("kvgrove", kvgrove.__version__)
    _show("python", f"{platform.python_version()} on {platform.system()}")
    for package in _PACKAGES:
        try:
            _show(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _show(package, f"not installed: {install_command(package)}")

    device = resolve_device(device_name)
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {torch.version.cuda}"
    else:
        hardware = platform.machine()
    _show("device", f"{device}, {hardware}")

    backend = "PyTorch"
    if uses_triton(device):
        backend = "Triton's interpreter" if interpreting() else "Triton"
    choice = backend_choice()
    _show("backend", f"{backend} (KVGROVE_BACKEND={choice})" if choice else backend)
    if uses_triton(device):
        _show("attention", "Hopper's kernel" if describe_gpu(device).hopper else "portable kernel")


def _show(label: str, value: str) -> None:
    say(f"{label:<14}{value}")
