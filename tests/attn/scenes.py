"""Attention problems with any mix of features, in which all that must not be read is poisoned."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

import kvgrove as kg
from kvgrove.bench.reference import exact_attention, gather_and_sdpa, relative_error
from kvgrove.workloads.batches import tree_batch

# Relative to float64: a rounding of the probabilities and one of the output, or float32's own sums.
TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 5e-3, torch.float32: 3e-6}


@dataclass(frozen=True)
class Model:
    heads: tuple = (8, 2)
    dim: int = 64
    block_size: int = 16
    dtype: torch.dtype = torch.float16
    v_dim: int | None = None
    rope: int | None = None  # makes it MLA, with a latent of dim - rope
    fp8: torch.dtype | None = None
    softcap: float | None = None
    sinks: bool = False
    window: int | None = None
    causal: bool = True
    deterministic: bool = False

    def planning(self):
        return {
            "num_q_heads": self.heads[0],
            "num_kv_heads": self.heads[1],
            "head_dim": self.dim,
            "block_size": self.block_size,
            "window": self.window,
            "causal": self.causal,
            "deterministic": self.deterministic,
        }


@dataclass
class Scene:
    model: Model
    table: np.ndarray
    lengths: np.ndarray
    query_lens: np.ndarray | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor  # for MLA, a view of k
    options: dict = field(default_factory=dict)

    def indices(self, on_device=False):
        arrays = (self.table, self.lengths, self.query_lens)
        return [torch.tensor(each, device=self.q.device) if on_device else each for each in arrays]

    def plan(self, on_device=False, **changes):
        table, lengths, query_lens = self.indices(on_device)
        batch = {"block_table": table, "seq_lens": lengths, "query_lens": query_lens}
        return kg.plan(**batch | self.model.planning() | {"device": self.q.device} | changes)

    def planner(self, **changes):
        capacity = {
            "max_rows": len(self.lengths) + 3,
            "max_seq_len": int(self.lengths.max(initial=1)),
            "max_query_tokens": len(self.q) + 5,
        }
        return kg.Planner(**capacity | self.model.planning() | {"device": self.q.device} | changes)

    def run(self, plan=None, **changes):
        plan, options = plan or self.plan(), self.options | {"return_lse": True} | changes
        if self.model.rope is None:
            return kg.attention(self.q, self.k, self.v, plan, **options)
        widths = [self.model.dim - self.model.rope, self.model.rope]
        parts = (*self.q.split(widths, -1), *self.k[:, :, 0].split(widths, -1))
        return kg.mla_attention(*parts, plan, self.model.dim**-0.5, **options)

    def exact(self):
        k_scale = self.options.get("k_scale", 1.0)
        k, v = (
            cache.double() * torch.as_tensor(scale, device=cache.device).double().reshape(-1, 1)
            for cache, scale in ((self.k, k_scale), (self.v, self.options.get("v_scale", k_scale)))
        )
        options = {"window": self.model.window, "causal": self.model.causal}
        options |= {name: self.options.get(name) for name in ("softcap", "sinks")}
        options["query_lens"] = 1 if self.query_lens is None else self.query_lens
        return exact_attention(self.q, k, v, self.table, self.lengths, **options)

    def check(self, plan=None):
        out, lse = self.run(plan)
        exact, exact_lse = self.exact()
        assert relative_error(out, exact) <= self.tolerance(exact)
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-5, rtol=1e-6)
        return out, lse

    def tolerance(self, exact):
        """Twice the error of PyTorch's own attention in a `decode_scene`, and otherwise fixed."""
        if self.query_lens is not None:
            return TOLERANCE[self.q.dtype]
        theirs = gather_and_sdpa(self.q, self.k, self.v, self.table, self.lengths)
        return 2 * relative_error(theirs, exact)

    def select(self, rows):
        """The same cache and queries, for just these rows in this order; and their tokens."""
        ends = self.query_lens.cumsum()
        tokens = [at for row in rows for at in range(ends[row] - self.query_lens[row], ends[row])]
        picked = {name: getattr(self, name)[rows] for name in ("table", "lengths", "query_lens")}
        return replace(self, q=self.q[tokens], **picked), tokens


def make_scene(rows, lengths, query_lens, device, model=Model(), **changes):
    """Table entries that no query sees are wild, and so are the cache's slots: they hold NaN."""
    model = replace(model, **changes)
    (q_heads, kv_heads), block_size = model.heads, model.block_size
    query_lens = np.broadcast_to(query_lens, len(rows)).astype(np.int32)
    table = np.full((len(rows), max(map(len, rows), default=0) + 1), -7, np.int32)
    table[::2] = 2**31 - 1
    used = torch.zeros(max((max(row, default=0) for row in rows), default=0) + 2, block_size)
    for index, (row, length, count) in enumerate(zip(rows, lengths, query_lens, strict=True)):
        start = max(length - count + 1 - (model.window or 2**30), 0) if count else length
        columns, offsets = divmod(np.arange(start, length), block_size)
        table[index, columns] = np.array(row, np.int32)[columns]
        used[table[index, columns], offsets] = 1

    generator = torch.Generator().manual_seed(0)
    q = torch.randn(query_lens.sum(), q_heads, model.dim, generator=generator)
    k, v = (
        torch.randn(*used.shape, kv_heads, dim, generator=generator)
        for dim in (model.dim, model.v_dim or model.dim)
    )
    k[used == 0] = v[used == 0] = torch.nan
    k, v = (cache.to(model.fp8 or model.dtype).to(device) for cache in (k, v))

    options = {"softcap": model.softcap}
    if model.sinks:
        options["sinks"] = 3 * torch.randn(q_heads, generator=generator).to(device, model.dtype)
    if model.fp8:
        options["k_scale"] = 0.5 + torch.rand(kv_heads, generator=generator).to(device)
        options |= {"v_scale": 0.375} if model.rope is None else {}
    if model.rope is not None:
        v = k[..., : model.dim - model.rope]
    lengths = np.array(lengths, np.int32)
    return Scene(model, table, lengths, query_lens, q.to(device, model.dtype), k, v, options)


def decode_scene(rows, lengths, device, **model):
    """Plain attention for one query a row, which the plan is left to assume."""
    return replace(make_scene(rows, lengths, 1, device, **model), query_lens=None)


def tree_scene(tree, device, block_size=16, **model):
    """Decoding on a tree in the notation of `kvgrove bench attention`."""
    batch = tree_batch(tree, block_size)
    rows, lengths = batch.table.tolist(), batch.lengths.tolist()
    return decode_scene(rows, lengths, device, block_size=block_size, **model)


def samples(prefix, tails, block_size=16):
    """Rows and lengths: a shared prefix of whole blocks, and a tail of each row's own."""
    shared, own = prefix // block_size, max(tails) // block_size + 1
    rows = [
        [*range(shared), *range(shared + own * i, shared + own * (i + 1))]
        for i in range(len(tails))
    ]
    return rows, [prefix + tail for tail in tails]
