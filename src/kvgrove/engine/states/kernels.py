"""The kernels of `step.py`. They read and write each row's state where it lies, once."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.models.recurrence import NORM_EPSILON, Rows
from kvgrove.runtime.kernels import silu
from kvgrove.runtime.launch import Launcher

_TOKEN_TILE = (32, 64)  # tokens and channels, for a program that walks along a row
_TOKENS_PER_PROGRAM = 128
_SINGLE_TILE = (1, 1024)
_VALUE_TILE = 64


@triton.jit
def _slot(slots: tl.tensor, row: tl.tensor, num_slots: tl.tensor) -> tl.tensor:
    slot = tl.load(slots + row)
    return tl.where(slot < 0, slot + num_slots, slot)


@triton.jit
def _inputs_at(
    x: tl.tensor,  # [1, channels] of pointers to the row's first token
    earlier: tl.tensor,  # and to the end of its state
    places: tl.tensor,  # [tokens, 1]: in the row, or before it if negative
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    new = tl.load(x + places * CHANNELS, mask & (places >= 0), 0.0)
    old = tl.load(earlier + places * CHANNELS, mask & (places < 0), 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["sources", "targets"])
def convolve_rows(
    states: tl.tensor,  # [slots, PAST, CHANNELS]
    sources: tl.tensor,  # [rows], as is targets
    targets: tl.tensor,
    x: tl.tensor,  # [T, CHANNELS], as is out
    out: tl.tensor,
    weight: tl.tensor,  # [CHANNELS, PAST + 1]
    bias: tl.tensor,  # [CHANNELS], or None
    offsets: tl.tensor,  # [rows + 1], or None for one token each
    num_slots: tl.int64,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_PAST: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Several programs share a long row. Only the first reads its state, and so may write it."""
    row, share = tl.program_id(0), tl.program_id(2)
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    is_channel = channels < CHANNELS
    if offsets is None:
        start, length = row.to(tl.int64), 1
    else:
        start = tl.load(offsets + row)
        length = (tl.load(offsets + row + 1) - start).to(tl.int32)
    inputs, outputs = x + start * CHANNELS + channels, out + start * CHANNELS + channels
    earlier = states + (_slot(sources, row, num_slots) + 1) * (PAST * CHANNELS) + channels

    for first in range(share * BLOCK_T, length, tl.num_programs(2) * BLOCK_T):
        places = (first + tl.arange(0, BLOCK_T)[:, None]).to(tl.int64)
        mask = (places < length) & is_channel
        total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, is_channel, 0.0).to(tl.float32)
        for tap in tl.static_range(PAST + 1):
            factor = tl.load(weight + channels * (PAST + 1) + tap, is_channel, 0.0).to(tl.float32)
            total += factor * _inputs_at(inputs, earlier, places - PAST + tap, mask, CHANNELS)
        total = silu(total) if SILU else total
        tl.store(outputs + places * CHANNELS, total.to(out.dtype.element_ty), mask)

    kept = tl.arange(0, BLOCK_PAST)[:, None].to(tl.int64)
    is_kept = (kept < tl.where(share == 0, PAST, 0)) & is_channel
    latest = _inputs_at(inputs, earlier, length - PAST + kept, is_kept, CHANNELS)
    tl.debug_barrier()  # the target may be the source
    target = states + _slot(targets, row, num_slots) * (PAST * CHANNELS) + channels
    tl.store(target + kept * CHANNELS, latest.to(states.dtype.element_ty), is_kept)


@triton.jit
def _unit(pointers: tl.tensor, mask: tl.tensor, EPSILON: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask, 0.0).to(tl.float32)
    return x / tl.sqrt(tl.sum(x * x) + EPSILON)


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["sources", "targets"])
def advance_states(
    states: tl.tensor,  # [slots, HEADS, K_DIM, V_DIM]
    sources: tl.tensor,  # [rows], as is targets
    targets: tl.tensor,
    q: tl.tensor,  # [rows, HEADS // GROUP, K_DIM], as is k
    k: tl.tensor,
    v: tl.tensor,  # [rows, HEADS, V_DIM], as is out
    out: tl.tensor,
    g: tl.tensor,  # [rows, HEADS], as is beta
    beta: tl.tensor,
    num_slots: tl.int64,
    q_stride: tl.constexpr,  # from row to row
    k_stride: tl.constexpr,
    v_stride: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key, is_value = keys < K_DIM, values < V_DIM
    query = _unit(q + row * q_stride + head // GROUP * K_DIM + keys, is_key, EPSILON) * SCALE
    key = _unit(k + row * k_stride + head // GROUP * K_DIM + keys, is_key, EPSILON)
    value = tl.load(v + row * v_stride + head * V_DIM + values, is_value, 0.0).to(tl.float32)
    decay = tl.exp(tl.load(g + row * HEADS + head).to(tl.float32))
    rate = tl.load(beta + row * HEADS + head).to(tl.float32)

    cells = states + (head * K_DIM + keys[:, None]) * V_DIM + values[None, :]
    mask, size = is_key[:, None] & is_value[None, :], HEADS * K_DIM * V_DIM
    state = decay * tl.load(cells + _slot(sources, row, num_slots) * size, mask, 0.0)
    state += key[:, None] * (rate * (value - tl.sum(key[:, None] * state, 0)))[None, :]
    tl.debug_barrier()  # the target may be the source
    tl.store(cells + _slot(targets, row, num_slots) * size, state, mask)
    result = tl.sum(query[:, None] * state, 0).to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * V_DIM + values, result, is_value)


_convolve, _advance = Launcher(convolve_rows), Launcher(advance_states)


def convolve(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    x: Tensor,
    out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    has_silu: bool,
    rows: Rows | None,
) -> None:
    slots, past, channels = states.shape
    x, weight = x.contiguous(), weight.contiguous()
    tile = _TOKEN_TILE if rows else _SINGLE_TILE
    tensors = (states, sources, targets, x, out, weight, bias, rows.offsets if rows else None)
    layout = (channels, past, has_silu, triton.next_power_of_2(max(past, 1)), *tile)
    shares = triton.cdiv(len(x), len(sources) * _TOKENS_PER_PROGRAM) if past <= tile[0] else 1
    grid = (len(sources), triton.cdiv(channels, tile[1]), shares)
    _convolve(x.device, grid, tensors, (slots,), layout)


def advance(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
) -> Tensor:
    slots, heads, k_dim, v_dim = states.shape
    q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (q, k, v))
    out = v.new_empty(v.shape)
    tensors = (states, sources, targets, q, k, v, out, g.contiguous(), beta.contiguous())
    sizes = (heads, heads // k.shape[1], k_dim, v_dim, k_dim**-0.5, NORM_EPSILON)
    tile = (triton.next_power_of_2(k_dim), _VALUE_TILE)
    layout = (q.stride(0), k.stride(0), v.stride(0), *sizes, *tile)
    grid = (len(v), heads, triton.cdiv(v_dim, _VALUE_TILE))
    _advance(v.device, grid, tensors, (slots,), layout)
    return out
