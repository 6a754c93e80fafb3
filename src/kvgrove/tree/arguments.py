"""What both backends of tree attention are given."""

from typing import NamedTuple

from torch import Tensor

LSE_ALIGNMENT = 128  # an LSE has whole tiles of queries, so that kernels use it with no mask


class TreeArgs(NamedTuple):
    q: Tensor  # [T, heads, dim]
    k: Tensor  # [T, KV heads, dim]
    v: Tensor  # [T, KV heads, value dim]
    sinks: Tensor | None  # [heads]
    links: Tensor  # [4, T], as in layout.py
    scale: float
    window: int | None
    softcap: float | None


class BackwardArgs(NamedTuple):
    """What the backward kernels take besides. They fill the last four."""

    out: Tensor  # [T, heads, value dim], as is d_out
    lse: Tensor  # [heads, T or more], as is delta
    d_out: Tensor
    delta: Tensor
    dq: Tensor
    dk: Tensor  # [T, parts, dim] in float32: each part is the sum over some heads of a group
    dv: Tensor
