"""What mixers compute, over packed rows that each go from one state to the next. Differentiable."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.extras import require
from kvgrove.runtime.uploads import upload_array

NORM_EPSILON = 1e-6

_CHUNK = 64


class Rows:
    """How T packed tokens divide into N rows, none of them empty. Made once for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self._device = list(lengths), device
        offsets = np.cumsum([0, *self.lengths])
        self.host_offsets, self.offsets = torch.from_numpy(offsets), upload_array(offsets, device)
        self._taps: dict[int, tuple[Tensor, Tensor]] = {}

    def taps(self, past: int) -> tuple[Tensor, Tensor]:
        """Indices into each row's `past` earlier inputs, followed by the T new ones.

        Returns those before each token, [past, T], and those that end each row, [N, past].
        """
        if past not in self._taps:
            lengths, offsets = np.array(self.lengths), self.host_offsets.numpy()
            rows, back = np.arange(len(lengths)), np.arange(-past, 0)

            def index(row: np.ndarray, place: np.ndarray) -> Tensor:
                found = place + np.where(
                    place < 0, (row + 1) * past, len(rows) * past + offsets[row]
                )
                return upload_array(found, self._device)

            owners = rows.repeat(lengths)
            before = index(owners, np.arange(len(owners)) - offsets[owners] + back[:, None])
            self._taps[past] = before, index(rows[:, None], lengths[:, None] + back)
        return self._taps[past]


def causal_conv(
    x: Tensor,  # [T, channels]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None,  # [channels]
    rows: Rows,
    initial: Tensor | None = None,  # [N, width - 1, channels]: each row's earlier inputs, or zeros
) -> tuple[Tensor, Tensor]:
    """The outputs, like `x`, and each row's last inputs, like `initial`."""
    past = weight.shape[1] - 1
    if initial is None:
        initial = x.new_zeros(len(rows.lengths), past, x.shape[1])
    before, last = rows.taps(past)
    inputs, weight = torch.cat([initial.flatten(0, 1).to(x.dtype), x]), weight.float()
    out = x * weight[:, past] if bias is None else torch.addcmul(bias, x, weight[:, past])
    for column, tap in enumerate(before):
        out = torch.addcmul(out, inputs.index_select(0, tap), weight[:, column])
    return out.to(x.dtype), inputs[last]


def gated_delta_rule(
    q: Tensor,  # [T, key heads, key dim], as is k
    k: Tensor,
    v: Tensor,  # [T, heads, value dim]; neighbouring heads share a key head
    g: Tensor,  # [T, heads]: the log of the decay
    beta: Tensor,  # [T, heads]
    rows: Rows,
    initial: Tensor | None = None,  # [N, heads, key dim, value dim] in float32, or zeros
) -> tuple[Tensor, Tensor]:
    """The outputs, like `v`, and each row's last state, like `initial`.

    With q and k of unit length, a token decays the state S by exp(g), adds k beta (v - S'k)' to it,
    and puts out S'q / sqrt(key dim).
    """
    # flash-linear-attention would round the products of float32 to TF32.
    if not (v.is_cuda and v.dtype != torch.float32 and uses_triton(v.device)):
        with torch.autocast(v.device.type, enabled=False):
            return _reference(q, k, v, g, beta, rows, initial)
    require("fla", "the gated delta rule on a GPU")
    return _with_fla(q, k, v, g, beta, rows, initial)


def unit_heads(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Queries and keys as the rule uses them: in float32, scaled, and one for each value head."""
    q, k = (
        (x * (x.square().sum(2, keepdim=True) + NORM_EPSILON).rsqrt())
        for x in (q.float(), k.float())
    )
    group = heads // k.shape[1]
    return q.repeat_interleave(group, 1) * k.shape[2] ** -0.5, k.repeat_interleave(group, 1)


def _with_fla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, rows: Rows, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        *(x[None] for x in (q.to(v.dtype), k.to(v.dtype), v, g, beta)),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=rows.offsets,
        cu_seqlens_cpu=rows.host_offsets,  # or it would wait for the GPU to learn them
    )
    return out[0], final


def _reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, rows: Rows, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k = unit_heads(q, k, v.shape[1])
    if initial is None:
        initial = k.new_zeros(len(rows.lengths), *k.shape[1:], v.shape[2])
    columns = (q, k, v.float(), g.float()[..., None], beta.float()[..., None])
    by_row = (x.transpose(0, 1).split(rows.lengths, 1) for x in columns)
    outs, finals = [], []
    for state, *row in zip(initial, *by_row, strict=True):
        for chunk in zip(*(x.split(_CHUNK, 1) for x in row), strict=True):
            out, state = _advance(state, *chunk)
            outs.append(out.transpose(0, 1))
        finals.append(state)
    return torch.cat(outs).to(v.dtype), torch.stack(finals)


def _advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Over a chunk, [heads, tokens, dim or 1].

    What a token adds to the state is linear in what those before it added: a triangular system.
    """
    total = g.double().cumsum(1)  # float32 would lose a small decay that follows large ones
    decay, between = total.exp().float(), (total - total.mT).tril().exp().tril().float()
    added = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - decay * k @ state), upper=False, unitriangular=True
    )
    out = decay * q @ state + between * (q @ k.mT) @ added
    return out, decay[:, -1:] * state + between[:, -1:] * k.mT @ added
