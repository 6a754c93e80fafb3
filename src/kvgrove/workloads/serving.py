"""The batches that a server sees: prefill, chunks, speculative tokens and decode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvgrove.attn.plan.spec import HeadShape
from kvgrove.workloads.batches import Batch, rollout_batch, tree_batch

_LLAMA = HeadShape(32, 8, 128, 64)


class Case(NamedTuple):
    batch: Batch
    heads: HeadShape
    fp8: bool = False


def serving_cases(seed: int = 0) -> Iterator[Case]:
    def case(name: str, tree: str, queries: int | list[int], heads: HeadShape = _LLAMA) -> Case:
        batch = tree_batch(tree, heads.block_size, seed)
        query_lens = np.broadcast_to(queries, len(batch.lengths)).astype(np.int32)
        return Case(replace(batch, name=name, query_lens=query_lens), heads)

    yield case("prefill 8k", "1_8192", 8192)
    yield case("chunk 2k on 32k", "1_32768", 2048)
    yield case("prefill 8k, 64/8x64", "1_8192", 8192, HeadShape(64, 8, 64, 64))
    yield case("prefill 8k, 16/2x256", "1_8192", 8192, HeadShape(16, 2, 256, 64))
    yield case("prefill 8k, FP8", "1_8192", 8192)._replace(fp8=True)
    yield case("32 prefills of 256", "32_256", 256)
    yield case("chunk 1k, 63 decodes", "64_4096", [1024, *[1] * 63])
    yield case("4 queries, 64 x 2k", "64_2048", 4)
    yield case("decode 1 x 1k", "1_1024", 1)
    yield case("decode 64 x 4k", "64_4096", 1, _LLAMA._replace(block_size=32))
    yield case("decode 64 x 4k, FP8", "64_4096", 1)._replace(fp8=True)
    yield case("decode 32 x 8, 12/2x128", "32,256_200,2000", 1, HeadShape(12, 2, 128, 64))
    yield Case(rollout_batch(16, 16, 16, seed), _LLAMA._replace(block_size=16))
