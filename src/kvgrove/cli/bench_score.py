"""`kvgrove bench score`."""

from dataclasses import asdict
from enum import StrEnum
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.cli import options, random_model, vllm_args
from kvgrove.cli.terminal import say
from kvgrove.runtime.extras import require

if TYPE_CHECKING:
    from kvgrove.bench.score import Case


class WorkloadName(StrEnum):
    long = "long"
    few_shot = "few-shot"


class Peer(StrEnum):
    prefill = "prefill"
    transformers = "transformers"
    vllm = "vllm"
    none = "none"


def bench_score(
    names: Annotated[
        list[WorkloadName] | None, typer.Option("--workload", help="Repeatable. Default: both.")
    ] = None,
    layers: random_model.Layers = None,
    hidden_size: random_model.HiddenSize = None,
    vocab_size: random_model.VocabSize = None,
    peers: Annotated[
        list[Peer] | None, typer.Option("--peer", help="Repeatable. Default: all that can run.")
    ] = None,
    vllm_json: vllm_args.Option = "{}",
    repeats: Annotated[int, typer.Option(min=1, help="The fastest run counts.")] = 3,
    dtype: random_model.DType = None,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time scoring on Llama-3.1-8B's shape with random weights, or on a toy on the CPU."""
    require("transformers", "bench score")

    from kvgrove.bench.score import TOYS, WORKLOADS, Case
    from kvgrove.runtime.backend import resolve_device

    report.check_output(json_path)
    device = resolve_device(device_name)
    on_gpu = device.type == "cuda"
    model = random_model.RandomModel(layers, hidden_size, vocab_size, dtype, device, seed)
    vllm_options = vllm_args.read(vllm_json)
    has_vllm = on_gpu and not device.index and find_spec("vllm") is not None
    peers = peers or [peer for peer in Peer if peer != Peer.vllm or has_vllm]
    if Peer.vllm in peers:
        require("vllm", "--peer vllm")
        if device.index:
            raise ValueError("--peer vllm runs on cuda:0: choose a GPU with CUDA_VISIBLE_DEVICES")

    known = WORKLOADS if on_gpu else TOYS
    workloads = {name.value: known[name] for name in names or WorkloadName}
    model.settings["repeats"] = repeats
    model.describe()
    for name, workload in workloads.items():
        say(f"{name}: {workload}. {workload.distinct_tokens:,} tokens are distinct.")
    sizes = {name: asdict(workload) for name, workload in workloads.items()}
    with (
        model.recording(json_path, workloads=sizes, vllm_args=vllm_options) as figures,
        model.built() as llama,
    ):
        cases = {name: Case(llama, workload, seed) for name, workload in workloads.items()}
        _measure(llama, cases, peers, repeats, vllm_options, figures)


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
