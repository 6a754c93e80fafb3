"""What an attention benchmark runs on a batch: the model's shape, its features, and random data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import kvgrove as kg
from kvgrove.attn.plan.limits import MAX_ROPE_DIM
from kvgrove.attn.plan.spec import HeadShape
from kvgrove.bench.reference import exact_attention, exact_decode
from kvgrove.runtime.memory import free_bytes
from kvgrove.runtime.timing import cold_copies
from kvgrove.workloads.batches import Batch
from kvgrove.workloads.work import work

FP8 = torch.float8_e4m3fn
Caches = tuple[Tensor, Tensor]  # K and V, or MLA's latent and rotary parts
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q and two caches -> output

_SERVER = {"max_rows": 256, "max_seq_len": 131_072, "max_query_tokens": 16_384}


@dataclass(frozen=True)
class Workload:
    heads: HeadShape  # MLA's, if its head is too wide to be anything else
    dtype: torch.dtype
    device: torch.device
    queries: int = 1  # for each row that has so many tokens
    fp8: bool = False
    deterministic: bool = False
    device_plan: bool = False
    planner: bool = False  # on the device too, by a `Planner` with room for a server's batches

    @property
    def scale(self) -> float:
        return float(self.heads.head_dim**-0.5)

    def query_lens(self, batch: Batch) -> NDArray[np.int32]:
        own = batch.query_lens
        return batch.lengths.clip(1, self.queries) if own is None else own

    def decodes(self, batch: Batch) -> bool:
        return bool((self.query_lens(batch) == 1).all())

    @property
    def plans_on_device(self) -> bool:
        return self.device_plan or self.planner

    def planning(self, batch: Batch, share: bool = True) -> partial[kg.Plan]:
        """The call that plans `batch`, whose indices already lie where they should."""
        put = partial(torch.tensor, device=self.device if self.plans_on_device else "cpu")
        table, lengths, counts = map(put, (batch.table, batch.lengths, self.query_lens(batch)))
        options: dict[str, Any] = {
            "num_q_heads": self.heads.q_heads,
            "num_kv_heads": self.heads.kv_heads,
            "head_dim": self.heads.head_dim,
            "block_size": self.heads.block_size,
            "deterministic": self.deterministic,
            "share": share,
            "device": self.device,
        }
        if not self.planner:
            query_lens = None if self.decodes(batch) else counts
            return partial(kg.plan, table, lengths, query_lens=query_lens, **options)
        needed = (len(lengths), int(lengths.max()), int(counts.sum()))
        options.update(zip(_SERVER, map(max, _SERVER.values(), needed), strict=True))
        spare = max(options["max_seq_len"] // batch.block_size - table.shape[1], 0)
        table = torch.nn.functional.pad(table, (0, spare))
        return partial(kg.Planner(**options).plan, table, lengths, counts)

    def attend(self, plan: kg.Plan, q: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return self.attending(plan, q, first, second)()

    def attending(self, plan: kg.Plan, q: Tensor, first: Tensor, second: Tensor) -> partial[Tensor]:
        """kvgrove's call, with nothing around it for the host to do."""
        if self.heads.latent:
            return partial(kg.mla_attention, *split_latent(q), first, second, plan, self.scale)
        return partial(kg.attention, q, first, second, plan)

    def exact(self, batch: Batch, q: Tensor, caches: Caches) -> Tensor:
        k, v = (cache.to(self.dtype) for cache in caches)
        if self.heads.latent:
            k, v = torch.cat([k, v], 2).unsqueeze(2), k.unsqueeze(2)
        counts = self.query_lens(batch)
        single = counts == 1  # these rows are much quicker taken together
        out = exact_attention(q, k, v, batch.table, batch.lengths * ~single, query_lens=counts)[0]
        tokens = torch.tensor(counts.cumsum()[single] - 1, device=q.device)
        out[tokens] = exact_decode(q[tokens], k, v, batch.table[single], batch.lengths[single])
        return out

    def work(self, batch: Batch, distinct: int) -> tuple[int, int]:
        """The bytes of cache that any method must read, and the arithmetic that it must do."""
        lengths, queries = batch.lengths.astype(np.int64), self.query_lens(batch).astype(np.int64)
        pairs = int((queries * lengths - queries * (queries - 1) // 2).sum())
        return work(pairs, distinct, self.heads, FP8 if self.fp8 else self.dtype)

    def random_data(self, batch: Batch, seed: int) -> tuple[Tensor, list[Caches]]:
        """Queries, and enough caches that a call finds its own cold, as a layer does."""
        q_heads, kv_heads, head_dim, block_size = self.heads
        blocks = (batch.num_blocks, block_size)
        shape = (*blocks, head_dim) if self.heads.latent else (2, *blocks, kv_heads, head_dim)
        q_shape = (int(self.query_lens(batch).sum(dtype=np.int64)), q_heads, head_dim)
        needed = (math.prod(shape) + math.prod(q_shape)) * self.dtype.itemsize
        if needed > (memory := free_bytes(self.device)) // 2:
            raise ValueError(
                f"{batch.name} needs a cache of {needed / 2**30:,.1f} GiB, which is more than "
                f"half of the {memory / 2**30:,.1f} GiB free on {self.device}; take a smaller batch"
            )
        generator = torch.Generator(self.device).manual_seed(seed)
        draw: Any = partial(torch.randn, dtype=self.dtype, device=self.device, generator=generator)
        stored = FP8 if self.fp8 else self.dtype
        copies = cold_copies(self.device, math.prod(shape) * stored.itemsize)
        caches = [draw(shape).to(stored) for _ in range(copies)]
        return draw(q_shape), [
            split_latent(cache) if self.heads.latent else (cache[0], cache[1]) for cache in caches
        ]


def split_latent(joined: Tensor) -> Caches:
    return joined[..., :-MAX_ROPE_DIM], joined[..., -MAX_ROPE_DIM:]
