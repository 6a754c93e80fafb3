"""Configures and launches the Triton kernels."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvgrove.attn.backends.base import (
    AttentionArgs,
    KernelLaunch,
    State,
    keep_if_capturing,
    stride_and_number,
)
from kvgrove.attn.backends.triton.configs import MERGE_SHAPES, adapt
from kvgrove.attn.backends.triton.kernels.attend import attend_items
from kvgrove.attn.backends.triton.kernels.merge import merge_pairs, merge_partials
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import NARROW_BLOCK_M, NO_WINDOW, PlanSpec, padded_width
from kvgrove.attn.plan.tables import fragment_tokens, partial_width
from kvgrove.cache.fp8 import as_bytes
from kvgrove.cache.kernels.rows import FP8_NAMES
from kvgrove.runtime.gpu import Gpu, describe_gpu
from kvgrove.runtime.internals import Start
from kvgrove.runtime.launch import Launcher

_attend_items = Launcher(attend_items)
_merge_partials = Launcher(merge_partials)
_merge_pairs = Launcher(merge_pairs)

_REGISTERS = 65536  # in a multiprocessor

P = TypeVar("P")  # a tensor, or its address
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
    segment_tokens: int
    fixed: bool  # whether CTAs follow work lists and trust no index, as in a fixed launch
    sliced: bool  # whether several CTAs share a query tile
    block_m: int
    heads_per_cta: int
    ctas_per_group: int
    ctas_per_item: int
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
    vectors: int  # that one CTA merges


class TritonLaunch(KernelLaunch):
    """`attend_items`, then `merge_partials`."""

    def __init__(self, args: AttentionArgs, plan: PlanData) -> None:
        super().__init__(args, plan)
        q, caches, layout, tokens = args.q, args.caches, plan.layout, args.q.shape[0]
        kind = (q.itemsize, args.k.dtype, args.mla, bool(args.softcap), bool(layout.fixed))
        constants, merging, self._options = _configure(
            plan.spec, describe_gpu(self.device), *kind, *map(_form, caches)
        )
        blocks = min(2**31 - 1, *[each.shape[0] for each in caches])
        lse_stride = constants.q_heads if args.return_lse else 0
        k_stride, k_scale = stride_and_number(args.k_scale)
        v_stride, v_scale = stride_and_number(args.v_scale)

        slices = plan.spec.config.block_m // constants.block_m
        self._grid = (layout.workers * constants.ctas_per_item, slices, 1)
        self._scalars = (
            *(layout.queries_at, layout.kv_tiles_at, tokens, blocks, lse_stride),
            *(k_stride, v_stride, k_scale, v_scale, args.scale, args.softcap or 1.0),
        )
        q_pe_strides = None if args.q_pe is None else args.q_pe.stride()
        self._layout = (q.stride(), q_pe_strides, args.out_strides, constants)

        depth = plan.merge_depth(tokens)
        floats, unroll = next(shape for most, shape in MERGE_SHAPES.items() if depth <= most)
        heads = max(floats // padded_width(constants.v_dim), 1)
        self._merge_grid = (min(layout.merges, tokens), -(-constants.q_heads // heads), 1)
        merges = (layout.merges_at, layout.sources_at, layout.merges)
        self._merge_scalars = (*merges, tokens, lse_stride, v_stride, v_scale)
        self._merge_layout = (args.out_strides, merging, heads, unroll)
        self._attend: Start | None = None
        self._merge: Start | None = None

    def run(self, args: AttentionArgs, plan: PlanData, out: Tensor, lse: Tensor | None) -> None:
        if self._attend is not None:
            return KernelLaunch.run(self, args, plan, out, lse)
        # Triton needs tensors to find a binary, and its interpreter always does.
        device, partials = self.device, out.new_empty(self.partial_bytes // 4, dtype=torch.float32)
        if out.is_cuda:
            keep_if_capturing(args, plan)
        buffer, lse = plan.buffer_for(device), partials if lse is None else lse
        attending, merging = _pointers(args, buffer, out, lse, partials, as_bytes)
        attend = _attend_items(
            device, self._grid, attending, self._scalars, self._layout, **self._options
        )
        options = {name: self._options[name] for name in ("launch_pdl", "enable_fp_fusion")}
        self._merge = _merge_partials(
            device, self._merge_grid, merging, self._merge_scalars, self._merge_layout, **options
        )
        self._attend = attend

    def start(
        self, args: AttentionArgs, plan: int, out: int, lse: int, partials: int, stream: int
    ) -> None:
        attending, merging = _pointers(args, plan, out, lse or partials, partials, Tensor.data_ptr)
        if self._attend is not None:
            self._attend(self._grid, stream, attending + self._scalars + self._layout)
        if self._merge is not None:
            arguments = merging + self._merge_scalars + self._merge_layout
            self._merge(self._merge_grid, stream, arguments)


def _pointers(
    args: AttentionArgs, plan: P, out: P, lse: P, partials: P, at: Callable[[Tensor], P]
) -> tuple[tuple[P | None, ...], tuple[P | None, ...]]:
    """The leading arguments of the two kernels, with each tensor in the form that `at` gives it.

    An absent LSE or scale points to the partials, so that its absence needs no binary of its own.
    """
    q, k, v = at(args.q), at(args.k), None if args.v is None else at(args.v)
    q_pe, k_pe = (None, None) if args.q_pe is None else (at(args.q_pe), at(args.k_pe))
    sinks = None if args.sinks is None else at(args.sinks)
    k_scales = at(args.k_scale) if hasattr(args.k_scale, "data_ptr") else partials
    v_scales = at(args.v_scale) if hasattr(args.v_scale, "data_ptr") else partials
    return (
        (q, k, v, q_pe, k_pe, out, lse, partials, sinks, k_scales, v_scales, plan),
        (partials, out, lse, sinks, v_scales, plan),
    )


def merge_states(a: State, b: State, merged: State) -> None:
    (out_a, lse_a), (out_b, lse_b), (out, lse) = a, b, merged
    _, heads, head_dim = out.shape
    constants = PairConstants(heads, head_dim, vectors=max(2048 // padded_width(head_dim), 1))
    _merge_pairs(
        out.device,
        (-(-lse.numel() // constants.vectors), 1, 1),
        (out_a, lse_a, out_b, lse_b, out, lse),
        (lse.numel(), *lse_a.stride(), *lse_b.stride()),
        (out_a.stride(), out_b.stride(), constants),
    )


def _form(cache: Tensor) -> Form:
    """The stride of a lone head is never used, so it must not cause a compile."""
    (_, _, heads, width), (block, token, head, element) = cache.shape, cache.stride()
    return width, (block, token, head if heads > 1 else 0, element)


@lru_cache(maxsize=256)
def _configure(
    spec: PlanSpec,
    gpu: Gpu,
    itemsize: int,
    stored: torch.dtype,
    mla: bool,
    capped: bool,
    fixed: bool,
    k: Form,
    second: Form = (0, ()),
) -> tuple[Constants, MergeConstants, dict[str, int]]:
    """The kernels' constants, and the compiler's options for `attend_items`."""
    heads, options, config = spec
    v, pe = (k, second) if mla else (second, (0, ()))
    wide_values = padded_width(v[0]) > heads.padded_dim or (heads.latent and not mla)
    config = adapt(config, itemsize, wide_values)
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
        segment_tokens=heads.segment_tokens,
        fixed=bool(fixed or config.hopper),
        sliced=bool(config.hopper),
        block_m=NARROW_BLOCK_M if config.hopper else config.block_m,
        heads_per_cta=config.heads_per_cta(heads),
        ctas_per_group=config.ctas_per_group(heads),
        ctas_per_item=config.ctas_per_item(heads),
        block_n=config.block_n,
        fragment_tokens=fragment_tokens(config.block_n, heads.block_size),
        kv_tile_width=spec.kv_tile_width,
        stages=config.stages,
        partial_width=partial_width(heads.q_heads, v[0]),
        overlap=gpu.has_pdl,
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
