"""Loads and launches compiled CUDA, through the few calls of the driver that this takes.

They are made with ctypes. `cuda.bindings.driver` takes longer over each launch, and starts by
asking for functions that an older driver lacks, which compute-sanitizer reports as errors.
The numbers and layouts are those of `cuda.h`.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache

import torch

WAY_OUT = "with KVGROVE_HOPPER=0, kvgrove uses only Triton"

_REGISTERS, _MOST_SHARED_BYTES = 4, 8  # CUfunction_attribute
_MAP_TYPES = {1: 0, 2: 1}  # CUtensorMapDataType, by the bytes in an element
_MAP_OPTIONS = (0, 3, 2, 0)  # no interleaving; permute over, and fetch, 128 bytes; fill with zeros
_MAP_BYTES = 128
_LAUNCH = struct.Struct("3I3IIPPI4x")  # CUlaunchConfig
# A CUlaunchAttribute that allows programmatic stream serialization.
_MAY_START_EARLY = (c_uint64 * 9)(6, 1)
_ATTRIBUTES = ctypes.addressof(_MAY_START_EARLY)

_thread = threading.local()


def newest_cuda() -> int:
    """The latest major version of CUDA whose binaries the driver can run."""
    _call("cuDriverGetVersion", byref(version := c_int()))
    return version.value // 1000


def load(cubin: bytes) -> c_void_p:
    """A module on the current device, which stays there for good."""
    _enter_context()
    _call("cuModuleLoadData", byref(module := c_void_p()), cubin)
    return module


class Kernel:
    """It takes one struct, and may start before the kernel before it has ended."""

    def __init__(self, module: c_void_p, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._threads, self._shared_bytes, self._function = threads, shared_bytes, c_void_p()
        self._launch = _library().cuLaunchKernelEx
        _call("cuModuleGetFunction", byref(self._function), module, name.encode())
        _call("cuFuncSetAttribute", self._function, _MOST_SHARED_BYTES, shared_bytes)

    def launch(self, programs: int, stream: int, arguments: bytes) -> None:
        """Queue it on `stream`, unless there are no programs. Its device must be current."""
        if not programs:
            return
        _enter_context()
        config = _LAUNCH.pack(
            programs, 1, 1, self._threads, 1, 1, self._shared_bytes, stream, _ATTRIBUTES, 1
        )
        if status := self._launch(config, self._function, byref(c_char_p(arguments)), None):
            raise _failure("cuLaunchKernelEx", status)

    def require_registers(self, count: int) -> None:
        """Warps that trade registers would wait for ever, if they started with fewer."""
        _call("cuFuncGetAttribute", byref(found := c_int()), _REGISTERS, self._function)
        if found.value != count:
            raise RuntimeError(f"a kernel has {found.value} registers, not {count}; {WAY_OUT}")


def tensor_map(
    address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """Describes a tensor to the copy engine, innermost axis first. That one is dense, and the
    `strides` of the others are in bytes."""
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    aligned = byref(room, -ctypes.addressof(room) % _MAP_BYTES)
    wide, narrow = c_uint64 * len(shape), c_uint32 * len(shape)
    tensor = (_MAP_TYPES[itemsize], len(shape), c_void_p(address), wide(*shape), wide(*strides))
    every_element = narrow(*[1] * len(shape))
    _enter_context()
    _call("cuTensorMapEncodeTiled", aligned, *tensor, narrow(*box), every_element, *_MAP_OPTIONS)
    return ctypes.string_at(aligned, _MAP_BYTES)


def _enter_context() -> None:
    """A thread that has yet to launch anything has no context."""
    if hasattr(_thread, "has_context"):
        return
    _call("cuCtxGetCurrent", byref(context := c_void_p()))
    if not context:
        _call("cuDeviceGet", byref(device := c_int()), torch.cuda.current_device())
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuCtxSetCurrent", context)
    _thread.has_context = True


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _failure(name, status)


def _failure(name: str, status: int) -> RuntimeError:
    _library().cuGetErrorName(status, byref(text := c_char_p()))
    cause = text.value.decode() if text.value else f"error {status}"
    return RuntimeError(f"{name} failed with {cause}; {WAY_OUT}")
