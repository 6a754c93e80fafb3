"""Compiles, with no GPU, the binaries that a piece of kvgrove code would launch on one."""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parent.parent


def compile_launches(function, capability):
    """Call `function(capability)` in a process where each launch compiles and nothing runs.

    `function` must be defined at the top of a test module, and use CPU tensors. Returns the
    `name`, `shared` bytes, `registers`, `stack` bytes (spills) and `ptx` of each launch.
    """
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env |= {"KVGROVE_BACKEND": "triton", "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}"}
    command = [sys.executable, __file__, function.__module__, function.__name__, str(capability)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [SimpleNamespace(**binary) for binary in json.loads(done.stdout.splitlines()[-1])]


def compile_instead_of_launching(capability):
    """Patch this process as `compile_launches` says. Returns the list that collects binaries."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from kvgrove.runtime import backend, launch

    class AbsentGpu:
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)

    binaries = []

    def compile_only(self, device, grid, tensors, scalars, layout, **options):
        options = launch._DEFAULT_OPTIONS | options
        binaries.append(self.kernel.warmup(*tensors, *scalars, *layout, grid=grid, **options))

    driver.set_active(AbsentGpu())
    launch.Launcher.__call__ = compile_only
    # Let CPU tensors through to Triton, without telling other modules that it is interpreting.
    backend.uses_triton.__code__ = (lambda device: True).__code__
    return binaries


def resources(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        tool = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(tool, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"shared": binary.metadata.shared, "registers": registers, "stack": stack}


if __name__ == "__main__":
    module, name, capability = sys.argv[1:]
    found = compile_instead_of_launching(int(capability))
    getattr(import_module(module), name)(int(capability))
    print(json.dumps([{"name": b.name, "ptx": b.asm["ptx"], **resources(b)} for b in found]))
