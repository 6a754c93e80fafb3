"""`warmup`: compile all that a model's attention can need, before the first batch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.attn.backends import tile_configs
from kvgrove.attn.backends.triton.configs import MERGE_SHAPES
from kvgrove.attn.ops import attention, merge_states, mla_attention
from kvgrove.attn.plan.limits import MAX_ROPE_DIM
from kvgrove.attn.plan.plan import Plan, PlanData
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, PlanSpec
from kvgrove.attn.planner import blank_plan, gpu_for, plan_on_device, plan_on_host
from kvgrove.attn.planning.capacity import Capacity
from kvgrove.attn.planning.inputs import (
    check_device_batch,
    check_heads,
    check_host_batch,
    check_options,
    plans_on_device,
)
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.checks import FLOAT_DTYPES


def warmup(
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    dtype: torch.dtype | None = None,
    caches: tuple[Tensor, Tensor] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    causal: bool = True,
    deterministic: bool = False,
    share: bool = True,
    device: torch.device | str | int | None = None,
) -> None:
    """Compile the planners and kernels for one kind of layer, so that no batch has to.

    Args:
        dtype: of the queries. By default the caches', or float16 if those are FP8 or not given.
        caches: one layer's (K, V), or MLA's (ckv, kpe), as they will be passed. Kernels depend on
            their dtype, widths and strides; nothing is written to them. By default they are
            dense and of `dtype`, and a lone KV head wider than 256 is MLA's, with a rotary part
            of 64.

    The rest is as for `plan` and `attention`. Call it again for layers that differ in any of it.
    """
    heads = check_heads(num_q_heads, num_kv_heads, head_dim, block_size)
    options = check_options(window, causal, deterministic, share)
    if caches is not None and not (len(caches) == 2 and all(map(torch.is_tensor, caches))):
        raise TypeError("caches must be a pair of tensors")
    if dtype is None:
        dtype = caches[0].dtype if caches and caches[0].itemsize > 1 else torch.float16
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be float16, bfloat16 or float32, got {dtype}")
    target = resolve_device(caches[0].device if caches is not None and device is None else device)
    zeros = partial(torch.zeros, dtype=dtype, device=target)
    if caches is None and heads.latent:
        both = zeros(1, block_size, head_dim)
        caches = both[..., :-MAX_ROPE_DIM], both[..., -MAX_ROPE_DIM:]
    elif caches is None:
        caches = (zeros(1, block_size, num_kv_heads, head_dim),) * 2

    attend: Callable[..., Any]
    if caches[0].ndim == 3:
        q_nope, q_pe = (zeros(1, num_q_heads, cache.shape[-1]) for cache in caches)
        attend = partial(mla_attention, q_nope, q_pe, *caches)
    else:
        attend = partial(attention, zeros(1, num_q_heads, head_dim), *caches)

    for plan in _plans_of_every_kind(heads, options, target):
        result = attend(Plan(plan), 1.0, softcap=softcap, sinks=sinks, return_lse=True)
    merge_states(*result, *result)


def _plans_of_every_kind(
    heads: HeadShape, options: PlanOptions, device: torch.device
) -> Iterator[PlanData]:
    """Plans for one row of one token that between them use every loop and binary."""
    gpu, size = gpu_for(device), Capacity(1, 1, 1)
    configs = tile_configs(heads, options, gpu)
    fixed = blank_plan(PlanSpec(heads, options, configs[0]), size, gpu, (device,))
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    if gpu and plans_on_device(table, device):
        given = check_device_batch(table, [1], None, heads.block_size, options.causal)
        plan_on_device(fixed, given, size, gpu)
    for kind in (np.int32, np.int64):  # Numba compiles for each
        batch = check_host_batch(np.zeros((1, 1), kind), [1], [1], heads, options)
        yield plan_on_host(fixed, batch, gpu)

    for config in configs:
        plan = plan_on_host(
            blank_plan(PlanSpec(heads, options, config), size, gpu, (device,)), batch, gpu
        )
        for depth in MERGE_SHAPES:
            plan.describe(
                plan.layout._replace(merge_depth=depth, fixed=False, workers=1), plan.stats
            )
            yield plan
