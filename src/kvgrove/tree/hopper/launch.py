"""Compiles and launches the kernels in `csrc/`."""

import ctypes
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvgrove.runtime import driver, internals
from kvgrove.runtime.gpu import describe_gpu
from kvgrove.tree import layout
from kvgrove.tree.arguments import BackwardArgs, TreeArgs

if TYPE_CHECKING:
    from kvgrove.runtime.nvrtc import Binary

BLOCK = 128  # the tokens that one CTA keeps

_SOURCE = Path(__file__).parent / "csrc" / "tree.cu"
Arguments = driver.read_struct(_SOURCE.with_name("arguments.cuh"), "Arguments")

_TILE, _STAGES = 64, 4
_THREADS, _REGISTERS = 384, 168


def supports(args: TreeArgs) -> bool:
    q, is_plain = args.q, args.window is None and args.softcap is None and args.scale > 0
    fits = q.itemsize == 2 and q.shape[2] == args.v.shape[2] in (64, 128)
    return is_plain and fits and describe_gpu(q.device).hopper


def forward(args: TreeArgs, out: Tensor, lse: Tensor) -> None:
    a = _arguments(args, out, lse)
    a.sinks = None if args.sinks is None else args.sinks.data_ptr()
    _launch(args.q, a, tree_forward=a.heads)


def backward(args: TreeArgs, into: BackwardArgs) -> None:
    a = _arguments(args, into.dq, into.lse)
    a.out, a.d_out, a.parts = _tensor_map(into.out), _tensor_map(into.d_out), into.dk.shape[1]
    a.delta, a.dk, a.dv = (x.data_ptr() for x in (into.delta, into.dk, into.dv))
    _launch(args.q, a, tree_dq=a.heads, tree_dkv=a.parts)


def _arguments(args: TreeArgs, result: Tensor, lse: Tensor) -> Any:
    a = Arguments(*map(_tensor_map, (args.q, args.k, args.v)))
    a.links, a.lse, a.result = (x.data_ptr() for x in (args.links, lse, result))
    a.tokens, a.heads, _ = args.q.shape
    a.group, a.lse_stride, a.scale = a.heads // args.k.shape[1], lse.stride(0), args.scale
    return a


def _launch(q: Tensor, arguments: Any, **ctas_per_block: int) -> None:
    with torch.cuda.device(q.device):
        kernels, blocks = _load(q.dtype, q.shape[2], q.device), -(-len(q) // BLOCK)
        grids = [(kernels[name], blocks * ctas) for name, ctas in ctas_per_block.items()]
        driver.Launches(*grids).queue(internals.current_stream(q.device.index), arguments)


def _tensor_map(x: Tensor) -> driver.TensorMap:
    (tokens, heads, dim), strides = x.shape, (2 * x.stride(0), 2 * x.stride(1), 16)
    return driver.tensor_map(x.data_ptr(), 2, (dim, tokens, heads, 1), strides, (64, _TILE, 1, 1))


def _shared_bytes(dim: int) -> int:
    """The CTA's own tiles, the ring's, and a little for each stage: see `pipeline.cuh`."""
    return (6 + 2 * _STAGES) * _TILE * dim * 2 + 640 * _STAGES


def build(dtype: torch.dtype, dim: int) -> "Binary":
    from kvgrove.runtime import nvrtc

    constants = {name: n for name, n in vars(layout).items() if name.isupper()} | {
        "DIM": dim,
        "BFLOAT16": dtype == torch.bfloat16,
        "BLOCK": BLOCK,
        "STAGES": _STAGES,
        "THREADS": _THREADS,
        "SHARED_BYTES": _shared_bytes(dim),
        "ARGUMENT_BYTES": ctypes.sizeof(Arguments),
    }
    element = "bf16" if dtype == torch.bfloat16 else "f16"
    return nvrtc.compile_for_hopper(_SOURCE, constants, ELEMENT=element)


@cache
def _load(dtype: torch.dtype, dim: int, device: torch.device) -> dict[str, driver.Kernel]:
    module, names = driver.load(build(dtype, dim).cubin), ("tree_forward", "tree_dq", "tree_dkv")
    kernels = {name: driver.Kernel(module, name, _THREADS, _shared_bytes(dim)) for name in names}
    for kernel in kernels.values():
        kernel.require_registers(_REGISTERS)
    return kernels
