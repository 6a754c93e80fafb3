"""Fits the planner's cost model: times every candidate plan of many batches, then the rates."""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean, geometric_mean
from typing import NamedTuple

import torch

from kvgrove.attn.plan import tables
from kvgrove.attn.plan.plan import Plan, PlanData
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, PlanSpec
from kvgrove.attn.planner import config_table
from kvgrove.attn.planning.cost import Rates, cost_model
from kvgrove.attn.planning.host.balance import full_tile_slowdown, predict
from kvgrove.attn.planning.host.build import HostPlan, every_plan
from kvgrove.attn.planning.inputs import check_host_batch
from kvgrove.bench.measure import require_same
from kvgrove.bench.workload import Workload
from kvgrove.runtime.gpu import Gpu
from kvgrove.runtime.timing import device_times
from kvgrove.runtime.uploads import upload_array
from kvgrove.workloads.batches import Batch
from kvgrove.workloads.random_batches import random_batches

_CACHE_BYTES = 2**28  # the choice of a plan matters most for small batches
_WIDE_HEADS = (  # MLA's and Gemma 4's, in a small model and a large one
    (HeadShape(16, 1, 576, 64), HeadShape(8, 2, 512, 64)),
    (HeadShape(128, 1, 576, 64), HeadShape(32, 4, 512, 64)),
)


class Timing(NamedTuple):
    """A candidate plan as the cost model sees it, and its time."""

    batch: str
    spec: PlanSpec
    busiest: int
    sharers: float
    items: int
    distinct: int
    partials: int
    depth: int
    measured_us: float

    def predicted_us(self, rates: Rates, gpu: Gpu) -> float:
        cost = cost_model(self.spec.config, self.spec.heads, gpu, rates)
        busiest = self.busiest * full_tile_slowdown(cost, self.sharers)
        return predict(cost, busiest, self.items, self.distinct, self.partials, self.depth)


def batches_to_fit(count: int, seed: int) -> Iterator[tuple[Batch, HeadShape]]:
    """A third have prefills. Those with blocks of 64 also run with wide heads, MLA's or not."""
    for mixed, share in ((False, count - count // 3), (True, count // 3)):
        for index, (batch, heads) in enumerate(random_batches(share, seed, _CACHE_BYTES, mixed)):
            yield batch, heads
            if heads.block_size == 64 and not mixed:
                for wide in _WIDE_HEADS[index // 4 % 2]:
                    yield batch, wide


def time_candidates(batch: Batch, workload: Workload, gpu: Gpu, seed: int) -> list[Timing]:
    heads, device, counts = workload.heads, workload.device, workload.query_lens(batch)
    given = check_host_batch(batch.table, batch.lengths, counts, heads, PlanOptions())
    built = every_plan(given, config_table(heads, PlanOptions(), gpu))
    q, caches = workload.random_data(batch, seed)
    exact, calls = workload.exact(batch, q, caches[0]), {}
    for index, each in enumerate(built):
        plan = Plan(PlanData(each.spec, each.layout, upload_array(each.words, device), (device,)))
        calls[str(index)] = [partial(workload.attend, plan, q, *cache) for cache in caches]
        require_same("attention", calls[str(index)][0](), exact, torch.finfo(q.dtype).eps * 4)
    name, per_row = f"{batch.name} {heads} {len(q)}", len(q) / len(counts)
    times = device_times(device, calls).values()
    return [_describe(name, each, per_row, gpu, us) for each, us in zip(built, times, strict=True)]


def _describe(name: str, plan: HostPlan, queries_per_row: float, gpu: Gpu, us: float) -> Timing:
    spec, layout, stats = plan.spec, plan.layout, plan.stats
    cost = cost_model(spec.config, spec.heads, gpu)
    items = tables.view_tables(plan.words, layout, spec.kv_tile_width).items
    sizes, loads = items[:, tables.ITEM_KV_TILES].tolist(), [0] * cost.workers
    for size in sizes:
        heapq.heapreplace(loads, loads[0] + size + cost.overhead)
    sharers = stats.attended * queries_per_row / max(sum(sizes) * spec.config.block_n, 1)
    merging = (layout.partials, max(layout.merge_depth - 1, 0))
    return Timing(name, spec, max(loads), sharers, len(sizes), stats.distinct, *merging, us)


def error(timings: Sequence[Timing], rates: Rates, gpu: Gpu) -> float:
    """The root mean square of the log of predicted over measured."""
    ratios = (each.predicted_us(rates, gpu) / each.measured_us for each in timings)
    return math.sqrt(fmean(math.log(ratio) ** 2 for ratio in ratios))


def regret(timings: Sequence[Timing], rates: Rates, gpu: Gpu) -> float:
    """The time of each batch's chosen plan over that of its fastest, in geometric mean."""
    ratios = []
    for name in {each.batch for each in timings}:
        own = [each for each in timings if each.batch == name]
        chosen = min(own, key=lambda each: each.predicted_us(rates, gpu))
        ratios.append(chosen.measured_us / min(each.measured_us for each in own))
    return geometric_mean(ratios)


def fit(timings: Sequence[Timing], rates: Rates, gpu: Gpu) -> Rates:
    """Coordinate descent from `rates`, in ever smaller factors. A rate of 0 stays."""
    least = error(timings, rates, gpu)
    for factor in (1.5, 1.2, 1.05, 1.01):
        improved = True
        while improved:
            improved = False
            for field in Rates._fields:
                for step in (factor, 1 / factor):
                    tried = rates._replace(**{field: getattr(rates, field) * step})
                    if (found := error(timings, tried, gpu)) < least * (1 - 1e-3):
                        rates, least, improved = tried, found, True
    return rates
