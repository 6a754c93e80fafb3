"""The portable backend: Triton kernels, for any GPU and for Triton's interpreter."""

from kvgrove.attn.backends.base import AttentionArgs, Launch, State
from kvgrove.attn.backends.triton.configs import wide_and_narrow
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, TileConfig
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.gpu import Gpu


def tile_configs(heads: HeadShape, options: PlanOptions, gpu: Gpu | None) -> tuple[TileConfig, ...]:
    if gpu is None:
        return ()
    wide, narrow = wide_and_narrow(heads.padded_dim, gpu)
    return (wide,) if options.deterministic or heads.group > narrow.block_m else (wide, narrow)


def supports(args: AttentionArgs, plan: PlanData) -> bool:
    """In float32, the tiles of a plan for MLA leave no room for values beside the keys."""
    too_large = plan.spec.heads.latent and not args.mla and args.q.itemsize == 4
    return uses_triton(args.q.device) and not too_large


def prepare(args: AttentionArgs, plan: PlanData) -> Launch:
    from kvgrove.attn.backends.triton.launch import TritonLaunch

    return TritonLaunch(args, plan).run


def merge_states(a: State, b: State, merged: State) -> None:
    from kvgrove.attn.backends.triton.launch import merge_states

    merge_states(a, b, merged)
