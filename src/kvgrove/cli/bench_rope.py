"""`kvgrove bench mrope` and `rope-and-cache`."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvgrove.bench.report import check_output, write_csv
from kvgrove.cli.options import (
    BlockSize,
    CsvPath,
    DeviceName,
    DType,
    HeadSize,
    JsonPath,
    KvHeads,
    QHeads,
    Seed,
    TokenCounts,
    model_files,
    torch_dtype,
)
from kvgrove.cli.results import TIMING_COLUMNS, measure_all
from kvgrove.cli.terminal import say


def mrope(
    model_name: Annotated[
        str, typer.Option(help="A model's name or folder. Default: six Qwen VL models.")
    ] = "",
    tp_size: Annotated[
        list[int] | None, typer.Option(min=1, help="One or more tensor-parallel sizes.")
    ] = None,
    num_tokens: TokenCounts = None,
    warmup_iter: Annotated[int, typer.Option(min=0, help="Calls before the timed ones.")] = 10,
    benchmark_iter: Annotated[int, typer.Option(min=1, help="Timed calls.")] = 100,
    dtype: DType = DType.bfloat16,
    seed: Seed = 0,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let a model's own config code run.")
    ] = False,
    output_csv: Annotated[
        Path, typer.Option(help="The results. A timestamp is added to the name.")
    ] = Path("mrope_benchmark_results.csv"),
    device: DeviceName = None,
    json: JsonPath = None,
) -> None:
    """Time M-RoPE's kernel beside its PyTorch reference, by default for 1 to 131,072 tokens."""
    from kvgrove.bench.measure import Bench
    from kvgrove.bench.rope import CSV_COLUMNS, DEFAULT_SWEEP, Shard, time_mrope

    check_output(_stamped(output_csv), json, model=model_files(model_name, json))
    bench = Bench.on(device, torch_dtype(dtype), seed)
    sweep = {model_name: (1,)} if model_name else DEFAULT_SWEEP
    shards = [
        shard
        for name, usual_sizes in sweep.items()
        for shard in Shard.of_model(name, tp_size or usual_sizes, trust_remote_code)
    ]
    runs = [
        partial(time_mrope, bench, shard, count, warmup_iter, benchmark_iter)
        for shard in shards
        for count in num_tokens or [2**power for power in range(18)]
    ]
    columns = {"model_name": ("model", ""), "tp_size": ("TP", ""), "num_tokens": ("tokens", ",")}
    columns |= {**TIMING_COLUMNS, "speedup": ("over PyTorch", ".2f")}
    rows = measure_all(bench.device, runs, columns, json)
    path = _stamped(output_csv)
    write_csv(path, [{key: row[key] for key in CSV_COLUMNS} for row in rows])
    say(f"Wrote {path}")


def rope_and_cache(
    num_tokens: TokenCounts = None,
    num_q_heads: QHeads = 32,
    num_kv_heads: KvHeads = 8,
    head_size: HeadSize = 128,
    block_size: BlockSize = 16,
    dtype: DType = DType.bfloat16,
    device: DeviceName = None,
    seed: Seed = 0,
    json: JsonPath = None,
    csv: CsvPath = None,
) -> None:
    """Time rope_and_cache beside the separate calls, by default for 1, 256 and 16,384 tokens."""
    from kvgrove.bench.fused import VARIANTS, time_rope_and_cache
    from kvgrove.bench.measure import Bench

    bench = Bench.on(device, torch_dtype(dtype), seed)
    sizes = (num_q_heads, num_kv_heads, head_size, block_size)
    runs = [
        partial(time_rope_and_cache, bench, variant, count, *sizes)
        for variant in VARIANTS
        for count in num_tokens or [1, 256, 16384]
    ]
    columns = {"variant": ("steps", ""), "num_tokens": ("tokens", ","), **TIMING_COLUMNS}
    columns |= {"separate_us": ("separate us", ",.1f"), "speedup": ("speedup", ".2f")}
    columns |= {"wall_speedup": ("by wall", ".2f")}
    measure_all(bench.device, runs, columns, json, csv)


def _stamped(path: Path) -> Path:
    """`path` with the time in its name, and a number too if that name is taken."""
    stem, suffix = f"{path.stem}_{datetime.now():%Y%m%d_%H%M%S}", path.suffix or ".csv"
    stamped, attempt = path.with_name(stem + suffix), 1
    while stamped.exists():
        attempt += 1
        stamped = path.with_name(f"{stem}_{attempt}{suffix}")
    return stamped
