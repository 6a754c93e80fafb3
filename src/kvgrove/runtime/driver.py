"""Loads and launches compiled CUDA, through the few calls of the driver that this takes.

They are made with ctypes. `cuda.bindings.driver` takes longer over each launch, and starts by
asking for functions that an older driver lacks, which compute-sanitizer reports as errors.
The numbers and layouts are those of `cuda.h`.
"""

import ctypes
import re
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import addressof, byref, c_char_p, c_float, c_int, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

WAY_OUT = "with KVGROVE_HOPPER=0, kvgrove uses only Triton"

_REGISTERS, _MOST_SHARED_BYTES = 4, 8  # CUfunction_attribute
_MAP_TYPES = {1: 0, 2: 1}  # CUtensorMapDataType, by the bytes in an element
_MAP_OPTIONS = (0, 3, 2, 0)  # no interleaving; permute over, and fetch, 128 bytes; fill with zeros
_MAP_BYTES = 128
_NON_BLOCKING, _RELAXED = 1, 2  # CUstream_flags; CUstreamCaptureMode
_POINTER = struct.Struct("P").pack  # as bytes, which ctypes passes by address
_LAUNCH = struct.Struct("3I3IIPPI4x")  # CUlaunchConfig
# A CUlaunchAttribute that allows programmatic stream serialization.
_MAY_START_EARLY = (c_uint64 * 9)(6, 1)
_ATTRIBUTES = addressof(_MAY_START_EARLY)

_thread = threading.local()


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", c_uint64 * 16),)


class TensorMaps(ctypes.Structure):
    _fields_ = (("first", TensorMap), ("second", TensorMap))


def read_struct(header: Path, name: str) -> Any:
    """The struct `name` of a CUDA header, for ctypes. It has no arrays, and a pointer to a line."""
    kinds: dict[str, Any] = {"i64": c_int64, "int": c_int, "float": c_float}
    kinds |= {"TensorMap": TensorMap, "TensorMaps": TensorMaps}
    body = header.read_text().partition(f"struct {name} {{")[2].partition("\n};")[0]
    fields: list[tuple[str, Any]] = [
        (field, c_void_p if pointer else kinds[kind])
        for kind, pointer, names in re.findall(r"^  (?:const )?(\w+)(\*?) ([\w, ]+);", body, re.M)
        for field in names.split(", ")
    ]
    size = ctypes.sizeof(type(name, (ctypes.Structure,), {"_fields_": fields}))
    fields.append(("padding", ctypes.c_byte * (-size % 64)))  # to the alignment of a tensor map
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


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
        self.threads, self.shared_bytes, self.function = threads, shared_bytes, c_void_p()
        _call("cuModuleGetFunction", byref(self.function), module, name.encode())
        _call("cuFuncSetAttribute", self.function, _MOST_SHARED_BYTES, shared_bytes)

    def require_registers(self, count: int) -> None:
        """Warps that trade registers would wait for ever, if they started with fewer."""
        _call("cuFuncGetAttribute", byref(found := c_int()), _REGISTERS, self.function)
        if found.value != count:
            raise RuntimeError(f"a kernel has {found.value} registers, not {count}; {WAY_OUT}")


class Launches:
    """Kernels, each with its number of CTAs, that take the same struct. One with 0 is left out."""

    def __init__(self, *grids: tuple[Kernel, int]) -> None:
        self._grids, self._start = grids, _library().cuLaunchKernelEx
        self._by_stream: dict[int, list[tuple[bytes, c_void_p]]] = {}

    def queue(self, stream: int, arguments: ctypes.Structure) -> None:
        """Their device must be current."""
        _enter_context()
        pointer = _POINTER(addressof(arguments))
        for config, function in self._by_stream.get(stream) or self._configure(stream):
            if status := self._start(config, function, pointer, None):
                raise _failure("cuLaunchKernelEx", status)

    def _configure(self, stream: int) -> list[tuple[bytes, c_void_p]]:
        configs = []
        for kernel, ctas in self._grids:
            if ctas:
                sizes = (ctas, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
                configs.append((_LAUNCH.pack(*sizes, stream, _ATTRIBUTES, 1), kernel.function))
        return self._by_stream.setdefault(stream, configs)


class Graph:
    """The kernels that `queue` launches on the current stream, which may allocate nothing.

    Unlike PyTorch's graphs, this leaves other threads free to draw random numbers meanwhile.
    """

    def __init__(self, queue: Callable[[], object]) -> None:
        stream, graph, self._ready = c_void_p(), c_void_p(), c_void_p()
        _enter_context()
        with ExitStack() as after:
            _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
            after.callback(_library().cuStreamDestroy_v2, stream)
            after.callback(_library().cuGraphDestroy, graph)
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.value or 0)):
                    queue()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            _call("cuGraphInstantiateWithFlags", byref(self._ready), graph, c_uint64(0))
        weakref.finalize(self, _library().cuGraphExecDestroy, self._ready).atexit = False

    def __call__(self, stream: int) -> None:
        _enter_context()
        _call("cuGraphLaunch", self._ready, c_void_p(stream))


def tensor_map(
    address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> TensorMap:
    """Describes a tensor to the copy engine, innermost axis first. That one is dense, and the
    `strides` of the others are in bytes."""
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    offset = -addressof(room) % _MAP_BYTES
    aligned = byref(room, offset)
    wide, narrow = c_uint64 * len(shape), c_uint32 * len(shape)
    tensor = (_MAP_TYPES[itemsize], len(shape), c_void_p(address), wide(*shape), wide(*strides))
    every_element = narrow(*[1] * len(shape))
    _enter_context()
    _call("cuTensorMapEncodeTiled", aligned, *tensor, narrow(*box), every_element, *_MAP_OPTIONS)
    return TensorMap.from_buffer_copy(room, offset)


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
