"""`kvgrove explain`."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from kvgrove.cli import batches, options
from kvgrove.cli.terminal import say

if TYPE_CHECKING:
    from kvgrove.attn.planning.host.forest import Node


def explain(
    trees: batches.Trees = None,
    rollouts: batches.Rollouts = None,
    trace: batches.Trace = None,
    requests: batches.Requests = 32,
    start: batches.Start = 0,
    q_heads: options.QHeads = 32,
    kv_heads: options.KvHeads = 8,
    head_dim: options.HeadSize = 128,
    block_size: options.BlockSize = 16,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    max_lines: Annotated[int, typer.Option(min=1, help="Of each drawing.")] = 40,
) -> None:
    """Draw a batch's prefix tree, and count the tokens attended, distinct and loaded."""
    import kvgrove as kg
    from kvgrove.attn.planning.host.forest import find_forest, grow_nodes
    from kvgrove.runtime.backend import resolve_device

    device = resolve_device(device_name)
    span = range(start, start + requests)
    on_gpu = device.type == "cuda"
    for batch in batches.choose_batches(
        trees or (), rollouts, trace, span, block_size, seed, on_gpu
    ):
        stats = kg.plan(
            batch.table,
            batch.lengths,
            num_q_heads=q_heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            block_size=block_size,
            device=device,
        ).stats
        forest = find_forest(batch.table, batch.lengths.astype("int64"), block_size)
        say(f"{batch.name}: {_count(len(batch.lengths), 'row')}")
        lines = draw(grow_nodes(forest.lengths, forest.shared))
        for line in islice(lines, max_lines):
            say(line)
        if hidden := sum(1 for _ in lines):
            say(f"... and {_count(hidden, 'more line')}; raise --max-lines to see them")
        say("")
        for label, tokens, meaning in (
            ("attended", stats.attended, "what attention without sharing reads"),
            ("distinct", stats.distinct, "with each shared prefix counted once"),
            ("loaded", stats.loaded, f"what the plan for {device} reads"),
        ):
            say(f"{label:8} {tokens:>13,} tokens {tokens / max(stats.attended, 1):7.1%}  {meaning}")
        say("")


def draw(roots: Sequence["Node"]) -> Iterator[str]:
    """The lines of a forest. Siblings of one form are drawn once, and so are a node's tails."""
    forms = _number_forms(roots)
    pending = _branches(roots, forms, "")
    while pending:
        line, indent, children = pending.pop()
        yield line
        pending += _branches(children, forms, indent)


def _branches(
    nodes: Sequence["Node"], forms: dict["Node", int], indent: str
) -> list[tuple[str, str, Sequence["Node"]]]:
    """Each line for `nodes`, with the indent and the nodes beneath it; the first line last."""
    alike: dict[int, list[Node]] = {}
    tails = []
    for node in sorted(nodes, key=lambda node: (node.first_row - node.last_row, -node.stop)):
        if node.last_row - node.first_row == 1:
            tails.append(node.stop - node.start)
        else:
            alike.setdefault(forms[node], []).append(node)

    entries: list[tuple[str, Sequence[Node]]] = []
    for node, *others in alike.values():
        text = f"{_count(node.stop - node.start, 'token')}, {node.last_row - node.first_row:,} rows"
        entries.append((f"{1 + len(others):,} x ({text})" if others else text, node.children))
    if tails:
        shortest = f"{min(tails):,} to " if min(tails) < max(tails) else ""
        entries.append(
            (f"{_count(len(tails), 'tail')} of {shortest}{_count(max(tails), 'token')}", ())
        )
    return [
        (
            indent + ("├─ " if later else "└─ ") + text,
            indent + ("│  " if later else "   "),
            children,
        )
        for later, (text, children) in enumerate(reversed(entries))
    ]


def _number_forms(roots: Sequence["Node"]) -> dict["Node", int]:
    """Equal numbers for nodes whose whole subtrees have the same sizes."""
    nodes = list(roots)
    for node in nodes:
        nodes += node.children
    forms: dict[Node, int] = {}
    numbers: dict[tuple[int, ...], int] = {}
    for node in reversed(nodes):
        below = sorted(forms[child] for child in node.children)
        form = (node.stop - node.start, node.last_row - node.first_row, *below)
        forms[node] = numbers.setdefault(form, len(numbers))
    return forms


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
