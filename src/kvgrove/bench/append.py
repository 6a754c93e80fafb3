"""Benchmarks of the appends, beside FlashInfer's."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from kvgrove.bench.measure import Bench, require_same
from kvgrove.bench.report import Row
from kvgrove.compat import flashinfer as ours
from kvgrove.runtime.timing import Call, device_time

_REQUESTS = 8

Pair = tuple[Tensor, Tensor]
# Given a library, the rows, their requests and positions, the caches and the page table: a call.
Binder = Callable[[ModuleType, Pair, Pair, Pair, tuple[Tensor, ...]], Call]


def time_paged_append(bench: Bench, num_tokens: int, page_size: int, heads: int, dim: int) -> Row:
    def bind(
        library: ModuleType, rows: Pair, at: Pair, caches: Pair, table: tuple[Tensor, ...]
    ) -> Call:
        return partial(library.append_paged_kv_cache, *rows, *at, caches, *table)

    shapes, peer_can = [(heads, dim)] * 2, dim in (64, 128, 256, 512)
    return {"op": "paged", **_time(bench, bind, shapes, num_tokens, page_size, peer_can)}


def time_mla_append(bench: Bench, num_tokens: int, page_size: int, latent: int, rotary: int) -> Row:
    def bind(
        library: ModuleType, rows: Pair, at: Pair, caches: Pair, table: tuple[Tensor, ...]
    ) -> Call:
        return partial(library.append_paged_mla_kv_cache, *rows, *at, *caches, *table)

    shapes, peer_can = [(latent,), (rotary,)], (latent, rotary) == (512, 64)
    return {"op": "MLA", **_time(bench, bind, shapes, num_tokens, page_size, peer_can)}


def _time(
    bench: Bench,
    bind: Binder,
    shapes: Sequence[tuple[int, ...]],
    num_tokens: int,
    page_size: int,
    peer_can: bool,
) -> Row:
    """A few new requests share the tokens evenly, and their pages are shuffled."""
    row_starts = torch.arange(_REQUESTS + 1, device=bench.device) * num_tokens // _REQUESTS
    row_starts = row_starts.unique().int()
    lengths = row_starts.diff()
    page_starts = torch.nn.functional.pad(((lengths - 1) // page_size + 1).cumsum(0), (1, 0)).int()
    pages = bench.shuffled(int(page_starts[-1])).int()
    table = (pages, page_starts, (lengths - 1) % page_size + 1)
    requests, positions = at = ours.get_batch_indices_positions(row_starts, lengths, num_tokens)
    place = pages[page_starts[requests] + positions // page_size], positions % page_size

    def pair(*outer: int) -> Pair:
        return bench.randn(*outer, *shapes[0]), bench.randn(*outer, *shapes[1])

    traffic = 2 * num_tokens * sum(row.nbytes for row in pair(1))
    sets = bench.copies(lambda: (pair(num_tokens), pair(len(pages), page_size)), traffic)

    def checked_calls(library: ModuleType) -> list[Call]:
        calls = [bind(library, rows, at, caches, table) for rows, caches in sets]
        for cache in sets[0][1]:
            cache.zero_()
        calls[0]()
        for rows, cache in zip(*sets[0], strict=True):
            require_same(f"{library.__name__}'s append", cache[place], rows)
        return calls

    figures = bench.measure(checked_calls(ours), traffic)
    peer_us = speedup = None
    peer_can &= bench.device.type == "cuda" and bench.dtype != torch.float32
    if peer_can and find_spec("flashinfer") is not None:
        with torch.cuda.device(bench.device):
            peer_us = device_time(bench.device, checked_calls(import_module("flashinfer")))
        speedup = peer_us / figures["device_us"]
    return {"num_tokens": num_tokens, **figures, "flashinfer_us": peer_us, "speedup": speedup}
