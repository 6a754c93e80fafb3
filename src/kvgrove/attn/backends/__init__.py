"""The backends, which follow a plan. The first one that can do something does it."""

from kvgrove.attn.backends import reference
from kvgrove.attn.backends.hopper import backend as hopper
from kvgrove.attn.backends.triton import backend as triton
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, TileConfig
from kvgrove.runtime.gpu import Gpu

BACKENDS = (hopper, triton, reference)


def tile_configs(heads: HeadShape, options: PlanOptions, gpu: Gpu | None) -> tuple[TileConfig, ...]:
    """A wide config, which suits any batch, and perhaps a narrow one."""
    return next(filter(None, (each.tile_configs(heads, options, gpu) for each in BACKENDS)))
