"""Compiles, with no GPU, the binaries that a piece of kvgrove code would launch on one.

Triton cannot compile in a process where it interprets, so a second process does that. It serves
every test, and compiles a launch only as far as a test asks.
"""

import gc
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock


def compile_launches(function, capability):
    """The launches of `function(capability)`, called in a process where none of them runs.

    `function` must be defined at the top of a test module, use CPU tensors, and undo its patches.
    """
    return [Launch(*found) for found in _ask(_record, function, capability)]


class Launch:
    def __init__(self, name, index):
        self.name, self._index = name, index

    def compile(self):
        """All the way to a binary, or raise."""
        _ask(_ptx, self._index)

    @property
    def ptx(self):
        return _ask(_ptx, self._index)

    @property
    def registers(self):
        return _ask(_usage, self._index, "REG")

    @property
    def stack(self):
        """Bytes of spilled registers."""
        return _ask(_usage, self._index, "STACK")

    @property
    def shared(self):
        """Bytes of shared memory, which are known long before there is a binary."""
        return _ask(_shared, self._index)


def _ask(function, *args):
    return _compiler().submit(function, *args).result()


@cache
def _compiler():
    return ProcessPoolExecutor(1, get_context("spawn"), _prepare)


# The rest runs in the second process.

_launches = []  # for each: its kernel's name, the GPU's capability, and a call that compiles it
_gpu = SimpleNamespace(capability=None, get_current_stream=lambda device: 0)


def _prepare():
    gc.set_threshold(50_000)
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ |= {"KVGROVE_BACKEND": "triton", "TRITON_DISABLE_LINE_INFO": "1"}

    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from kvgrove.runtime import backend, launch

    def record(self, device, grid, tensors, scalars, layout, **options):
        options = launch._DEFAULT_OPTIONS | options
        build = partial(self.kernel.warmup, *tensors, *scalars, *layout, grid=grid, **options)
        _launches.append((self.kernel.__name__, _gpu.capability, build))

    def record_direct(kernel, grid):
        def call(*args, **options):
            build = partial(kernel.warmup, *args, grid=grid, **options)
            _launches.append((kernel.__name__, _gpu.capability, build))

        return call

    _gpu.get_current_target = lambda: GPUTarget("cuda", _gpu.capability, 32)
    _gpu.get_current_device = lambda: _gpu.capability  # Triton keeps each device's binaries apart
    driver.set_active(_gpu)
    launch.Launcher.__call__, JITFunction.__getitem__ = record, record_direct
    # Let CPU tensors through to Triton, without telling other modules that it is interpreting.
    backend.uses_triton.__code__ = (lambda device: True).__code__


def _record(function, capability):
    _gpu.capability, first = capability, len(_launches)
    function(capability)
    return [(name, index) for index, (name, *_) in enumerate(_launches[first:], first)]


def _binary(index):
    _, _gpu.capability, build = _launches[index]
    return build()


def _ptx(index):
    return _binary(index).asm["ptx"]


def _usage(index, resource):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(_binary(index).asm["cubin"])
        cubin.flush()
        tool = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(tool, text=True)
    return int(re.search(rf"{resource}:(\d+)", usage)[1])


class _Allocated(Exception):
    pass


def _shared(index):
    """Unless there is a binary already, Triton is stopped just before it lowers to LLVM."""
    from triton.backends.nvidia.compiler import CUDABackend, nvidia

    make_llir = CUDABackend.make_llir

    def allocate(backend, module, *args):
        def stop(passes, *_):
            passes.run(module, "allocate")
            raise _Allocated(module.get_int_attr("ttg.shared"))

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            return make_llir(backend, module, *args)

    try:
        with mock.patch.object(CUDABackend, "make_llir", allocate):
            return _binary(index).metadata.shared
    except _Allocated as stopped:
        return stopped.args[0]
