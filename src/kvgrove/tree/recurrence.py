"""Short convolutions and the gated delta rule over a tree: a branch has its parent's state."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgrove.models.recurrence import Rows, causal_conv, gated_delta_rule
from kvgrove.runtime.uploads import upload_array
from kvgrove.tree.layout import PARENTS, Layout


class _Level(NamedTuple):
    """The nodes that have equally many nodes above them."""

    rows: Rows
    parents: Tensor  # of each node, its parent's index in the level above


class TreeRecurrence:
    """Cuts a tree at its forks into nodes, each of which is a row to the recurrent kernels."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._parents, self._device = layout.links[PARENTS].astype(np.int64), device
        is_fork = np.bincount(self._parents + 1)[self._parents + 1] > 1
        self._starts = np.flatnonzero(is_fork | (self._parents < 0))
        self._lengths = np.diff(self._starts, append=len(self._parents))
        self._nodes = Rows(self._lengths.tolist(), device)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        parents, ancestors = np.append(self._parents, -1), [self._starts]
        for _ in range(weight.shape[1] - 1):
            ancestors.insert(0, parents[ancestors[0]])
        before = upload_array(np.stack(ancestors, 1)[:, :-1].copy(), self._device)
        initial = x[before].masked_fill(before[..., None] < 0, 0)  # [nodes, width - 1, channels]
        return causal_conv(x, weight, bias, self._nodes, initial)[0]

    def delta_rule(self, *columns: Tensor) -> Tensor:
        """Of q, k, v, g and beta, a level at a time."""
        levels, order, back = self._levels
        sizes = [sum(level.rows.lengths) for level in levels]
        by_level = (x.index_select(0, order).split(sizes) for x in columns)
        outs: list[Tensor] = []
        states: Tensor | None = None
        for level, q, k, v, g, beta in zip(levels, *by_level, strict=True):
            initial = None if states is None else states[level.parents]
            out, states = gated_delta_rule(q, k, v, g, beta, level.rows, initial)
            outs.append(out)
        return torch.cat(outs).index_select(0, back)

    @cached_property
    def _levels(self) -> tuple[list[_Level], Tensor, Tensor]:
        """Also the tokens in the order of their levels, and the way back from that."""
        above = self._starts.searchsorted(self._parents[self._starts], "right") - 1
        depths = np.full(len(above) + 1, -1)
        for node, parent in enumerate(above):
            depths[node] = depths[parent] + 1
        levels, members = [], np.empty(0, np.int64)
        for depth in range(depths.max() + 1):
            higher, members = members, np.flatnonzero(depths == depth)
            parents = upload_array(higher.searchsorted(above[members]), self._device)
            levels.append(_Level(Rows(self._lengths[members].tolist(), self._device), parents))
        order = depths[:-1].repeat(self._lengths).argsort(kind="stable")
        return (
            levels,
            upload_array(order, self._device),
            upload_array(order.argsort(), self._device),
        )
