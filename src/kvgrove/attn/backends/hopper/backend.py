"""The backend for Hopper GPUs: a warp-specialised CUDA kernel, for 16-bit queries."""

from kvgrove.attn.plan.spec import HOPPER_ITERATION_TOKENS, HeadShape, PlanOptions, TileConfig
from kvgrove.runtime.gpu import Gpu

HOPPER_FOLDED_DIM = 128  # the widest accumulator that it can hold twice, for deterministic mode


def tile_configs(heads: HeadShape, options: PlanOptions, gpu: Gpu | None) -> tuple[TileConfig, ...]:
    aligned = heads.head_dim % 8 == heads.block_size % 8 == 0
    folds = heads.head_dim <= HOPPER_FOLDED_DIM or not options.deterministic
    if not (gpu and gpu.hopper and aligned and folds):
        return ()
    # Shorter KV tiles share more, but which of them make an iteration depends on the batch.
    block_n = HOPPER_ITERATION_TOKENS // (1 if options.deterministic else 2)
    return (TileConfig(64 if heads.latent else 128, block_n, hopper=True),)
