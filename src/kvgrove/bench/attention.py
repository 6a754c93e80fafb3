"""Measures decode attention on one batch: checked first, then timed beside the alternatives."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

import kvgrove as kg
from kvgrove.attn.shapes import Geometry
from kvgrove.bench.batches import Batch
from kvgrove.bench.reference import exact_attention, gather_and_sdpa, relative_error
from kvgrove.bench.timing import ceilings, cold_copies, device_time, wall_time

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # q, K, V -> output

# Relative to float64. Rounding the output alone costs about a fifth of this.
_TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}
_FLASHINFER_WORKSPACE_BYTES = 2**28


@dataclass(frozen=True)
class Result:
    """Times are in microseconds. A contender that could not run has None."""

    batch: str
    rows: int
    attended_tokens: int
    distinct_tokens: int
    loaded_tokens: int
    relative_error: float
    largest_error: float
    plan_us: float  # by the host's clock, upload included
    floor_us: float
    kvgrove_us: float
    unshared_us: float | None  # kvgrove with share=False
    sdpa_us: float | None  # a gather and PyTorch's attention for each row
    flashinfer_us: float | None  # its tensor-core decode
    baseline: str  # the contender that `speedup` is against
    speedup: float


def measure(
    batch: Batch, geometry: Geometry, dtype: torch.dtype, device: torch.device, seed: int
) -> Result:
    """Run every contender that this machine has on the same random data."""
    make_plan = partial(
        kg.plan,
        torch.from_numpy(batch.table),
        torch.from_numpy(batch.lengths),
        num_q_heads=geometry.q_heads,
        num_kv_heads=geometry.kv_heads,
        head_dim=geometry.head_dim,
        block_size=geometry.block_size,
        device=device,
    )
    plan = make_plan()
    if plan.stats.attended == 0:
        raise ValueError(f"{batch.name} has no tokens to attend to")
    limits = ceilings(device, dtype)
    q, caches = _random_data(batch, geometry, dtype, device, seed)

    contenders: dict[str, Attend] = {"kvgrove": partial(kg.attention, plan=plan)}
    if device.type == "cpu":
        contenders["sdpa"] = partial(gather_and_sdpa, table=batch.table, lengths=batch.lengths)
    else:
        contenders["unshared"] = partial(kg.attention, plan=make_plan(share=False))
        if _flashinfer_can_run(batch, geometry, dtype):
            contenders["flashinfer"] = _plan_flashinfer(batch, geometry, dtype, device)

    exact, _ = exact_attention(q, *caches[0], batch.table, batch.lengths)
    outputs = {name: attend(q, *caches[0]) for name, attend in contenders.items()}
    for name, output in outputs.items():
        if not (error := relative_error(output, exact)) <= _TOLERANCE[dtype]:
            raise ValueError(
                f"{name} is wrong on {batch.name}, so nothing was timed: its relative error is "
                f"{error:.2g}, and at most {_TOLERANCE[dtype]:.2g} is allowed"
            )

    times = {
        name: device_time(device, [partial(attend, q, *cache) for cache in caches])
        for name, attend in contenders.items()
    }
    baseline = next(name for name in ("flashinfer", "sdpa", "unshared") if name in times)
    return Result(
        batch=batch.name,
        rows=len(batch.lengths),
        attended_tokens=plan.stats.attended,
        distinct_tokens=plan.stats.distinct,
        loaded_tokens=plan.stats.loaded,
        relative_error=relative_error(outputs["kvgrove"], exact),
        largest_error=(outputs["kvgrove"] - exact).abs().max().item(),
        plan_us=wall_time(device, make_plan, calls_per_repeat=1, repeats=31),
        floor_us=limits.floor(*work(plan.stats.attended, plan.stats.distinct, geometry, dtype)),
        kvgrove_us=times["kvgrove"],
        unshared_us=times.get("unshared"),
        sdpa_us=times.get("sdpa"),
        flashinfer_us=times.get("flashinfer"),
        baseline=baseline,
        speedup=times[baseline] / times["kvgrove"],
    )


def work(attended: int, distinct: int, geometry: Geometry, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of K and V that any method must read, and the arithmetic that it must do."""
    return (
        2 * distinct * geometry.kv_heads * geometry.head_dim * dtype.itemsize,
        4 * attended * geometry.q_heads * geometry.head_dim,
    )


def _random_data(
    batch: Batch, geometry: Geometry, dtype: torch.dtype, device: torch.device, seed: int
) -> tuple[torch.Tensor, Sequence[tuple[torch.Tensor, torch.Tensor]]]:
    """Queries, and enough (K, V) caches that a call finds its own cold, as a layer does."""
    shape = (2, batch.num_blocks, geometry.block_size, geometry.kv_heads, geometry.head_dim)
    cache_bytes = int(np.prod(shape, dtype=object)) * dtype.itemsize
    if cache_bytes > (memory := _memory_bytes(device)) // 2:
        raise ValueError(
            f"{batch.name} needs a cache of {cache_bytes / 2**30:,.1f} GiB, which is more than "
            f"half of the {memory / 2**30:,.1f} GiB on {device}; take a smaller batch"
        )
    generator = torch.Generator(device).manual_seed(seed)
    draw = partial(torch.randn, dtype=dtype, device=device, generator=generator)
    caches = [draw(shape) for _ in range(cold_copies(device, cache_bytes))]
    q = draw((len(batch.lengths), geometry.q_heads, geometry.head_dim))
    return q, [(cache[0], cache[1]) for cache in caches]


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):
        return 2**63
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _flashinfer_can_run(batch: Batch, geometry: Geometry, dtype: torch.dtype) -> bool:
    return (
        find_spec("flashinfer") is not None
        and dtype.itemsize == 2
        and geometry.head_dim in (64, 128, 256)
        and bool(batch.lengths.all())
    )


def _plan_flashinfer(
    batch: Batch, geometry: Geometry, dtype: torch.dtype, device: torch.device
) -> Attend:
    import flashinfer

    blocks = -(-batch.lengths // batch.block_size)
    used = np.arange(batch.table.shape[1]) < blocks[:, None]
    workspace = torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    indices = partial(torch.tensor, dtype=torch.int32)
    wrapper.plan(
        indices(np.append(0, blocks.cumsum())),
        indices(batch.table[used], device=device),
        indices((batch.lengths - 1) % batch.block_size + 1),
        *geometry,
        q_data_type=dtype,
    )
    return lambda q, k_cache, v_cache: wrapper.run(q, (k_cache, v_cache))
