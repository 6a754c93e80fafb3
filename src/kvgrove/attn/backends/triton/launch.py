"""Attention and merging on the Triton backend. The arguments are already checked."""

from functools import lru_cache
from typing import NamedTuple

import torch

from kvgrove.attn.args import Call
from kvgrove.attn.backends.triton.backend import MERGE_SHAPES
from kvgrove.attn.backends.triton.kernels.attend import attend_items
from kvgrove.attn.backends.triton.kernels.merge import merge_pairs, merge_partials
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import NARROW_BLOCK_M, NO_WINDOW, PlanSpec, TileConfig, padded_width
from kvgrove.attn.plan.tables import fragment_tokens, partial_width
from kvgrove.attn.repeats import Addresses, Repeat
from kvgrove.cache.kernels.rows import FP8_NAMES
from kvgrove.runtime.environment import interpreting
from kvgrove.runtime.gpu import Gpu, describe_gpu
from kvgrove.runtime.launch import Launcher

_attend_items = Launcher(attend_items)
_merge_partials = Launcher(merge_partials)
_merge_pairs = Launcher(merge_pairs)

_REGISTERS = 65536  # in a multiprocessor

Form = tuple[int, tuple[int, ...]]  # a cache's width and strides


class Constants(NamedTuple):
    """What `attend_items` is compiled for. No batch changes any of it."""

    q_heads: int
    group: int
    block_size: int
    k_dim: int
    k_strides: tuple[int, ...]
    v_dim: int
    v_strides: tuple[int, ...]
    pe_dim: int
    pe_strides: tuple[int, ...]
    fp8: str | None
    capped: bool
    windowed: bool
    deterministic: bool
    fixed: bool  # whether programs follow chains and trust no index, as in a fixed launch
    sliced: bool  # whether several programs share the lanes of a band
    block_m: int
    heads_per_program: int
    programs_per_group: int
    programs_per_item: int
    block_n: int
    fragment_tokens: int
    kv_tile_width: int
    stages: int
    partial_width: int  # floats in one query's partial result
    overlap: bool  # whether a kernel may start before the last has finished


class MergeConstants(NamedTuple):
    """What `merge_partials` is compiled for. No tile config changes any of it."""

    q_heads: int
    group: int
    v_dim: int
    fp8: str | None
    partial_width: int
    overlap: bool


class PairConstants(NamedTuple):
    """What `merge_pairs` is compiled for."""

    heads: int
    head_dim: int
    vectors: int  # that one program merges


def attend(call: Call, plan: PlanData) -> Repeat | None:
    """Returns how to make the same launches on other tensors. The scale must be positive."""
    q, k, v, q_pe, k_pe, scale, softcap, sinks, k_scale, v_scale, out, lse = call
    device, layout, tokens = q.device, plan.layout, q.shape[0]
    gpu = describe_gpu(device)
    forms = [None if each is None else _form(each) for each in (k, v, k_pe)]
    constants, merging, compiling = _configure(
        plan.spec,
        gpu,
        q.itemsize,
        k.dtype,
        bool(softcap),
        bool(layout.fixed),
        *forms,
    )
    blocks = min(each.shape[0] for each in (k, v, k_pe) if each is not None)
    if constants.fp8:
        k = k.view(torch.uint8)
        v, k_pe = (None if each is None else each.view(torch.uint8) for each in (v, k_pe))
    buffer = plan.buffer_for(device)
    partial = torch.empty(
        layout.partials * constants.partial_width, dtype=torch.float32, device=device
    )

    # What is absent points to the scratch space, so that its absence needs no binary of its own.
    lse, lse_stride = (partial, 0) if lse is None else (lse, constants.q_heads)
    k_scales, v_scales = (partial if s.tensor is None else s.tensor for s in (k_scale, v_scale))
    slices = plan.spec.config.block_m // constants.block_m
    grid = (layout.workers * constants.programs_per_item, slices, 1)
    tensors = (q, k, v, q_pe, k_pe, out, lse, partial, sinks, k_scales, v_scales, buffer)
    sizes = (layout.queries_at, layout.kv_tiles_at, tokens, min(blocks, 2**31 - 1), lse_stride)
    scales = (k_scale.stride, v_scale.stride, k_scale.number, v_scale.number, scale, softcap or 1.0)
    strides = (q.stride(), None if q_pe is None else q_pe.stride(), out.stride(), constants)
    start_attend = _attend_items(device, grid, tensors, sizes + scales, strides, **compiling)

    depth = plan.merge_depth(tokens)
    floats, unroll = next(config for most, config in MERGE_SHAPES.items() if depth <= most)
    heads = max(floats // padded_width(constants.v_dim), 1)
    merge_grid = (min(layout.merges, tokens), -(-constants.q_heads // heads), 1)
    merges = (layout.merges_at, layout.sources_at, layout.merges)
    scalars = (*merges, tokens, lse_stride, v_scale.stride, v_scale.number)
    merge_layout = (out.stride(), merging, heads, unroll)
    start_merge = _merge_partials(
        device,
        merge_grid,
        (partial, out, lse, sinks, v_scales, buffer),
        scalars,
        merge_layout,
        launch_pdl=constants.overlap,
        enable_fp_fusion=False,
    )
    if start_attend is None:
        return None
    rest, merge_rest = sizes + scales + strides, scalars + merge_layout

    def start(at: Addresses, stream: int) -> None:
        start_attend(grid, stream, at + rest)
        if start_merge is not None:
            *_, out, lse, partial, sinks, _, v_scales, plan = at
            merged = (partial, out, lse, sinks, v_scales, plan)
            start_merge(merge_grid, stream, merged + merge_rest)

    return Repeat.of(start, q, out, partial)


def merge(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    _, heads, head_dim = out.shape
    constants = PairConstants(heads, head_dim, vectors=max(2048 // padded_width(head_dim), 1))
    _merge_pairs(
        out.device,
        (-(-lse.numel() // constants.vectors), 1, 1),
        (out_a, lse_a, out_b, lse_b, out, lse),
        (lse.numel(), *lse_a.stride(), *lse_b.stride()),
        (out_a.stride(), out_b.stride(), constants),
    )


def _form(cache: torch.Tensor) -> Form:
    """The stride of a lone head is never used, so it must not cause a compile."""
    (_, _, heads, width), (block, token, head, element) = cache.shape, cache.stride()
    return width, (block, token, head if heads > 1 else 0, element)


@lru_cache(maxsize=256)
def _configure(
    spec: PlanSpec,
    gpu: Gpu,
    itemsize: int,
    stored: torch.dtype,
    capped: bool,
    fixed: bool,
    k: Form,
    v: Form | None,
    pe: Form | None,
) -> tuple[Constants, MergeConstants, dict[str, int]]:
    """The kernels' constants, and the compiler's options for `attend_items`."""
    heads, options, config = spec
    v, pe = v or k, pe or (0, ())
    config = _adapt(config, itemsize, wide_values=padded_width(v[0]) > heads.padded_dim)
    constants = Constants(
        heads.q_heads,
        heads.group,
        heads.block_size,
        *k,
        *v,
        *pe,
        fp8=FP8_NAMES.get(stored),
        capped=capped,
        windowed=options.window < NO_WINDOW,
        deterministic=bool(options.deterministic),
        fixed=bool(fixed or config.hopper),
        sliced=bool(config.hopper),
        block_m=NARROW_BLOCK_M if config.hopper else config.block_m,
        heads_per_program=config.heads_per_program(heads),
        programs_per_group=config.programs_per_group(heads),
        programs_per_item=config.programs_per_item(heads),
        block_n=config.block_n,
        fragment_tokens=fragment_tokens(config.block_n, heads.block_size),
        kv_tile_width=spec.kv_tile_width,
        stages=config.stages,
        partial_width=partial_width(heads.q_heads, v[0]),
        overlap=gpu.capability >= 90 and not interpreting(),
    )
    registers = _REGISTERS // (config.resident * config.warps * 32) // 8 * 8
    compiling = {
        "num_warps": config.warps,
        "maxnreg": min(registers, 255),
        "launch_pdl": constants.overlap,
        "enable_fp_fusion": False,
    }
    merging = MergeConstants._make(getattr(constants, name) for name in MergeConstants._fields)
    return constants, merging, compiling


def _adapt(config: TileConfig, itemsize: int, wide_values: bool) -> TileConfig:
    """A plan's shape is meant for 16-bit values, no wider than the keys. Others need more room."""
    if config.hopper:  # whose slices skip steps, and so have no pipeline
        return config._replace(stages=1, resident=1, warps=8 if itemsize == 4 else 4)
    if itemsize == 4:  # which has no matrix unit to feed
        return config._replace(stages=1, resident=1, warps=8)
    return config._replace(stages=2, resident=1) if wide_values else config
