"""Plans vLLM's batches, once a step for each group of layers. It needs no vLLM."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from kvgrove.attn.bounded import BoundedPlanner
from kvgrove.attn.plan.plan import Plan
from kvgrove.attn.planner import plan
from kvgrove.attn.planning.inputs import needs_host
from kvgrove.integrations.vllm.layer import PlanMetadata, PlanShape, Rows, SpanPlans
from kvgrove.integrations.vllm.refusals import OTHER_DRAFT_BACKEND, unsupported
from kvgrove.integrations.vllm.savings import ReadCounter
from kvgrove.integrations.vllm.spans import Spans, find_span_rows
from kvgrove.runtime.uploads import upload_array

_SMALLER = "lower --max-num-seqs or --max-model-len"


class Batch(Protocol):
    """What is read of vLLM's `CommonAttentionMetadata`. The first three are on the device."""

    block_table_tensor: Tensor  # [rows, blocks]
    seq_lens: Tensor  # [rows]; 0 in the rows that pad the batch to a graph's size
    query_start_loc: Tensor  # [rows + 1]
    query_start_loc_cpu: Tensor  # the device may divide the draft tokens otherwise
    seq_lens_cpu_upper_bound: Tensor | None
    num_actual_tokens: int
    max_query_len: int  # these two are upper bounds
    max_seq_len: int
    causal: bool | Tensor
    mm_req_doc_ranges: Spans | None


class StepPlanner:
    """Plans for vLLM's layers that have one block table. `options` are `BoundedPlanner`'s.

    Without its hybrid cache manager, vLLM gives one table to layers with different windows.

    Args:
        drafting: whether there are draft tokens. The host then knows only bounds on the lengths,
            and a drafter may run past a row's end, which costs no more than its drafts.
        causal: what batches are expected to be. Room for the other kind is made when one comes.
        mla: whether the keys are the values too.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        *,
        device: torch.device,
        drafting: bool = False,
        causal: bool = True,
        mla: bool = False,
        **options: Any,
    ) -> None:
        self._drafting, self._block_size = drafting, options["block_size"]
        self._options: dict[str, Any] = {**options, "device": device}
        counts: Counter[PlanShape] = Counter()
        self._longest_spans: dict[PlanShape, float] = {}
        self.can_replan = not needs_host(options["max_rows"])  # which a graph cannot capture
        for layer in layers:
            counts[shape := layer.impl.shape] += 1
            if getattr(layer, "use_mm_prefix", False):
                # A drafter that clamps a span to its window unasked risks only its drafts.
                clamped = layer.mm_prefix_clamp_sliding_window or layer.is_draft_layer
                longest = shape.window if shape.window and not clamped else math.inf
                self._longest_spans[shape] = min(longest, self._longest_spans.get(shape, longest))
            if getattr(layer, "attention_chunk_size", None):
                self.can_replan = False  # its rows are copies, which no drafter advances
        parts = 1 if mla else 2
        self.counters = {
            shape: ReadCounter(count * parts * shape.num_kv_heads * shape.head_dim, device)
            for shape, count in counts.items()
        }
        self._planners: dict[bool, dict[PlanShape, BoundedPlanner]] = {}
        self._planners_for(causal)

    def plan(self, batch: Batch, count: int | None = None) -> PlanMetadata:
        """Plan the first `count` rows, or all, in place: that is how graphs come to see it."""
        rows = Rows(batch.block_table_tensor, batch.seq_lens, batch.query_start_loc)
        if count is not None and count < rows.seq_lens.shape[0]:
            rows = Rows(rows.table[:count], rows.seq_lens[:count], rows.starts[: count + 1])
        count, real = rows.seq_lens.shape[0], not _is_placeholder(batch)
        planners = self._planners_for(batch.causal)
        self._check(batch, real)

        query_lens = None if _has_one_query_a_row(batch, count) else rows.starts.diff()
        step = PlanMetadata({}, rows, bool(batch.causal))
        for shape, planner in planners.items():
            if _fits(batch, count, planner.room):
                step.plans[shape] = planner.plan(rows.table, rows.seq_lens, query_lens)
            else:
                step.plans[shape] = planner.plan_large(*rows[:2], rows.starts.diff())
            if real:
                self._count(shape, step.plans[shape])
        if batch.mm_req_doc_ranges and self._longest_spans and batch.max_query_len > 1:
            step.mm_prefix_range = self._plan_spans(batch, batch.mm_req_doc_ranges)
        return step

    def replan(self, step: PlanMetadata) -> None:
        """Plan a drafter's next step from what its tensors hold now. A graph can capture this."""
        table, seq_lens, starts = step.rows
        query_lens, most = starts.diff(), table.numel() * self._block_size
        for shape, planner in self._planners[step.causal].items():
            lengths = seq_lens
            if most > planner.room:  # rows beyond it get poor drafts, which the model rejects
                lengths = seq_lens * (seq_lens.cumsum(0) <= planner.room)
            step.plans[shape] = planner.plan(table, lengths, query_lens)

    def _planners_for(self, causal: bool | Tensor) -> dict[PlanShape, BoundedPlanner]:
        if isinstance(causal, Tensor):
            raise unsupported("causal and non-causal rows in one batch")
        if causal not in self._planners:
            self._planners[causal] = {shape: self._make(shape, causal) for shape in self.counters}
        return self._planners[causal]

    def _make(self, shape: PlanShape, causal: bool) -> BoundedPlanner:
        try:
            planner = BoundedPlanner(**shape._asdict(), causal=causal, **self._options)
        except ValueError as error:
            raise ValueError(f"kvgrove cannot plan: {error}; {_SMALLER}") from None
        if planner.lost_hopper:
            message = f"kvgrove's plans are too large for its fastest kernel; {_SMALLER}"
            warnings.warn(message, stacklevel=1)
        return planner

    def _check(self, batch: Batch, real: bool) -> None:
        """The GPU's planner would cut what does not fit, so refuse all that the host can see."""
        if batch.num_actual_tokens > (most := self._options["max_query_tokens"]):
            raise ValueError(
                f"the batch has {batch.num_actual_tokens:,} tokens, but kvgrove has room for "
                f"{most:,}; raise --max-num-batched-tokens"
            )
        held = batch.block_table_tensor.shape[1] * self._block_size
        if real and not self._drafting and batch.max_seq_len > held:
            raise ValueError(
                f"a row has {batch.max_seq_len:,} tokens, but its block table holds {held:,}"
            )
        if not batch.causal:
            self.check_non_causal(batch.max_query_len)

    def check_non_causal(self, queries: int) -> None:
        """vLLM's window reaches as far ahead as back, and ours to the end of the row."""
        for shape in self.counters:
            if shape.window and queries > shape.window:
                feature = f"{queries} non-causal queries in a window of {shape.window}"
                raise unsupported(feature, *[OTHER_DRAFT_BACKEND] * self._drafting)

    def _count(self, shape: PlanShape, made: Plan) -> None:
        if cut := self.counters[shape].add(made):
            message = "vLLM gave kvgrove lengths that the rows' blocks cannot hold"
            if not self._drafting:
                raise RuntimeError(f"{message}: the results of {cut:,} rows were wrong")
            warnings.warn(message, stacklevel=1)

    def _plan_spans(self, batch: Batch, spans: Spans) -> SpanPlans | None:
        if (lengths := batch.seq_lens_cpu_upper_bound) is None:
            raise unsupported("images in a batch whose lengths are only on the GPU")
        if not (found := find_span_rows(spans, lengths, batch.query_start_loc_cpu)):
            return None
        device, columns = batch.seq_lens.device, max(found.seq_lens) // self._block_size
        table = batch.block_table_tensor[:, : columns + 1][upload_array(found.rows, device)]
        settings = {name: self._options[name] for name in ("block_size", "deterministic", "device")}
        settings |= {"query_lens": found.query_lens, "causal": False}
        plans = {}
        for shape, longest in self._longest_spans.items():
            if found.longest > longest:
                raise unsupported(f"a span of {found.longest} that overrides a window of {longest}")
            plans[shape] = plan(table, found.seq_lens, **shape._asdict(), **settings)
        return SpanPlans(plans, upload_array(found.tokens, device))


def _is_placeholder(batch: Batch) -> bool:
    """Whether no row has tokens before its queries, as in the batches that vLLM warms up with."""
    lengths = batch.seq_lens_cpu_upper_bound
    return lengths is not None and bool(lengths.numpy().sum() <= batch.num_actual_tokens)


def _has_one_query_a_row(batch: Batch, count: int) -> bool:
    """Then the plan needs no query lengths. Rows of padding take tokens of padding, and give 0."""
    if batch.max_query_len != 1 or count > batch.num_actual_tokens:
        return False
    starts = batch.query_start_loc_cpu.numpy()
    return bool(starts[starts[count]] == starts[count])


def _fits(batch: Batch, count: int, room: int) -> bool:
    if count * batch.max_seq_len <= room:
        return True
    lengths = batch.seq_lens_cpu_upper_bound
    return lengths is not None and bool(lengths.numpy()[:count].sum() <= room)
