"""The sizes of the Triton kernels' tiles."""

from kvgrove.attn.plan.limits import MAX_HEAD_DIM, MAX_USUAL_DIM
from kvgrove.attn.plan.spec import NARROW_BLOCK_M, TileConfig
from kvgrove.runtime.gpu import Gpu

# For merges of up to so many partials: the floats that one CTA merges, and the partials that
# it loads at once.
MERGE_SHAPES = {2: (2048, 2), 8: (512, 4), 24: (256, 16), 2**30: (128, 32)}


def wide_and_narrow(padded_dim: int, gpu: Gpu) -> tuple[TileConfig, TileConfig]:
    """The wide one is Hopper's smallest matrix instruction.

    GPUs with less shared memory take shorter KV tiles. Any config must also fit it in float32.
    """
    roomy = gpu.shared_bytes >= 228 * 1024
    if padded_dim > MAX_HEAD_DIM:  # MLA's
        narrow = TileConfig(
            NARROW_BLOCK_M, 32 if roomy else 16, stages=3, resident=2 if roomy else 1
        )
        return TileConfig(64, 32, stages=3, warps=8) if roomy else narrow, narrow
    block_n = min(max((8192 if roomy else 4096) // padded_dim, 16), 64)

    def fit(block_m: int, most_resident: int) -> TileConfig:
        if block_m == 64 and roomy:  # an asynchronous product holds its stage one iteration longer
            elements = (block_m + 6 * block_n) * padded_dim
        else:  # the probabilities pass through shared memory
            elements = (block_m + 4 * block_n) * padded_dim + block_m * block_n
        resident = min(max(gpu.shared_bytes // (2 * elements + 1024), 1), most_resident)
        return TileConfig(block_m, block_n, stages=3, resident=resident)

    if padded_dim > MAX_USUAL_DIM:  # whose sums fill the registers of eight warps
        narrow = fit(NARROW_BLOCK_M, most_resident=2)
        wide = fit(64 if roomy else 32, most_resident=1)._replace(warps=8)
        return wide if gpu.shared_bytes >= 164 * 1024 else narrow, narrow
    wide_block_m = 64 if 512 * padded_dim <= gpu.shared_bytes else 32
    wide = fit(wide_block_m, most_resident=3 if padded_dim <= 64 else 2)  # as registers allow
    return wide, fit(NARROW_BLOCK_M, most_resident=4)


def adapt(config: TileConfig, itemsize: int, wide_values: bool) -> TileConfig:
    """A plan's config is meant for 16-bit values no wider than the keys, or for MLA's none."""
    if config.hopper:  # whose slices skip KV tiles, and so have no pipeline
        return config._replace(stages=1, resident=1, warps=8 if itemsize == 4 else 4)
    if itemsize == 4:  # which has no matrix unit to feed
        return config._replace(stages=1, resident=1, warps=8)
    return config._replace(stages=2, resident=1) if wide_values else config
