"""Compiles CUDA C++ with NVRTC and launches it. PyTorch's CUDA builds bring all that this needs."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

_WAY_OUT = "with KVGROVE_HOPPER=0, kvgrove uses only Triton"
_MAP_TYPES = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
}
_thread = threading.local()


class Binary(NamedTuple):
    cubin: bytes
    report: str  # the assembler's: registers, spills and warnings


def compiler_is_usable() -> bool:
    """Whether NVRTC loads, is known to suit the sources, and makes what the driver can run."""
    try:
        major, minor = _compiler_version()
        newest = _checked(driver.cuDriverGetVersion()) // 1000
    except (OSError, RuntimeError):
        return False
    return (12, 6) <= (major, minor) < (14, 0) and major <= newest


def compile_source(main: Path, generated: Mapping[str, str], architecture: str) -> Binary:
    """Compile `main`, which may include the headers beside it and those that are `generated`.

    The result is kept on disk, in Triton's cache.
    """
    sources = {path.name: path.read_text() for path in (main, *sorted(main.parent.glob("*.cuh")))}
    sources |= generated
    options = [f"-arch={architecture}", "-std=c++17", "-default-device", "-fmad=false"]
    options += ["-Xptxas=-v", *["--no-cache"] * (_compiler_version() >= (12, 9))]
    key = sha256(repr((sources, options, _compiler_version())).encode()).hexdigest()
    cache = get_cache_manager(key)
    if (cubin := cache.get_file("nvrtc.cubin")) and (report := cache.get_file("nvrtc.log")):
        return Binary(Path(cubin).read_bytes(), Path(report).read_text())
    binary = _compile(sources, options)
    cache.put(binary.cubin, "nvrtc.cubin")
    cache.put(binary.report, "nvrtc.log")
    return binary


def _compile(sources: Mapping[str, str], options: list[str]) -> Binary:
    """The first source is the program, and the rest are its headers."""
    (name, *names), (text, *texts) = (map(str.encode, part) for part in (sources, sources.values()))
    program = _checked(nvrtc.nvrtcCreateProgram(text, name, len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name.decode()}; {_WAY_OUT}:\n{report}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Binary(bytes(cubin), report)


def _compiler_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def load(binary: Binary) -> Any:
    """A module on the current device, which stays there for good."""
    _enter_context()
    return _checked(driver.cuModuleLoadData(binary.cubin))


class Kernel:
    """It takes one struct, and may start before the kernel before it has ended."""

    def __init__(self, module: Any, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._threads, self._shared_bytes = threads, shared_bytes
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, most_shared, shared_bytes))
        self._configs: dict[tuple[int, int], Any] = {}

    def launch(self, programs: int, stream: int, arguments: bytes) -> None:
        """Queue it on `stream`, unless there are no programs. Its device must be current."""
        if not programs:
            return
        config = self._configs.get((programs, stream)) or self._configure(programs, stream)
        pointer = ctypes.c_char_p(arguments)
        _enter_context()
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))

    def require_registers(self, count: int) -> None:
        """Warps that trade registers would wait for ever, if they started with fewer."""
        name = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        if (found := _checked(driver.cuFuncGetAttribute(name, self._function))) != count:
            raise RuntimeError(f"NVRTC gave a kernel {found} registers, not {count}; {_WAY_OUT}")

    def _configure(self, programs: int, stream: int) -> Any:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = programs, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, stream
        config.attrs, config.numAttrs = [early], 1
        if len(self._configs) >= 1024:
            self._configs.clear()
        self._configs[programs, stream] = config
        return config


def tensor_map(
    address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """Describes a tensor to the copy engine, innermost axis first. That one is dense, and the
    `strides` of the others are in bytes. Rows of a box are permuted over 128 bytes."""
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    _enter_context()
    described = _checked(
        driver.cuTensorMapEncodeTiled(
            _MAP_TYPES[itemsize],
            len(shape),
            address,
            [*map(wide, shape)],
            [*map(wide, strides)],
            [*map(narrow, box)],
            [narrow(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(described.getPtr(), 128)


def _enter_context() -> None:
    """A thread that has yet to launch anything has no context."""
    if hasattr(_thread, "has_context"):
        return
    if not int(_checked(driver.cuCtxGetCurrent())):
        handle = _checked(driver.cuDeviceGet(torch.cuda.current_device()))
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(handle))))
    _thread.has_context = True


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA failed with {status!r}; {_WAY_OUT}")
    return values[0] if values else None
