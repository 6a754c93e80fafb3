"""Attention plans for a step: one for each kind of layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

import kvgrove as kg
from kvgrove.blocks.batch import Batch
from kvgrove.engine.memory import Layer
from kvgrove.engine.outputs import Stats
from kvgrove.engine.seam import Attend

Attends = Mapping[Layer, Attend]


class Planning:
    """Plans batches of up to `max_rows` rows, of up to `max_len` tokens each."""

    def __init__(
        self,
        layers: Sequence[Layer],
        device: torch.device,
        block_size: int,
        max_rows: int,
        max_len: int,
        share: bool = True,
    ) -> None:
        self._counts = Counter(layers)
        self._settings: dict[Layer, dict[str, Any]] = {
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
        self._planners: dict[Layer, kg.Planner] = {}

    def fresh(self, batch: Batch, stats: Stats | None = None) -> Attends:
        """Plans for any batch. What they read is added to `stats`."""
        rows = (batch.block_table, batch.seq_lens)
        plans = {
            layer: kg.plan(*rows, query_lens=batch.query_lens, **settings)
            for layer, settings in self._settings.items()
        }
        return self._bind(plans, stats)

    def in_place(self, batch: Batch, padded_rows: int, stats: Stats) -> Attends:
        """Plans for a decode step, in the buffers that a graph of `padded_rows` rows reads."""
        self._planners = self._planners or {
            layer: kg.Planner(**self._limits, **settings)
            for layer, settings in self._settings.items()
        }
        rows = (batch.block_table, batch.seq_lens)
        return self._bind({layer: p.plan(*rows) for layer, p in self._planners.items()}, stats)

    def _bind(self, plans: Mapping[Layer, kg.Plan], stats: Stats | None) -> Attends:
        if stats is not None:
            for layer, plan in plans.items():
                stats.attended_tokens += self._counts[layer] * plan.stats.attended
                stats.loaded_tokens += self._counts[layer] * plan.stats.loaded
        return {
            layer: partial(kg.mla_attention if layer.latent else kg.attention, plan=plan)
            for layer, plan in plans.items()
        }
