"""Attention plans for a step: one for each kind of layer, and each block table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kvgrove.attn.ops import attention, mla_attention
from kvgrove.attn.plan.plan import Plan
from kvgrove.attn.planner import Planner, plan
from kvgrove.blocks.layered import LayeredBatch
from kvgrove.engine.context import Attend
from kvgrove.engine.outputs import Stats
from kvgrove.models.layers import LayerSpec

Attends = Mapping[LayerSpec, Attend]


class Planning:
    """Plans batches of up to `max_rows` rows, of up to `max_len` tokens each."""

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        device: torch.device,
        block_size: int,
        max_rows: int,
        max_len: int,
        share: bool = True,
    ) -> None:
        self._counts = Counter(layers)
        self._settings: dict[LayerSpec, dict[str, Any]] = {
            layer: {
                "num_q_heads": layer.q_heads,
                "num_kv_heads": layer.kv_heads,
                "head_dim": layer.k_dim + layer.v_dim * layer.latent,
                "block_size": block_size,
                "window": layer.window,
                "share": share,
                "device": device,
            }
            for layer in self._counts
        }
        self._limits: dict[str, Any] = {"max_rows": max_rows, "max_seq_len": max_len}
        self._planners: dict[LayerSpec, Planner] = {}

    def fresh(self, batch: LayeredBatch, stats: Stats | None = None) -> Attends:
        """Plans for any batch. What they read is added to `stats`."""
        plans = {
            layer: plan(
                batch.tables[layer.table], batch.seq_lens, query_lens=batch.query_lens, **settings
            )
            for layer, settings in self._settings.items()
        }
        return self._bind(plans, stats)

    def in_place(self, batch: LayeredBatch, padded_rows: int, stats: Stats) -> Attends:
        """Plans for a decode step, in the buffers that a graph of `padded_rows` rows reads."""
        self._planners = self._planners or {
            layer: Planner(**self._limits, **settings) for layer, settings in self._settings.items()
        }
        plans = {
            layer: planner.plan(batch.tables[layer.table], batch.seq_lens)
            for layer, planner in self._planners.items()
        }
        return self._bind(plans, stats)

    def _bind(self, plans: Mapping[LayerSpec, Plan], stats: Stats | None) -> Attends:
        if stats is not None:
            for layer, own in plans.items():
                stats.attended_tokens += self._counts[layer] * own.stats.attended
                stats.loaded_tokens += self._counts[layer] * own.stats.loaded
        return {
            layer: partial(mla_attention if layer.latent else attention, plan=own)
            for layer, own in plans.items()
        }
