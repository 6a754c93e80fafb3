"""Drives the backend as vLLM's model runner does, from buffers that never move."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from kvgrove.cache.fp8 import FORMATS
from kvgrove.integrations.vllm.layer import AttentionLayer
from kvgrove.integrations.vllm.planning import StepPlanner

BLOCKS, BLOCK_SIZE = 20, 16
MAX_ROWS, MAX_TOKENS, MAX_SEQ_LEN = 8, 64, 128
SCALE = 0.15


@dataclass
class Model:
    dtype: torch.dtype
    heads: tuple[int, int]
    dims: tuple[int, int]  # of K and V
    kv_cache_dtype: str = "auto"
    head_major: bool = False
    softcap: float = 0.0
    sinks: bool = False
    scale_shape: tuple[int, ...] = ()
    deterministic: bool = False
    images: bool = False


class Runner:
    """One layer, its cache and its block table. What nothing has written is NaN."""

    def __init__(self, model, window, device, **limits):
        (q_heads, kv_heads), (k_dim, v_dim) = model.heads, model.dims
        self.model, self.window, self.fp8 = model, window, FORMATS.get(model.kv_cache_dtype)
        self.sinks = torch.randn(q_heads).add(2).to(device, model.dtype) if model.sinks else None
        self.impl = AttentionLayer(
            *(q_heads, k_dim, SCALE, kv_heads, None, window, model.kv_cache_dtype, model.softcap),
            sinks=self.sinks,
        )
        k_scale, v_scale = (torch.rand(model.scale_shape).add(0.1).to(device) for _ in "kv")
        self.layer = SimpleNamespace(impl=self.impl, _k_scale=k_scale, _v_scale=v_scale)
        self.layer.is_draft_layer = False
        self.layer.use_mm_prefix = self.layer.mm_prefix_clamp_sliding_window = model.images
        limits = {
            "max_rows": MAX_ROWS,
            "max_query_tokens": MAX_TOKENS,
            "max_seq_len": MAX_SEQ_LEN,
            "cache_tokens": None,
            "graph_tokens": MAX_TOKENS,
        } | limits
        self.planner = StepPlanner(
            [self.layer],
            block_size=BLOCK_SIZE,
            deterministic=model.deterministic,
            device=device,
            **limits,
        )

        cache = torch.full((BLOCKS, BLOCK_SIZE, kv_heads, k_dim + v_dim), torch.nan)
        self.written = cache.flatten(0, 1).double()  # by slot, for the reference
        cache = cache.to(self.fp8).view(torch.uint8) if self.fp8 else cache.to(model.dtype)
        self.cache = cache.to(device).transpose(1, 2)
        if model.head_major:
            self.cache = self.cache.contiguous()

        floats, ints = {"dtype": model.dtype, "device": device}, {"dtype": torch.int32}
        widths = (q_heads * k_dim, kv_heads * k_dim, kv_heads * v_dim)
        self.qkv = torch.zeros(MAX_TOKENS, sum(widths), **floats)
        q, k, v = self.qkv.split(widths, 1)
        self.q, self.k = q.unflatten(1, (q_heads, -1)), k.unflatten(1, (kv_heads, -1))
        self.v = v.unflatten(1, (kv_heads, -1))
        self.out = torch.zeros(MAX_TOKENS, q_heads, v_dim, **floats)
        self.slots = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=device)
        width = limits["max_seq_len"] // BLOCK_SIZE
        self.table = torch.zeros(MAX_ROWS, width, device=device, **ints)
        self.seq_lens = torch.zeros(MAX_ROWS, device=device, **ints)
        self.starts = torch.zeros(MAX_ROWS + 1, device=device, **ints)

    def load(self, batch):
        """Fill the buffers with a batch, random activations, and vLLM's padding."""
        self.batch, tokens = batch, batch["query_start_loc"][-1]
        for buffer, values, padding in (
            (self.table, batch["block_table"], 0),
            (self.seq_lens, batch["seq_lens"], 0),
            (self.starts, batch["query_start_loc"], tokens),
            (self.slots, batch["slot_mapping"], -1),
            (self.qkv, torch.randn(tokens, self.qkv.shape[1]), torch.nan),
        ):
            values = torch.as_tensor(values)
            buffer.fill_(padding)[tuple(map(slice, values.shape))].copy_(values)
        self.out.fill_(torch.nan)

    def plan(self, rows, **changes):
        """The rows beyond the batch's own are padding, for which a graph has tokens too."""
        spare = rows - len(self.batch["seq_lens"])
        lengths, starts = self.batch["seq_lens"] + [0] * spare, self.batch["query_start_loc"]
        starts = torch.tensor(starts + starts[-1:] * spare)
        batch = {
            "block_table_tensor": self.table[:rows],
            "seq_lens": self.seq_lens[:rows],
            "query_start_loc": self.starts[: rows + 1],
            "query_start_loc_cpu": starts,
            "seq_lens_cpu_upper_bound": torch.tensor(lengths),
            "num_actual_tokens": max(int(starts[-1]), rows),
            "max_query_len": int(starts.diff().max()),
            "max_seq_len": max(lengths),
            "causal": self.batch.get("causal", True),
            "mm_req_doc_ranges": self.batch.get("spans"),
        }
        return self.planner.plan(SimpleNamespace(**batch | changes))

    def forward(self, step, tokens):
        q, k, v, slots, out = (t[:tokens] for t in (self.q, self.k, self.v, self.slots, self.out))
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, slots)
        self.impl.forward(self.layer, q, k, v, self.cache, step, output=out)

    def check(self, batch, tokens):
        """Compare the first `tokens` outputs with float64 attention, one query at a time."""
        slots, starts = batch["slot_mapping"], batch["query_start_loc"]
        k, v = self._stored(self.k, self.layer._k_scale), self._stored(self.v, self.layer._v_scale)
        self.written[slots] = torch.cat([k, v], -1)[: len(slots)]
        queries, expected = self.q.cpu().double(), torch.zeros(tokens, *self.out.shape[1:]).double()
        for row, length in enumerate(batch["seq_lens"]):
            blocks = torch.tensor(batch["block_table"][row])
            row_slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
            for token in range(starts[row], starts[row + 1]):
                seen = row_slots[self._seen(batch, row, length - (starts[row + 1] - token))]
                expected[token] = self._attend(queries[token], self.written[seen])
        error = 4 * torch.finfo(self.model.dtype).eps
        torch.testing.assert_close(
            self.out[:tokens].cpu().double(), expected, atol=error, rtol=error
        )

    def _seen(self, batch, row, position):
        """vLLM's mask."""
        keys = torch.arange(batch["seq_lens"][row])
        distance, window = position - keys, self.window or len(keys)
        seen = distance >= 0 if batch.get("causal", True) else distance > -window
        for first, last in batch.get("spans", {}).get(row, []) * self.model.images:
            seen |= (first <= position <= last) & (first <= keys) & (keys <= last)
        return keys[seen & (distance < window)]

    def _stored(self, values, scale):
        if not self.fp8:
            return values.cpu().double()
        scale = scale.cpu().reshape(-1, 1)
        return (values.cpu().float() / scale).to(self.fp8).double() * scale

    def _attend(self, q, kv):
        k, v = kv.repeat_interleave(len(q) // kv.shape[1], 1).split(self.model.dims, -1)
        logits = torch.einsum("hd,thd->th", q, k) * SCALE
        if cap := self.model.softcap:
            logits = cap * torch.tanh(logits / cap)
        if self.sinks is not None:
            logits = torch.cat([logits, self.sinks.cpu().double()[None]])
        return torch.einsum("th,thd->hd", logits.softmax(0)[: len(v)], v)
