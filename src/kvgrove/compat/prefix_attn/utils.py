"""PAT's helpers for tests and benchmarks."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kvgrove.compat.prefix_attn._generators import (
    generate_random_kv_cache,
    generate_random_prefix_seqs,
    generate_tree_seqs,
)
from kvgrove.compat.prefix_attn._timers import CPUTimer, GPUTimer, Timer
from kvgrove.compat.prefix_attn.data_class import Device, pad_rows
from kvgrove.runtime.checks import check_int

__all__ = [
    "CPUTimer",
    "GPUTimer",
    "Timer",
    "attention_ref",
    "generate_random_kv_cache",
    "generate_random_prefix_seqs",
    "generate_tree_seqs",
    "make_tensor_with_pad",
]


def make_tensor_with_pad(
    x: Sequence[Sequence[Any]],
    pad: Any,
    dtype: torch.dtype,
    max_len: int | None = None,
    device: Device | None = None,
    pin_memory: bool = False,
) -> torch.Tensor:
    """The rows of `x`, padded on the right to `max_len` or to the longest."""
    longest = max(map(len, x), default=0)
    width = longest if max_len is None else check_int("max_len", max_len, longest)
    tensor = torch.tensor(pad_rows(x, pad, width), dtype=dtype, device=device).view(len(x), width)
    pinnable = tensor.device.type == "cpu" and torch.cuda.is_available()
    return tensor.pin_memory() if pin_memory and pinnable else tensor


def attention_ref(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_padding_mask: torch.Tensor | None = None,
    key_padding_mask: torch.Tensor | None = None,
    upcast: bool = True,
    reorder_ops: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense attention that is not causal. Inputs are [batch, tokens, heads, dim].

    Masks are [batch, tokens], true where valid. Returns the output, shaped like q, and the
    probabilities [batch, q_heads, queries, keys]. A masked query, or one with no keys, gives zeros.
    """
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    if upcast:
        q, k, v = q.float(), k.float(), v.float()
    q, k = (q, k * scale) if reorder_ops else (q * scale, k)
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)), k)

    hidden = scores.new_zeros((), dtype=torch.bool)
    if key_padding_mask is not None:
        hidden = hidden | ~key_padding_mask[:, None, None, None, :]
    if query_padding_mask is not None:
        hidden = hidden | ~query_padding_mask[:, None, None, :, None]
    probabilities = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
    out = torch.einsum("bhgqk,bkhd->bqhgd", probabilities, v)
    return out.flatten(2, 3).to(dtype), probabilities.flatten(1, 2).to(dtype)
