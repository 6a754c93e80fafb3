"""One packed forward pass: what goes into the model, what its layers call, and what comes out.

The context travels as a keyword, which gradient checkpointing replays.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from kvgrove.runtime.uploads import upload_array
from kvgrove.training.rows import BatchRows
from kvgrove.tree.attention import tree_attention
from kvgrove.tree.layout import Layout
from kvgrove.tree.packing import PrefixTree
from kvgrove.tree.recurrence import TreeRecurrence

KEYWORD = "kvgrove_context"


class TreeContext:
    """For a batch of [lines, width] that is packed into T tokens."""

    attention_name = "kvgrove_tree"

    def __init__(self, rows: BatchRows, layout: Layout, device: torch.device) -> None:
        self._rows, self._layout, self._device = rows, layout, device
        self._trees = {device: PrefixTree(rows.tokens, rows.offsets, layout, device)}
        self._recurrences: dict[torch.device, TreeRecurrence] = {}
        self.wants_cache, self.wants_dict = False, True  # in the output, as the caller asked

    def __len__(self) -> int:
        return len(self._layout.sources)

    def inputs(self) -> dict[str, Any]:
        positions = upload_array(self._rows.positions[self._layout.sources], self._device)
        tokens = self._trees[self._device].tokens
        packed = {"input_ids": tokens[None], "position_ids": positions[None]}
        return packed | {"use_cache": False, "return_dict": True, KEYWORD: self}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if q.device not in self._trees:  # a model may be spread over several
            rows = self._rows
            self._trees[q.device] = PrefixTree(rows.tokens, rows.offsets, self._layout, q.device)
        return tree_attention(q, k, v, self._trees[q.device], **options)

    @torch.compiler.disable
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._recurrence(x.device).convolve(x, weight, bias)

    @torch.compiler.disable
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return self._recurrence(q.device).delta_rule(q, k, v, g, beta)

    def unpack(self, packed: Tensor) -> Tensor:
        """[..., 1, T, channels] -> [..., lines, width, channels], with zeros for the padding.

        An embedding's backward pass sums a shared token's gradients in float32 and in a set order.
        """
        if packed.ndim > 3:
            return torch.stack([self.unpack(each) for each in packed])
        table = pad(packed[0], (0, 0, 0, 1))
        return embedding(self._indices.to(packed.device), table, padding_idx=len(self))

    @cached_property
    def _indices(self) -> Tensor:
        indices = np.full(self._rows.is_token.shape, len(self))
        indices[self._rows.is_token] = self._layout.indices
        return upload_array(indices, self._device)

    def _recurrence(self, device: torch.device) -> TreeRecurrence:
        if device not in self._recurrences:
            self._recurrences[device] = TreeRecurrence(self._layout, device)
        return self._recurrences[device]
