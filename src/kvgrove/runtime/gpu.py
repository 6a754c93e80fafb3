"""What planning and launching need to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch

from kvgrove.runtime.environment import hopper_allowed, interpreting


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for each of them
    capability: int
    hopper: bool = False  # whether the CUDA kernels for it can run

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch: a kernel may start before the last has ended."""
        return self.capability >= 90 and not interpreting()


H100 = Gpu(multiprocessors=132, shared_bytes=228 * 1024, capability=90)


@cache
def describe_gpu(device: torch.device) -> Gpu:
    """The interpreter, on the CPU, gets the plans of an H100, so that tests run those."""
    if device.type != "cuda":
        return H100
    found = torch.cuda.get_device_properties(device)
    return Gpu(
        found.multi_processor_count,
        found.shared_memory_per_multiprocessor,
        10 * found.major + found.minor,
        hopper=(found.major, found.minor) == (9, 0) and _can_compile_cuda(),
    )


def _can_compile_cuda() -> bool:
    if interpreting() or not hopper_allowed():
        return False
    try:
        from kvgrove.runtime import nvrtc
    except ImportError:
        return False
    return nvrtc.compiler_is_usable()
