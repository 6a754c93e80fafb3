"""`kvgrove bench attention`."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import starmap
from typing import Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.cli import batches, options
from kvgrove.cli.terminal import printable, progress, say
from kvgrove.runtime.scalars import check_int
from kvgrove.workloads.batches import REFERENCE_TREES
from kvgrove.workloads.traces import trace_files

_RANDOM_CACHE_BYTES = {"cuda": 2**30, "cpu": 2**26}


def bench_attention(
    trees: batches.Trees = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="The 14 reference trees, with their own defaults.")
    ] = False,
    serving: Annotated[
        bool,
        typer.Option("--serving", help="A suite of prefills, chunks and decodes, in bfloat16."),
    ] = False,
    rollouts: batches.Rollouts = None,
    trace: batches.Trace = None,
    requests: batches.Requests = 32,
    start: batches.Start = 0,
    random: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="N seeded batches, each of its own forest and shape."
        ),
    ] = None,
    mixed: Annotated[
        bool, typer.Option("--mixed", help="With --random: some rows are prefills or chunks.")
    ] = False,
    q_heads: Annotated[
        int | None, typer.Option(min=1, help="Query heads. Default: 32, or 64 with --reference.")
    ] = None,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="KV heads. Default: 8.")] = None,
    head_dim: Annotated[
        int | None, typer.Option(min=1, help="Channels in a head. Default: 128.")
    ] = None,
    block_size: Annotated[
        int | None, typer.Option(min=1, help="Default: 16 tokens, or 32 with --reference.")
    ] = None,
    dtype: Annotated[
        options.DType | None, typer.Option(help="Default: float16 on a GPU, float32 on the CPU.")
    ] = None,
    queries: Annotated[int, typer.Option(min=1, help="In each row: its last tokens.")] = 1,
    mla: Annotated[
        bool, typer.Option("--mla", help="A latent cache of 512 + 64, in place of the KV heads.")
    ] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="An e4m3 cache.")] = False,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Plan in that mode.")
    ] = False,
    device_plan: Annotated[bool, typer.Option("--device-plan", help="Plan on the GPU.")] = False,
    planner: Annotated[
        bool,
        typer.Option("--planner", help="Plan on the GPU, with a Planner of a server's capacity."),
    ] = False,
    wrapper: Annotated[
        bool, typer.Option("--wrapper", help="Also time kvgrove.compat.flashinfer.")
    ] = False,
    xqa: Annotated[
        bool,
        typer.Option("--xqa", help="Also time FlashInfer's XQA, which compiles for each shape."),
    ] = False,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
    plot_path: options.PlotPath = None,
) -> None:
    """Check attention against float64, then time it beside the floor and its peers.

    With no batch named, it runs made-up rollouts. The peers are FlashInfer and vLLM's
    FlashAttention 3, where they are installed. With --fp8, --deterministic, --device-plan or
    --planner, "plain" is kvgrove without them. A random batch's name ends in its shape: 32/8x128
    b16 is 32 query heads, 8 KV heads of 128 channels, and blocks of 16.
    """
    from kvgrove.attn.plan.limits import MAX_HEAD_DIM, MAX_USUAL_DIM
    from kvgrove.attn.plan.spec import HeadShape
    from kvgrove.bench.attention import measure
    from kvgrove.bench.peers.xqa import check_xqa
    from kvgrove.bench.workload import Workload
    from kvgrove.cli.attention_results import show_results, show_spread
    from kvgrove.runtime.backend import resolve_device
    from kvgrove.runtime.timing import describe_machine
    from kvgrove.workloads.random_batches import random_batches
    from kvgrove.workloads.serving import Case, serving_cases

    report.check_output(json_path, csv_path, plot_path, trace=trace_files(trace))
    report.check_plot_output(plot_path)
    device = resolve_device(device_name)
    on_gpu = device.type == "cuda"
    for name, asked in {"--device-plan": device_plan, "--planner": planner}.items():
        if asked and not on_gpu:
            raise ValueError(f"{name} needs a GPU, but the device is {device}")
    if mixed and not random:
        raise ValueError("--mixed changes random batches, so it needs --random N")
    half = options.DType.bfloat16 if serving else options.DType.float16
    dtype = dtype or (half if on_gpu else options.DType.float32)
    features = {"fp8": fp8, "deterministic": deterministic}
    features |= {"device_plan": device_plan, "planner": planner}
    values = options.torch_dtype(dtype)

    def workload(heads: HeadShape, its_fp8: bool = False) -> Workload:
        return Workload(heads, values, device, queries, **features | {"fp8": fp8 or its_fp8})

    cases: Iterable[Case]
    common: dict[str, int]
    batch_options = (
        {"a tree": trees, "--reference": reference, "--rollouts": rollouts, "--trace": trace}
        | {"--q-heads": q_heads, "--kv-heads": kv_heads, "--head-dim": head_dim}
        | {"--block-size": block_size, "--mla": mla, "--xqa": xqa}
        | {"--queries": queries > 1 and (serving or mixed)}
    )
    if serving:
        _refuse_with("--serving", batch_options | {"--random": random})
        cases, shape, common = serving_cases(seed), "serving batches", {}
    elif random:
        _refuse_with("--random", batch_options)
        cache_bytes = _RANDOM_CACHE_BYTES[device.type] * 2 // values.itemsize
        cases = starmap(Case, random_batches(random, seed, cache_bytes, mixed))
        shape, common = "random batches" + " with prefills" * mixed, {}
    else:
        kv_heads = 1 if mla else kv_heads or 8
        widest = MAX_HEAD_DIM if kv_heads > 1 else MAX_USUAL_DIM  # a lone wide head is MLA's
        head_dim = 576 if mla else check_int("--head-dim", head_dim or 128, 1, widest)
        usual_heads, usual_block = (64, 32) if reference else (32, 16)
        heads = HeadShape(q_heads or usual_heads, kv_heads, head_dim, block_size or usual_block)
        if xqa:
            check_xqa(workload(heads))
        trees = [*(REFERENCE_TREES if reference else ()), *(trees or ())]
        span, size = range(start, start + requests), heads.block_size
        chosen = batches.choose_batches(trees, rollouts, trace, span, size, seed, on_gpu)
        cases = [Case(batch, heads) for batch in chosen]
        shape, common = "{}/{} heads of {}, blocks of {}".format(*heads), heads._asdict()

    machine = describe_machine(device)
    setting = (
        f"{machine['hardware']}, {dtype}, {shape}"
        + (f", {queries:,} queries a row" if queries > 1 else "")
        + "".join(f", {name.replace('_', ' ')}" for name, asked in features.items() if asked)
    )
    say(f"{setting}. Times are in microseconds.")
    results = []
    rows: list[dict[str, Any]] = []
    for batch, heads, its_fp8 in progress(cases, "Checking and timing", random):
        work, unshared = workload(heads, its_fp8), not (random or serving)
        result = measure(batch, work, seed, wrapper, xqa=xqa, unshared=unshared)
        results.append(result)
        rows.append(asdict(result) | heads._asdict() | {"fp8": work.fp8})
    show_results(results)
    if random:
        show_spread(results)

    settings = {**common, "dtype": dtype.value, "queries": queries, **features, "seed": seed}
    if json_path:
        report.write_json(json_path, {"machine": machine, "settings": settings, "results": rows})
    if csv_path:
        report.write_csv(csv_path, [row | settings | machine | row for row in rows])
    if plot_path:
        from kvgrove.bench.attention_plot import plot_speedups, plot_times

        named = [row | {"batch": printable(row["batch"])} for row in rows]
        report.write_plot(plot_path, (plot_speedups if random else plot_times)(named, setting))


def _refuse_with(option: str, given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if value:
            raise ValueError(f"{option} has its own batches and shapes, so it cannot take {name}")
