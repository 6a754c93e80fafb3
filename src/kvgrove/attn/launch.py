"""Attention and merging on the Triton backend. The arguments are already checked."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from kvgrove.attn.kernels.attend import attend_items
from kvgrove.attn.kernels.merge import merge_pairs, merge_slots
from kvgrove.attn.plans import Plan
from kvgrove.attn.shapes import Geometry, Gpu, TileShape, describe_gpu
from kvgrove.attn.tiles import span_tokens, step_width
from kvgrove.runtime.environment import interpreting
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.scalars import padded

_attend_items = Launcher(attend_items)
_merge_slots = Launcher(merge_slots)
_merge_pairs = Launcher(merge_pairs)

_REGISTERS = 65536  # in a multiprocessor


class Constants(NamedTuple):
    """What `attend_items` and `merge_slots` are compiled for. No batch changes any of it."""

    q_heads: int
    group: int
    head_dim: int
    padded_dim: int
    block_size: int
    k_strides: tuple[int, ...]
    v_strides: tuple[int, ...]
    lanes: int
    lanes_per_row: int
    programs_per_group: int
    programs_per_item: int
    step_tokens: int
    span_tokens: int
    step_width: int
    stages: int
    slot_width: int  # floats in one row's partial result
    overlap: bool  # whether a kernel may start before the last has finished


class PairConstants(NamedTuple):
    """What `merge_pairs` is compiled for."""

    heads: int
    head_dim: int
    padded_dim: int
    vectors: int  # that one program merges


def attend(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    plan: Plan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    if scale <= 0:  # the kernel scales a row's maximum after finding it
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    device, tables = q.device, plan._tables
    constants, options = _configure(
        plan._geometry,
        plan._shape,
        describe_gpu(device),
        q.itemsize,
        k_cache.stride(),
        v_cache.stride(),
    )
    buffer = tables.buffer.to(device)
    if q.is_cuda and torch._C._cuda_getCurrentRawStream(device.index) != tables.stream:
        buffer.record_stream(torch.cuda.current_stream(device))  # in case the plan is freed first
    partial = torch.empty(tables.slots * constants.slot_width, dtype=torch.float32, device=device)
    _attend_items(
        device,
        (tables.items * constants.programs_per_item, 1, 1),
        (q, k_cache, v_cache, out, lse, partial, buffer),
        (tables.steps_at, tables.rows_at, scale * math.log2(math.e)),
        (q.stride(), out.stride(), constants),
        **options,
    )
    heads, unroll = _merge_shape(tables.merge_depth, constants.padded_dim)
    _merge_slots(
        device,
        (tables.merges, -(-constants.q_heads // heads), 1),
        (partial, out, lse, buffer),
        (tables.merges_at, tables.sources_at),
        (out.stride(), constants, heads, unroll),
        launch_pdl=constants.overlap,
    )


def merge(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    _, heads, head_dim = out.shape
    padded_dim = padded(head_dim)
    constants = PairConstants(heads, head_dim, padded_dim, vectors=max(2048 // padded_dim, 1))
    _merge_pairs(
        out.device,
        (-(-lse.numel() // constants.vectors), 1, 1),
        (out_a, lse_a, out_b, lse_b, out, lse),
        (lse.numel(), *lse_a.stride(), *lse_b.stride()),
        (out_a.stride(), out_b.stride(), constants),
    )


def _merge_shape(depth: int, padded_dim: int) -> tuple[int, int]:
    """The heads of one program, and the slots that it loads at once: more, if rows have many."""
    floats, unroll = (512, 4) if depth <= 8 else (256, 16) if depth <= 24 else (128, 32)
    return max(floats // padded_dim, 1), unroll


@lru_cache(maxsize=256)
def _configure(
    geometry: Geometry,
    shape: TileShape,
    gpu: Gpu,
    itemsize: int,
    k_strides: tuple[int, ...],
    v_strides: tuple[int, ...],
) -> tuple[Constants, dict[str, int]]:
    """The kernels' constants, and the compiler's options for `attend_items`."""
    if itemsize == 4:  # float32 has no matrix unit to feed, and needs the room
        shape = shape._replace(stages=1, resident=1, warps=8)
    constants = Constants(
        q_heads=geometry.q_heads,
        group=geometry.group,
        head_dim=geometry.head_dim,
        padded_dim=geometry.padded_dim,
        block_size=geometry.block_size,
        k_strides=k_strides,
        v_strides=v_strides,
        lanes=shape.lanes,
        lanes_per_row=shape.lanes_per_row(geometry),
        programs_per_group=shape.programs_per_group(geometry),
        programs_per_item=shape.programs_per_item(geometry),
        step_tokens=shape.step_tokens,
        span_tokens=span_tokens(shape.step_tokens, geometry.block_size),
        step_width=step_width(shape.step_tokens, geometry.block_size),
        stages=shape.stages,
        slot_width=-(-geometry.q_heads * (geometry.head_dim + 1) // 32) * 32,
        overlap=gpu.capability >= 90 and not interpreting(),
    )
    registers = _REGISTERS // (shape.resident * shape.warps * 32) // 8 * 8
    options = {
        "num_warps": shape.warps,
        "maxnreg": min(registers, 255),
        "launch_pdl": constants.overlap,
    }
    return constants, options
