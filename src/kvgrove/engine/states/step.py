"""A step of the layers that have a state: each row's goes from one slot to another, or the same."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.models.recurrence import Rows, causal_conv, gated_delta_rule, unit_heads
from kvgrove.runtime.backend import uses_triton


class StateStep(NamedTuple):
    """The first `num_single` rows have one token each. If all do, a graph can capture the step."""

    sources: Tensor  # [rows] of slots, of which negative ones count from the end
    targets: Tensor
    num_single: int
    longer: Rows | None  # the other rows

    @classmethod
    def of(cls, slots: Tensor, query_lens: NDArray[np.int32] | None) -> "StateStep":
        """`slots` is [2, T], with the rows' first. Without `query_lens`, each token is a row."""
        if query_lens is None:
            return cls(slots[0], slots[1], slots.shape[1], None)
        rows, lengths = len(query_lens), query_lens.tolist()
        single = next((row for row, length in enumerate(lengths) if length > 1), rows)
        longer = Rows(lengths[single:], slots.device) if single < rows else None
        return cls(slots[0, :rows], slots[1, :rows], single, longer)

    def convolve(
        self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool = False
    ) -> Tensor:
        """`causal_conv`, and then perhaps SiLU, with `states` of [slots, width - 1, channels]."""
        single, convolve, out = self.num_single, _convolve, x.new_empty(x.shape)
        if uses_triton(x.device):
            from kvgrove.engine.states.kernels import convolve
        if single:
            slots = self._slots(0, single)
            convolve(states, *slots, x[:single], out[:single], weight, bias, silu, None)
        if self.longer:
            slots = self._slots(single)
            convolve(states, *slots, x[single:], out[single:], weight, bias, silu, self.longer)
        return out

    def delta_rule(self, states: Tensor, *tokens: Tensor) -> Tensor:
        """`gated_delta_rule` of q, k, v, g and beta, with `states` in place of `initial`."""
        single, advance = self.num_single, _advance
        if uses_triton(states.device):
            from kvgrove.engine.states.kernels import advance
        outs = []
        if single:
            outs.append(advance(states, *self._slots(0, single), *(x[:single] for x in tokens)))
        if self.longer:
            sources, targets = self._slots(single)
            q, k, v, g, beta = (x[single:] for x in tokens)
            out, states[targets] = gated_delta_rule(q, k, v, g, beta, self.longer, states[sources])
            outs.append(out)
        return torch.cat(outs) if len(outs) > 1 else outs[0]

    def _slots(self, start: int, stop: int | None = None) -> tuple[Tensor, Tensor]:
        return self.sources[start:stop], self.targets[start:stop]


def _convolve(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    x: Tensor,
    out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    has_silu: bool,
    rows: Rows | None,  # or one token each
) -> None:
    if rows:
        total, states[targets] = causal_conv(x, weight, bias, rows, states[sources])
    else:
        inputs = torch.cat([states[sources], x[:, None].to(states.dtype)], 1)
        states[targets] = inputs[:, 1:]
        total = (inputs * weight.T.float()).sum(1) + (0 if bias is None else bias)
    out.copy_(torch.nn.functional.silu(total) if has_silu else total)


def _advance(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
) -> Tensor:
    """The delta rule, for one token in each row."""
    q, k = (x[..., None] for x in unit_heads(q, k, v.shape[1]))
    state = states[sources] * g.float().exp()[..., None, None]
    state += k * (beta[..., None] * (v - (k * state).sum(2)))[:, :, None]
    states[targets] = state
    return (q * state).sum(2).to(v.dtype)
