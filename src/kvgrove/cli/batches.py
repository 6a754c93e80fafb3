"""The options that describe batches, and the batches that they describe."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from kvgrove.workloads.batches import Batch, rollout_batch, trace_batch, tree_batch
from kvgrove.workloads.traces import read_trace

Trees = Annotated[
    list[str] | None,
    typer.Argument(
        help="Nodes and tokens on each level: 1,64_4096,256 is a prefix of 4,096 tokens with 64 "
        "tails of 256.",
        show_default=False,
    ),
]
Rollouts = Annotated[
    str | None,
    typer.Option(metavar="PxS", help="Made-up rollouts: P prompts with S samples each, as 16x16."),
]
Trace = Annotated[
    Path | None, typer.Option(help="A RAGPulse or Mooncake trace: its .jsonl file, or its folder.")
]
Requests = Annotated[int, typer.Option(min=1, help="How many requests of the trace run together.")]
Start = Annotated[int, typer.Option(min=0, help="The first of them, from 0, in time order.")]


def choose_batches(
    trees: Sequence[str],
    rollouts: str | None,
    trace: Path | None,
    span: range,
    block_size: int,
    seed: int,
    on_gpu: bool,
) -> list[Batch]:
    """The batches asked for. With none asked for, rollouts of a size that suits the device."""
    batches = [tree_batch(tree, block_size, seed) for tree in trees]
    if not trees and rollouts is None and trace is None:
        rollouts = "16x16" if on_gpu else "2x16"
    if rollouts is not None:
        if not (counts := re.fullmatch(r"([1-9][0-9]*)[xX]([1-9][0-9]*)", rollouts.strip())):
            raise ValueError(f"--rollouts takes prompts x samples, such as 16x16; got {rollouts!r}")
        batches.append(rollout_batch(int(counts[1]), int(counts[2]), block_size, seed))
    if trace is not None:
        requests = read_trace(trace)
        if span.stop > len(requests):
            raise ValueError(
                f"{trace} has {len(requests):,} requests, but --start {span.start} and "
                f"--requests {len(span)} need {span.stop:,}"
            )
        name = f"{trace.resolve().name} {span.start}:{span.stop}"
        batches.append(trace_batch(name, requests[span.start : span.stop], block_size, seed))
    return batches
