"""Measures attention on one batch: checked first, then timed beside the alternatives."""

from dataclasses import dataclass
from functools import partial

import torch

from kvgrove.bench.peers.fa3 import fa3_variants
from kvgrove.bench.peers.flashinfer import flashinfer_backends, kvgrove_wrapper
from kvgrove.bench.peers.xqa import flashinfer_xqa
from kvgrove.bench.reference import gather_and_sdpa, relative_error
from kvgrove.bench.workload import Attend, Workload
from kvgrove.runtime.timing import ceilings, device_time, device_times, host_time, wall_time
from kvgrove.workloads.batches import Batch

# Each has a field in `Result`, which ends in _us.
LABELS = {
    "floor": "floor",
    "kvgrove": "kvgrove",
    "unshared": "unshared",
    "plain": "plain",
    "wrapper": "wrapper",
    "sdpa": "gather+SDPA",
    "flashinfer": "FlashInfer",
    "xqa": "XQA",
    "fa3": "FA3",
}

# Relative to float64. Rounding the output alone costs about a fifth of this.
_TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}
_FA3_FP8_TOLERANCE = 0.1  # it rounds the queries and the probabilities to FP8 too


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
    plan_us: float  # by the host's clock, upload included; or the GPU's time, if it plans
    floor_us: float
    kvgrove_us: float
    unshared_us: float | None  # kvgrove with share=False
    plain_us: float | None  # kvgrove without the FP8, determinism or device planning asked for
    wrapper_us: float | None  # kvgrove behind FlashInfer's interface
    sdpa_us: float | None  # a gather and PyTorch's attention for each row
    flashinfer_us: float | None  # its fastest backend
    flashinfer_backend: str | None
    baseline: str  # the contender that `speedup` is against: the fastest peer, if there is one
    speedup: float
    xqa_us: float | None  # FlashInfer's XQA decode, which `flashinfer_us` leaves out
    call_us: float | None  # the host's time to queue one eager call on a GPU
    fa3_us: float | None  # vLLM's FlashAttention 3, the faster of the ways that vLLM runs it
    plan_call_us: float | None  # the host's time to queue planning on the GPU


def measure(
    batch: Batch,
    workload: Workload,
    seed: int,
    wrapper: bool = False,
    *,
    xqa: bool = False,
    unshared: bool = True,
) -> Result:
    """Run every contender that this machine has on the same random data.

    Without `unshared`, that contender runs only where there is no other baseline.
    """
    device, dtype = workload.device, workload.dtype
    make_plan = workload.planning(batch)
    plan = make_plan()
    stats = plan.stats
    if stats.attended == 0:
        raise ValueError(f"{batch.name} has no tokens to attend to")
    limits = ceilings(device, dtype)
    q, caches = workload.random_data(batch, seed)

    flashinfer, fa3 = flashinfer_backends(batch, workload), fa3_variants(batch, workload, q)
    peers = flashinfer | fa3
    contenders: dict[str, Attend] = {"kvgrove": partial(workload.attend, plan)}
    if device.type == "cpu" and not (workload.fp8 or workload.heads.latent):
        rows = (batch.table, batch.lengths, workload.query_lens(batch))
        contenders["sdpa"] = lambda q, k, v: gather_and_sdpa(q, k, v, *rows)
    elif unshared or not peers:
        contenders["unshared"] = partial(workload.attend, workload.planning(batch, share=False)())
    if wrapper:
        contenders["wrapper"] = kvgrove_wrapper(batch, workload)
    if xqa:
        contenders["xqa"] = flashinfer_xqa(batch, workload)
    calls = {
        name: [partial(attend, q, *cache) for cache in caches]
        for name, attend in (contenders | peers).items()
    }
    if (plain := Workload(workload.heads, dtype, device, workload.queries)) != workload:
        attend = partial(plain.attend, plain.planning(batch)(), q)
        calls["plain"] = [partial(attend, k.to(dtype), v.to(dtype)) for k, v in caches]

    exact = workload.exact(batch, q, caches[0])
    for name, (first, *_) in calls.items():
        allowed = _FA3_FP8_TOLERANCE if workload.fp8 and name in fa3 else _TOLERANCE[dtype]
        if not (error := relative_error(first(), exact)) <= allowed:
            raise ValueError(
                f"{name} is wrong on {batch.name}, so nothing was timed: its relative error is "
                f"{error:.2g}, and at most {allowed:.2g} is allowed"
            )
    output = calls["kvgrove"][0]()

    times = device_times(device, calls)
    if backend := min(flashinfer, key=times.__getitem__, default=None):
        times["flashinfer"] = times[backend]
    if fa3:
        times["fa3"] = min(times[name] for name in fa3)
    fastest_first = sorted(times.keys() & {"flashinfer", "fa3"}, key=times.__getitem__)
    baseline = next(name for name in (*fastest_first, "sdpa", "unshared") if name in times)
    if workload.plans_on_device:
        plan_us = device_time(device, [make_plan])
    else:
        plan_us = wall_time(device, make_plan, calls_per_repeat=1, repeats=31)
    eager = workload.attending(plan, q, *caches[0])
    return Result(
        batch=batch.name,
        rows=len(batch.lengths),
        attended_tokens=stats.attended,
        distinct_tokens=stats.distinct,
        loaded_tokens=stats.loaded,
        relative_error=relative_error(output, exact),
        largest_error=(output - exact).abs().max().item(),
        plan_us=plan_us,
        floor_us=limits.floor(*workload.work(batch, stats.distinct)),
        kvgrove_us=times["kvgrove"],
        unshared_us=times.get("unshared"),
        plain_us=times.get("plain"),
        wrapper_us=times.get("wrapper"),
        sdpa_us=times.get("sdpa"),
        flashinfer_us=times.get("flashinfer"),
        flashinfer_backend=backend,
        baseline=baseline,
        speedup=times[baseline] / times["kvgrove"],
        xqa_us=times.get("xqa"),
        call_us=host_time(device, eager) if device.type == "cuda" else None,
        fa3_us=times.get("fa3"),
        plan_call_us=host_time(device, make_plan) if workload.plans_on_device else None,
    )
