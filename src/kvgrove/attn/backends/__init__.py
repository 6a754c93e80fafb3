"""The backends, which follow a plan. `base.py` has their interface."""

from functools import lru_cache

from kvgrove.attn.backends import reference
from kvgrove.attn.backends.base import Backend
from kvgrove.attn.backends.hopper import backend as hopper_backend
from kvgrove.attn.backends.triton import backend as triton_backend
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, TileConfig
from kvgrove.runtime.gpu import Gpu

# The first one that can do something does it.
BACKENDS: tuple[Backend, ...] = (hopper_backend, triton_backend, reference)


@lru_cache(maxsize=256)
def tile_configs(heads: HeadShape, options: PlanOptions, gpu: Gpu | None) -> tuple[TileConfig, ...]:
    """Those of the backend that a plan is made for."""
    return next(filter(None, (each.tile_configs(heads, options, gpu) for each in BACKENDS)))
