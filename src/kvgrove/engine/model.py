"""A transformers model, rewired to run packed tokens on a paged cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.batch import Batch
from kvgrove.engine.fusion import fuse
from kvgrove.engine.memory import KVCache, Layer
from kvgrove.engine.seam import Attend, Step, paged_shadow
from kvgrove.engine.survey import survey
from kvgrove.runtime.scalars import check_int

MROPE_MODELS = ("qwen2_vl", "qwen2_5_vl")
TOKENS, SLOTS, POSITIONS = range(3)  # the rows of a step's inputs; M-RoPE has three of positions

_UNSTATED_LENGTH = 2048


class PagedModel:
    """Shares the weights of `source`, which stays as it was."""

    def __init__(self, source: Any, max_model_len: int | None) -> None:
        self.source = source
        self.device: torch.device = source.device
        self.dtype: torch.dtype = source.dtype
        self.config = source.config.get_text_config()
        self.layers = survey(source)
        self.vocab_size: int = self.config.vocab_size
        self.has_mrope = source.config.model_type in MROPE_MODELS
        longest = _longest_context(self.config)
        if max_model_len is None:
            max_model_len = longest or _UNSTATED_LENGTH
        self.max_len = check_int("max_model_len", max_model_len, 2, longest)
        self._source_modules = list(source.modules())
        self._module = paged_shadow(source)
        fuse(self._module, self.max_len)

    def __call__(
        self,
        inputs: Tensor,
        cache: KVCache,
        attends: Mapping[Layer, Attend],
        keep: Tensor | int = 0,
        images: Sequence[tuple[int, Tensor]] = (),
    ) -> Tensor:
        """The logits of the tokens at `keep`, or of all: [tokens, vocabulary].

        `inputs` is int64 [3, T], or [5, T] for M-RoPE. `images` holds embeddings that replace those
        of the tokens, each with the index of its first.
        """
        embeddings = self._module.get_input_embeddings()(inputs[TOKENS])
        for start, features in images:
            embeddings[start : start + len(features)] = features
        positions = inputs[POSITIONS:] if self.has_mrope else inputs[POSITIONS]
        layers = zip(cache.keys, cache.values, map(attends.__getitem__, self.layers), strict=True)
        output = self._module(
            inputs_embeds=embeddings[None],
            position_ids=positions.unsqueeze(-2),
            use_cache=False,
            logits_to_keep=keep,
            return_dict=True,
            kvgrove_step=Step(inputs[SLOTS], positions, layers),
        )
        logits: Tensor = output.logits[0]
        return logits

    def check_source(self) -> None:
        """Its weights may change, but not what the engine was built around."""
        source = self.source
        if (source.dtype, source.device) != (self.dtype, self.device):
            raise ValueError(
                f"the model must stay in {self.dtype} on {self.device}, "
                f"got {source.dtype} on {source.device}"
            )
        resized = source.config.get_text_config().vocab_size != self.vocab_size
        if resized or list(source.modules()) != self._source_modules:
            raise ValueError("the model's modules or vocabulary have changed: make a new LLM")

    def addresses(self) -> list[int]:
        """Where the weights are. A CUDA graph is good for as long as they stay there."""
        tensors = (*self.source.parameters(), *self.source.buffers())
        return [tensor.data_ptr() for tensor in tensors]


def pack_inputs(batch: Batch, has_mrope: bool) -> Ids:
    return np.stack([batch.tokens, batch.slots, *[batch.positions] * (3 if has_mrope else 1)])


def _longest_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # further on, the keys already cached would turn
        return int(rope["original_max_position_embeddings"])
    longest = getattr(config, "max_position_embeddings", None)
    if rope.get("rope_type") == "yarn" and longest and rope.get("factor"):
        stretched = rope["factor"] * rope.get("original_max_position_embeddings", longest)
        return int(max(longest, stretched))
    return longest
