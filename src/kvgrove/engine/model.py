"""A transformers model, rewired to run packed tokens on a paged cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.batch import Batch
from kvgrove.engine.context import Attend, ForwardContext
from kvgrove.engine.fusion import fuse
from kvgrove.engine.memory import KVCache
from kvgrove.models.attention import packed_clone
from kvgrove.models.layers import LayerSpec, inspect_layers
from kvgrove.models.loading import unwrap
from kvgrove.runtime.scalars import check_int

MROPE_MODELS = ("qwen2_vl", "qwen2_5_vl")
TOKENS, SLOTS, POSITIONS = range(3)  # the rows of a step's inputs; M-RoPE has three of positions

_UNSTATED_LENGTH = 2048


class PagedModel:
    """`source` as it is now, whose weights it shares and which it leaves as it was."""

    def __init__(self, source: Any, max_len: int, fused: bool) -> None:
        self.source, base = source, unwrap(source)
        self.device: torch.device = base.device
        self.dtype: torch.dtype = base.dtype
        self.config = base.config.get_text_config()
        specs = inspect_layers(source)
        self.layers = [each for each in specs if isinstance(each, LayerSpec)]
        if len(self.layers) < len(specs):
            raise ValueError("it has layers of type linear_attention or conv")
        self.vocab_size: int = self.config.vocab_size
        self.has_mrope = base.config.model_type in MROPE_MODELS
        self.max_len = max_len
        self._module = packed_clone(source)
        if fused:
            fuse(self._module)

    def __call__(
        self,
        inputs: Tensor,
        cache: KVCache,
        attends: Mapping[LayerSpec, Attend],
        keep: Tensor | int = 0,
        images: Sequence[tuple[int, Tensor]] = (),
    ) -> Tensor:
        """The logits of the tokens at `keep`, or of all: [tokens, vocabulary].

        `inputs` is int64 [3, T], or [5, T] for M-RoPE. `images` holds embeddings that replace those
        of the tokens, each with the index of its first.
        """
        given = {"input_ids": inputs[TOKENS, None]}
        if images:
            embeddings = self._module.get_input_embeddings()(given["input_ids"])
            for start, features in images:
                embeddings[0, start : start + len(features)] = features
            given = {"inputs_embeds": embeddings}
        positions = inputs[POSITIONS:] if self.has_mrope else inputs[POSITIONS]
        layers = zip(cache.keys, cache.values, map(attends.__getitem__, self.layers), strict=True)
        output = self._module(
            **given,
            position_ids=positions.unsqueeze(-2),
            use_cache=False,
            logits_to_keep=keep,
            return_dict=True,
            kvgrove_context=ForwardContext(inputs[SLOTS], positions, layers, cache.kv_cache_dtype),
        )
        logits: Tensor = output.logits[0]
        return logits


def pack_inputs(batch: Batch, has_mrope: bool) -> Ids:
    return np.stack([batch.tokens, batch.slots, *[batch.positions] * (3 if has_mrope else 1)])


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
