"""A transformers model, rewired to run packed tokens on a paged cache."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.layered import LayeredBatch
from kvgrove.blocks.states import SPARE
from kvgrove.engine.config import EngineConfig
from kvgrove.engine.context import Attend, ForwardContext
from kvgrove.engine.fusion.modules import fuse
from kvgrove.engine.layout import Layout
from kvgrove.engine.memory import KVCache
from kvgrove.engine.states.step import StateStep
from kvgrove.models.attention import packed_clone
from kvgrove.models.images import embed_with_images, take_deepstack
from kvgrove.models.layers import LayerSpec, inspect_layers
from kvgrove.models.loading import IMAGE_MODELS, unwrap
from kvgrove.runtime.scalars import check_int

TOKENS = 0  # the first row of a step's inputs

_UNSTATED_LENGTH = 2048


class PagedModel:
    """`source` as it is now, whose weights it shares and which it leaves as it was."""

    def __init__(self, source: Any, max_len: int, limits: EngineConfig, fused: bool) -> None:
        self.source, base = source, unwrap(source)
        self.device: torch.device = base.device
        self.dtype: torch.dtype = base.dtype
        self.config = base.config.get_text_config()
        layout = Layout(inspect_layers(source), max_len, limits.block_size, limits.num_blocks)
        self.layout, self.layers = layout, layout.layers
        # The other rows of a step's inputs: `LayeredBatch.places`, then positions (3 for M-RoPE).
        self.slot_rows = slice(1, 2 + len(layout.windows))
        self.state_rows = slice(self.slot_rows.stop, self.slot_rows.stop + 2 * bool(layout.states))
        self.position_rows = slice(self.state_rows.stop, None)
        self.vocab_size: int = self.config.vocab_size
        self.has_mrope = base.config.model_type in IMAGE_MODELS
        self.max_len = max_len
        self._module = packed_clone(source)
        if self.has_mrope:
            take_deepstack(unwrap(self._module))
        if fused:
            fuse(self._module)

    def __call__(
        self,
        inputs: Tensor,
        cache: KVCache,
        attends: Mapping[LayerSpec, Attend],
        keep: Tensor | int = 0,
        images: Sequence[tuple[int, Tensor]] = (),
        query_lens: NDArray[np.int32] | None = None,
    ) -> Tensor:
        """The logits of the tokens at `keep`, or of all: [tokens, vocabulary].

        `inputs` is what `pack` or `pad` made. `images` is as for `embed_with_images`. Without
        `query_lens`, each token is a row.
        """
        tokens = inputs[TOKENS, None]
        given = embed_with_images(self._module, tokens, images) if images else {"input_ids": tokens}
        positions = inputs[self.position_rows if self.has_mrope else -1]
        slots = inputs[self.slot_rows].unbind()
        layers = zip(
            cache.keys,
            cache.values,
            (slots[layer.table] for layer in self.layers),
            self.layout.writes,
            map(attends.__getitem__, self.layers),
            strict=True,
        )
        steps = repeat(StateStep.of(inputs[self.state_rows], query_lens)) if cache.states else ()
        states = zip(steps, cache.states, strict=False)
        output = self._module(
            **given,
            position_ids=positions.unsqueeze(-2),
            use_cache=False,
            logits_to_keep=keep,
            return_dict=True,
            kvgrove_context=ForwardContext(positions, layers, cache.kv_cache_dtype, states),
        )
        logits: Tensor = output.logits[0]
        return logits

    def pack(self, batch: LayeredBatch) -> Ids:
        """A step's inputs, int64 [rows, T]."""
        positions = [batch.positions] * (3 if self.has_mrope else 1)
        return np.stack([batch.tokens, *batch.places, *positions])

    def pad(self, inputs: Ids, count: int) -> Ids:
        """With `count` more tokens at the end, which write no KV and only the spare state."""
        padded = np.pad(inputs, ((0, 0), (0, count)))
        padded[self.slot_rows.start : self.state_rows.stop, inputs.shape[1] :] = SPARE
        return padded


def context_length(config: Any, max_model_len: int | None) -> int:
    longest = _longest_context(config)
    if max_model_len is None:
        max_model_len = longest or _UNSTATED_LENGTH
    return check_int("max_model_len", max_model_len, 2, longest)


def _longest_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # further on, the keys already cached would turn
        return int(rope["original_max_position_embeddings"])
    longest = getattr(config, "max_position_embeddings", None)
    if rope.get("rope_type") == "yarn" and longest and rope.get("factor"):
        stretched = rope["factor"] * rope.get("original_max_position_embeddings", longest)
        return int(max(longest, stretched))
    return longest
