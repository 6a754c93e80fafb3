"""The backend for Hopper GPUs: a warp-specialised CUDA kernel, for 16-bit queries."""

import torch
from torch import Tensor

from kvgrove.attn.backends.base import AttentionArgs, Launch
from kvgrove.attn.backends.hopper.tensor_maps import byte_strides, is_aligned
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import HOPPER_ITERATION_TOKENS, HeadShape, PlanOptions, TileConfig
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.gpu import Gpu


def tile_configs(heads: HeadShape, options: PlanOptions, gpu: Gpu | None) -> tuple[TileConfig, ...]:
    if not (gpu and gpu.hopper and heads.head_dim % 8 == heads.block_size % 8 == 0):
        return ()
    # Shorter KV tiles share more, but which of them make an iteration depends on the batch.
    block_n = HOPPER_ITERATION_TOKENS // (1 if options.deterministic else 2)
    return (TileConfig(64 if heads.wide else 128, block_n, hopper=True),)


def supports(args: AttentionArgs, plan: PlanData) -> bool:
    """A plan knows nothing of dtypes and strides, so its own plans may be beyond the kernel."""
    (heads, _, config), q = plan.spec, args.q
    if not (config.hopper and q.is_cuda and q.itemsize == 2 and uses_triton(q.device)):
        return False
    if len(caches := args.caches) < 2 or (args.mla and not heads.wide):
        return False
    return all(
        cache.numel() and cache.shape[3] % 8 == 0 and is_aligned(cache) and all(byte_strides(cache))
        for cache in caches
    )


def prepare(args: AttentionArgs, plan: PlanData) -> Launch:
    from kvgrove.attn.backends.hopper.launch import HopperLaunch

    if all(each is None or is_aligned(each) for each in (args.q, args.q_pe, args.out)):
        return HopperLaunch(args, plan).run
    # Copies, and not another backend, so that how a query is laid out changes no bit.
    aligned = HopperLaunch(_dense_copy(args), plan)

    @torch.no_grad()
    def launch(args: AttentionArgs, plan: PlanData, out: Tensor, lse: Tensor | None) -> None:
        result = out.new_empty(out.shape)
        aligned.run(_dense_copy(args), plan, result, lse)
        out.copy_(result)

    return launch


def _dense_copy(args: AttentionArgs) -> AttentionArgs:
    q = args.q.clone(memory_format=torch.contiguous_format)
    q_pe = args.q_pe.clone(memory_format=torch.contiguous_format) if args.mla else None
    return args._replace(q=q, q_pe=q_pe, out=None)
