"""The private names of PyTorch, Triton and `os` that kvgrove uses: check these on an upgrade.

Each saves microseconds in every layer, or has no public form. Those of PyTorch's compiler are in
`inductor.py`, since importing them takes seconds. `models/` reads the fields of an `nn.Module`.
"""

import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch._C import _autograd

Grid = tuple[int, int, int]
Start = Callable[[Grid, int, tuple[object, ...]], None]  # the grid, the stream, the arguments


def _of_cuda_builds(name: str) -> Any:
    return getattr(torch._C, name, None)


current_device: Callable[[], int] = _of_cuda_builds("_cuda_getDevice")
current_stream: Callable[[int], int] = _of_cuda_builds("_cuda_getCurrentRawStream")  # of a device
# So many bytes for a stream, from PyTorch's allocator, without the cost of a tensor.
allocate: Callable[[int, int], int] = _of_cuda_builds("_cuda_cudaCachingAllocator_raw_alloc")
free: Callable[[int], None] = _of_cuda_builds("_cuda_cudaCachingAllocator_raw_delete")

assert_on_device = torch._assert_async  # which waits for nothing
is_transformed = torch._C._are_functorch_transforms_active  # by `torch.func`

# How autograd sees views.
base_of: Callable[[torch.Tensor], Any] = attrgetter("_base")
swap_impl = torch._C._swap_tensor_impl
CreationMeta = _autograd.CreationMeta
get_creation_meta, set_creation_meta = _autograd._get_creation_meta, _autograd._set_creation_meta

# What is behind scaled_dot_product_attention. Unlike that, it also returns the LSE.
flash_attention_on_cpu = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


def variable_reader(name: str) -> Callable[[], str]:
    """`os.environ.get` raises and catches for a name that is unset, which takes a microsecond."""
    environ, key = os.environ, os.environ.encodekey(name)
    stored = getattr(environ, "_data", None)
    return lambda: environ.get(name, "") if stored is None or key in stored else ""


def triton_starter(binary: Any) -> Start:
    """Triton describes each launch for profilers even when none listens. This does not."""
    import triton

    settings = triton.knobs.runtime
    run_is_known = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))

    def start(grid: Grid, stream: int, arguments: tuple[object, ...]) -> None:
        before, after = settings.launch_enter_hook, settings.launch_exit_hook
        listening = getattr(before, "calls", before) or getattr(after, "calls", after)
        if run_is_known and not listening:
            function, metadata = binary.function, binary.packed_metadata
            binary.run(*grid, stream, function, metadata, None, None, None, *arguments)
        else:
            binary[grid](*arguments, stream=stream)

    return start


def triton_cache(key: str) -> Any:
    """A folder of Triton's cache on disk, with `get_file(name)` and `put(data, name)`."""
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(key)
