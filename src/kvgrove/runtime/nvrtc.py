"""Compiles CUDA C++ with NVRTC. PyTorch's CUDA builds bring all that this needs."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from kvgrove.runtime import driver, internals

_SHARED = Path(__file__).parent / "csrc"


class Binary(NamedTuple):
    cubin: bytes
    report: str  # the assembler's: registers, spills and warnings


def compiler_is_usable() -> bool:
    """Whether NVRTC loads, is known to suit the sources, and makes what the driver can run."""
    try:
        major, minor = _compiler_version()
        newest = driver.newest_cuda()
    except (OSError, RuntimeError):
        return False
    return (12, 6) <= (major, minor) < (14, 0) and major <= newest


def compile_for_hopper(main: Path, numbers: Mapping[str, int], **strings: str) -> Binary:
    """`constants.cuh` defines the numbers, and the strings as macros for inline PTX."""
    lines = [f"constexpr int {name} = {n:d};" for name, n in numbers.items()]
    lines += [f'#define {name} "{text}"' for name, text in strings.items()]
    return compile_source(main, {"constants.cuh": "\n".join(lines)}, "sm_90a")


def compile_source(main: Path, generated: Mapping[str, str], architecture: str) -> Binary:
    """Compile `main`, which may include `generated` headers, those beside it, and `csrc/`'s.

    The result is kept on disk, in Triton's cache.
    """
    headers = sorted(path for folder in (main.parent, _SHARED) for path in folder.glob("*.cuh"))
    sources = {path.name: path.read_text() for path in (main, *headers)}
    sources |= generated
    options = [f"-arch={architecture}", "-std=c++17", "-default-device", "-fmad=false"]
    options += ["-Xptxas=-v", *["--no-cache"] * (_compiler_version() >= (12, 9))]
    key = sha256(repr((sources, options, _compiler_version())).encode()).hexdigest()
    cache = internals.triton_cache(key)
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
            failure = f"NVRTC could not compile {name.decode()}; {driver.WAY_OUT}"
            raise RuntimeError(f"{failure}:\n{report}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Binary(bytes(cubin), report)


def _compiler_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"NVRTC failed with {status!r}; {driver.WAY_OUT}")
    return values[0] if values else None
