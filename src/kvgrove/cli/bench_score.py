"""`kvgrove bench score`."""

import json
from dataclasses import asdict
from enum import StrEnum
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.cli import options
from kvgrove.cli.terminal import say
from kvgrove.runtime.extras import require

if TYPE_CHECKING:
    from kvgrove.bench.score import Case


class Work(StrEnum):
    long = "long"
    few_shot = "few-shot"


class Peer(StrEnum):
    prefill = "prefill"
    transformers = "transformers"
    vllm = "vllm"
    none = "none"


def _size(what: str, on_gpu: int, on_cpu: int) -> Any:
    return typer.Option(min=1, help=f"{what} Default: {on_gpu:,}, or {on_cpu:,} on the CPU.")


def bench_score(
    works: Annotated[
        list[Work] | None, typer.Option("--workload", help="Repeatable. Default: both.")
    ] = None,
    layers: Annotated[int | None, _size("Layers.", 32, 2)] = None,
    hidden_size: Annotated[int | None, _size("A multiple of 512.", 4096, 512)] = None,
    vocab_size: Annotated[int | None, _size("Tokens in the vocabulary.", 128_256, 1024)] = None,
    peers: Annotated[
        list[Peer] | None, typer.Option("--peer", help="Repeatable. Default: all that can run.")
    ] = None,
    vllm_args: Annotated[str, typer.Option(help="More arguments of vllm.LLM, in JSON.")] = "{}",
    repeats: Annotated[int, typer.Option(min=1, help="The fastest run counts.")] = 3,
    dtype: Annotated[
        options.DType | None, typer.Option(help="Default: bfloat16 on a GPU, float32 on the CPU.")
    ] = None,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time scoring on Llama-3.1-8B's shape with random weights, or on a toy on the CPU."""
    require("transformers", "bench score")
    import torch

    from kvgrove.bench.generate import random_llama
    from kvgrove.bench.score import TOYS, WORKLOADS, Case
    from kvgrove.runtime.backend import resolve_device
    from kvgrove.runtime.timing import describe_machine

    report.check_output(json_path)
    device = resolve_device(device_name)
    on_gpu = device.type == "cuda"
    dtype = dtype or (options.DType.bfloat16 if on_gpu else options.DType.float32)
    if (hidden_size or 0) % 512:
        raise ValueError(f"--hidden-size must be a multiple of 512, got {hidden_size}")
    vllm_options = _read_object("--vllm-args", vllm_args)
    has_vllm = on_gpu and not device.index and find_spec("vllm") is not None
    peers = peers or [peer for peer in Peer if peer != Peer.vllm or has_vllm]
    if Peer.vllm in peers:
        require("vllm", "--peer vllm")
        if device.index:
            raise ValueError("--peer vllm runs on cuda:0: choose a GPU with CUDA_VISIBLE_DEVICES")

    workloads = {work.value: (WORKLOADS if on_gpu else TOYS)[work] for work in works or Work}
    shape = {
        "layers": layers or (32 if on_gpu else 2),
        "hidden_size": hidden_size or (4096 if on_gpu else 512),
        "vocab_size": vocab_size or (128_256 if on_gpu else 1024),
    }
    machine = describe_machine(device)
    settings: dict[str, Any] = {**shape, "dtype": dtype.value, "seed": seed, "repeats": repeats}
    say(", ".join(f"{key}: {value}" for key, value in (machine | settings).items()))
    for name, workload in workloads.items():
        say(f"{name}: {workload}. {workload.distinct_tokens:,} tokens are distinct.")
    figures: dict[str, dict[str, Any]] = {}
    try:
        with torch.cuda.device(device if on_gpu else -1):
            torch.manual_seed(seed)
            model = random_llama(**shape, dtype=options.torch_dtype(dtype), device=device)
            cases = {name: Case(model, workload, seed) for name, workload in workloads.items()}
            _measure(model, cases, peers, repeats, vllm_options, figures)
    except torch.OutOfMemoryError:
        raise ValueError(f"these sizes need more memory than {device} has") from None
    finally:
        if json_path and figures:
            sizes = {name: asdict(workload) for name, workload in workloads.items()}
            settings |= {"workloads": sizes, "vllm_args": vllm_options}
            document = {"machine": machine, "settings": settings, "results": figures}
            report.write_json(json_path, document)


def _read_object(flag: str, text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"{flag} must be a JSON object, got {text!r:.60}")
    return found


def _measure(
    model: Any,
    cases: dict[str, "Case"],
    peers: list[Peer],
    repeats: int,
    vllm_options: dict[str, Any],
    figures: dict[str, dict[str, Any]],
) -> None:
    """Print each figure, and add it to `figures`, as soon as it is known."""
    from kvgrove.bench import score

    def note(work: str, name: str, seconds: float) -> None:
        own, rate = figures.setdefault(work, {}), cases[work].workload.distinct_tokens / seconds
        own[name] = {"seconds": seconds, "distinct_tokens_per_second": rate}
        line = f"{work}, {name}: {seconds:.3f} s, {rate:,.0f} distinct tokens a second"
        if name != "kvgrove":
            own[f"speedup_over_{name}"] = ratio = seconds / own["kvgrove"]["seconds"]
            line += f". Speed-up over {name}: {ratio:.2f}x"
        say(line)

    score.release_memory()
    ours = score.Ours(model)
    for work, case in cases.items():
        note(work, "kvgrove", score.time_scorer("kvgrove", ours, case, repeats))
        if Peer.prefill in peers:
            note(work, "prefill", ours.time_prefill(case, repeats))
    del ours

    if Peer.transformers in peers:
        score.release_memory()
        for work, case in cases.items():
            note(work, "transformers", score.time_transformers(model, case))
    if Peer.vllm in peers:
        score.release_memory()
        workloads = [case.workload for case in cases.values()]
        with score.start_vllm(model, workloads, vllm_options) as theirs:
            for work, case in cases.items():
                note(work, "vllm", score.time_scorer("vllm", theirs, case, repeats))
