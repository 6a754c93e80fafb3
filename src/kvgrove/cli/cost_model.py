"""`kvgrove bench cost-model`."""

from collections import defaultdict
from typing import Annotated

import typer

from kvgrove.cli import options
from kvgrove.cli.terminal import progress, say, show_table


def bench_cost_model(
    batches: Annotated[int, typer.Option(min=1, help="Random batches to time.")] = 120,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
) -> None:
    """Time every candidate plan of random batches, and fit the planner's rates to that.

    It prints rows for RATES in attn/planning/cost.py: those of the kernel that this GPU runs.
    """
    import torch

    from kvgrove.attn.planning.cost import RATES, rates_name
    from kvgrove.bench import cost_model
    from kvgrove.bench.workload import Workload
    from kvgrove.runtime.backend import resolve_device
    from kvgrove.runtime.gpu import describe_gpu

    device = resolve_device(device_name)
    if device.type != "cuda":
        raise ValueError(f"the cost model is a GPU's, but the device is {device}")
    gpu, timings = describe_gpu(device), defaultdict(list)
    for batch, heads in progress(cost_model.batches_to_fit(batches, seed), "Timing", None):
        workload = Workload(heads, torch.bfloat16, device)
        for each in cost_model.time_candidates(batch, workload, gpu, seed):
            timings[rates_name(each.spec.config, heads)].append(each)

    fitted = {name: cost_model.fit(timings[name], RATES[name], gpu) for name in sorted(timings)}
    rows = []
    for name, rates in fitted.items():
        own, both = timings[name], (RATES[name], rates)
        errors = [f"{cost_model.error(own, each, gpu):.1%}" for each in both]
        regrets = [f"{cost_model.regret(own, each, gpu) - 1:.1%}" for each in both]
        rows.append([name, f"{len(own):,}", *errors, *regrets])
    show_table(["rates", "plans", "error", "fitted", "lost by its choice", "fitted"], rows)
    for name, rates in fitted.items():
        say(f'"{name}": Rates({", ".join(f"{rate:.4g}" for rate in rates)}),')
