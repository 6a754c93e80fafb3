"""Whether a function can be captured in a CUDA graph."""

from collections.abc import Callable
from ctypes import CDLL, byref, c_void_p

import torch

_RELAXED = 2  # CUstreamCaptureMode: only what touches the captured stream is refused


def can_capture(call: Callable[[], object], stream: torch.cuda.Stream) -> bool:
    """Tries it, on a capture that only the driver knows of. No kernel runs.

    PyTorch's allocator and generators do not recover from a capture of its own that fails, and its
    test for a wait, `set_sync_debug_mode`, would reach every thread.
    """
    driver, handle, graph = CDLL("libcuda.so.1"), c_void_p(stream.cuda_stream), c_void_p()
    if driver.cuStreamBeginCapture_v2(handle, _RELAXED):
        return False
    try:
        with torch.cuda.stream(stream):
            call()
    except RuntimeError:
        return False
    finally:
        if not (spoiled := driver.cuStreamEndCapture(handle, byref(graph))):
            driver.cuGraphDestroy(graph)
    return not spoiled
