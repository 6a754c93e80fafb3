"""Launches the CUDA kernels."""

from torch import Tensor

from kvgrove.attn.backends.base import AttentionArgs, KernelLaunch, stride_and_number
from kvgrove.attn.backends.hopper.compile import (
    MERGE_COLUMNS,
    MERGE_THREADS,
    Arguments,
    Variant,
    load,
)
from kvgrove.attn.backends.hopper.tensor_maps import byte_strides, mapper
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.tables import fragment_tokens
from kvgrove.runtime import driver
from kvgrove.runtime.gpu import describe_gpu

_MERGE_RESIDENT = 8  # CTAs on a multiprocessor
_LONG_MERGE = 12  # partials
# Pointers in `Arguments`, each with the argument that may or may not be a tensor for it.
_OPTIONAL = (
    ("q_pe_at", "q_pe"),
    ("sinks", "sinks"),
    ("k_scales", "k_scale"),
    ("v_scales", "v_scale"),
)


class HopperLaunch(KernelLaunch):
    """`attend_items`, then a merge. Both take the `Arguments` of `csrc/arguments.cuh`."""

    def __init__(self, args: AttentionArgs, plan: PlanData) -> None:
        super().__init__(args, plan)
        (heads, _, config), layout = plan.spec, plan.layout
        q, caches, tokens = args.q, args.caches, args.q.shape[0]
        widths = (caches[0].shape[3], caches[1].shape[3])
        sinks = None if args.sinks is None else args.sinks.dtype
        dtypes, capped = (q.dtype, args.k.dtype), bool(args.softcap)
        variant = Variant(plan.spec, *dtypes, args.mla, widths, capped, sinks)
        attend, merge_short, merge_long = load(variant, self.device)
        merge = merge_long if plan.merge_depth(tokens) > _LONG_MERGE else merge_short
        warps = min(layout.merges, tokens) * heads.q_heads * -(-args.v_dim // MERGE_COLUMNS)
        resident = _MERGE_RESIDENT * describe_gpu(self.device).multiprocessors
        self._launches = driver.Launches(
            (attend, layout.workers * config.ctas_per_item(heads)),
            (merge, min(-(-32 * warps // MERGE_THREADS), resident)),
        )

        box_tokens = fragment_tokens(config.block_n, heads.block_size)
        first, second = ((each.shape, byte_strides(each)) for each in caches)
        self._maps = mapper(first, second, args.k.itemsize, box_tokens)
        a = self._numbers = Arguments()
        a.q_token_stride, a.q_head_stride, _ = q.stride()
        a.q_pe_token_stride, a.q_pe_head_stride, _ = (args.q_pe if args.mla else q).stride()
        a.out_token_stride, a.out_head_stride, _ = args.out_strides
        a.k_scale_stride, a.k_scale = stride_and_number(args.k_scale)
        a.v_scale_stride, a.v_scale = stride_and_number(args.v_scale)
        a.queries_at, a.kv_tiles_at = layout.queries_at, layout.kv_tiles_at
        a.merges_at, a.sources_at, a.merges = layout.merges_at, layout.sources_at, layout.merges
        a.tokens, a.scale, a.softcap = tokens, args.scale, args.softcap
        self._optional = [pair for pair in _OPTIONAL if isinstance(getattr(args, pair[1]), Tensor)]

    def start(
        self, args: AttentionArgs, plan: int, out: int, lse: int, partials: int, stream: int
    ) -> None:
        a = Arguments.from_buffer_copy(self._numbers)
        a.maps = self._maps(args.k.data_ptr(), (args.k_pe if args.mla else args.v).data_ptr())
        a.q_at, a.out_at, a.lse, a.partials, a.plan = args.q.data_ptr(), out, lse, partials, plan
        for field, name in self._optional:
            setattr(a, field, getattr(args, name).data_ptr())
        self._launches.queue(stream, a)
