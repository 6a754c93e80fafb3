"""Batches as FlashInfer describes them, and calls that suit both it and kvgrove."""

from itertools import accumulate, chain
from typing import NamedTuple

import torch

from kvgrove.bench.reference import exact_attention
from tests.cache.layouts import random

PAGE_SIZE, PAGES, HEADS, KV_HEADS = 16, 24, 4, 2


class Requests(NamedTuple):
    pages: list[list[int]]
    lengths: list[int]
    queries: list[int]

    def arrays(self, device, whole_lengths=False):
        last = [n and (n - 1) % PAGE_SIZE + 1 for n in self.lengths]
        lists = (
            accumulate(self.queries, initial=0),
            accumulate(map(len, self.pages), initial=0),
            chain(*self.pages),
            self.lengths if whole_lengths else last,
        )
        return [torch.tensor([*each], dtype=torch.int32, device=device) for each in lists]

    def exact(self, q, k, v, scale=None, **options):
        """The output and the LSE in natural log, in float64."""
        table = [row + [0] * (PAGES - len(row)) for row in self.pages]
        return exact_attention(
            q, k, v, table, self.lengths, scale, query_lens=self.queries, **options
        )

    def with_queries(self, each):
        return self._replace(queries=[each] * len(self.lengths))


PREFIX = [9, 3, 0, 7, 5]
SHARING = Requests([[*PREFIX, 1], [2], [*PREFIX, 4, 6], PREFIX], [83, 7, 112, 80], [3, 7, 20, 1])
OTHERS = Requests([[8, 1], [8, 2, 11], [10], [12, 13]], [17, 40, 16, 20], [1, 9, 2, 4])


def cascade(last_shared_page):
    """Three levels over ten queries. The second level's first group ends in such a page."""
    return [
        Requests([PREFIX[:4]], [64], [10]),
        Requests([[1, 2], [4]], [16 + last_shared_page, 16], [4, 6]),
        Requests([[6], [8, 10], [11], [12]], [5, 20, 16, 3], [1, 3, 4, 2]),
    ]


def data(requests, device, dim=16, dtype=torch.float16):
    """Queries, and a cache [pages, 2, page_size, heads, dim]."""
    q = random(sum(requests.queries), HEADS, dim, dtype=dtype, device=device)
    return q, random(PAGES, 2, PAGE_SIZE, KV_HEADS, dim, dtype=dtype, device=device, seed=1)


def mla_data(requests, device, latent=32, rope=16):
    """Queries and a cache, each as its two parts."""
    q = random(sum(requests.queries), 16, latent + rope, device=device)
    cache = random(PAGES, PAGE_SIZE, latent + rope, device=device, seed=1)
    return q.split([latent, rope], -1), cache.split([latent, rope], -1)


def workspace(device):
    size = 2**27 if torch.device(device).type == "cuda" else 0
    return torch.zeros(size, dtype=torch.uint8, device=device)


def buffers(requests, device):
    """For `use_cuda_graph=True`: the sizes of `requests`' arrays, with room for more pages."""
    rows = len(requests.lengths)
    sizes = (rows + 1, rows + 1, 2 * PAGES, rows)
    return [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]


class Decode:
    """Makes and plans a wrapper of `library`. The three classes below have the same methods."""

    def __init__(self, library, device, layout="NHD", fixed=None, dim=16, backend="auto"):
        self.device, self.geometry = device, (HEADS, KV_HEADS, dim, PAGE_SIZE)
        self.wrapper = self.make(library, workspace(device), layout, fixed, backend)

    def make(self, library, space, layout, fixed, backend):
        graph = (bool(fixed), True, *(fixed or [])[1:])
        return library.BatchDecodeWithPagedKVCacheWrapper(space, layout, *graph, backend=backend)

    def plan(self, requests, **options):
        self.wrapper.plan(*requests.arrays(self.device)[1:], *self.geometry, **options)
        return self.wrapper


class Prefill(Decode):
    def make(self, library, space, layout, fixed, backend):
        graph = (bool(fixed), *(fixed or []))
        return library.BatchPrefillWithPagedKVCacheWrapper(space, layout, *graph, backend=backend)

    def plan(self, requests, **options):
        self.wrapper.plan(*requests.arrays(self.device), *self.geometry, **options)
        return self.wrapper


class Cascade(Decode):
    def make(self, library, space, layout, fixed, backend):
        graph = (bool(fixed), *map(list, zip(*fixed or [], strict=True)))
        return library.MultiLevelCascadeAttentionWrapper(3, space, layout, *graph)

    def plan(self, levels, **options):
        arrays = zip(*(level.arrays(self.device) for level in levels), strict=True)
        self.wrapper.plan(*map(list, arrays), *self.geometry, **options)
        return self.wrapper


class Mla(Decode):
    def make(self, library, space, layout, fixed, backend):
        graph = (bool(fixed), *(fixed or []))
        return library.mla.BatchMLAPagedAttentionWrapper(space, *graph, backend=backend)

    def plan(self, requests, latent=32, rope=16, causal=True):
        settings = (16, latent, rope, PAGE_SIZE, causal, 0.05, torch.float16, torch.float16)
        self.wrapper.plan(*requests.arrays(self.device, whole_lengths=True), *settings)
        return self.wrapper
