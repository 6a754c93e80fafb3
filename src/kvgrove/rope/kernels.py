"""The one rotary kernel: an optional RMSNorm, the rotation, and an optional cache write.

There is no table of cosines. Computing them hides behind the memory traffic, needs no load that
waits for the position, and works at any position. ROPE is a `rotation.Pairing`.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from kvgrove.cache.fp8 import BITS, Encoding, as_bytes
from kvgrove.cache.kernels.rows import (
    encoding_constants,
    head_scale,
    read_slots,
    store_cached,
    tile_rows,
    token_pointers,
)
from kvgrove.cache.layouts import Cache, row_strides
from kvgrove.rope.rotation import NO_NORM, Norm, Pairing
from kvgrove.runtime.kernels import INTERPRETED, narrow
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.replay import Launch
from kvgrove.runtime.scalars import padded

TILE_ELEMENTS = 2048
WARPS = 4

# 2 pi as the sum of two float32 numbers, which takes whole turns off an angle almost exactly.
_TURN_HIGH = tl.constexpr(6.2831854820251465)
_TURN_LOW = tl.constexpr(math.tau - _TURN_HIGH.value)


@triton.jit
def _cos_sin(angle: tl.tensor) -> tl.tuple:
    if INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        # The hardware's cosine and sine are good to 1e-6, but only within a turn of zero.
        turns = libdevice.rint(angle * (1 / _TURN_HIGH))
        angle = tl.fma(turns, -_TURN_LOW, tl.fma(turns, -_TURN_HIGH, angle))
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    return cos, sin


@triton.jit
def _turn(
    a: tl.tensor, b: tl.tensor, pair: tl.tensor, at: tl.tuple, waves: tl.tensor, ROPE: tl.constexpr
) -> tl.tuple:
    """Rotate the pairs (a, b), which have the numbers `pair`, to the positions `at`."""
    position = at[0]
    if len(at) == 3:
        if ROPE.interleaved:
            on_height = (pair % 3 == 1) & (pair < 3 * ROPE.height_pairs)
            on_width = (pair % 3 == 2) & (pair < 3 * ROPE.width_pairs)
        else:
            on_height = pair >= ROPE.pairs - ROPE.width_pairs - ROPE.height_pairs
            on_width = pair >= ROPE.pairs - ROPE.width_pairs
        position = tl.where(on_width, at[2], tl.where(on_height, at[1], at[0]))
    frequency = tl.load(waves + pair, pair < ROPE.pairs, other=0.0)
    amplitude = tl.load(waves + ROPE.pairs + pair, pair < ROPE.pairs, other=0.0)
    cos, sin = _cos_sin(position * frequency)
    return (a * cos - b * sin) * amplitude, (b * cos + a * sin) * amplitude


@triton.jit
def _turn_neighbours(
    x: tl.tensor, FIRST_PAIR: tl.constexpr, at: tl.tuple, waves: tl.tensor, ROPE: tl.constexpr
) -> tl.tensor:
    a, b = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    a, b = _turn(a, b, FIRST_PAIR + tl.arange(0, x.shape[1] // 2)[None, :], at, waves, ROPE)
    return tl.join(a, b).reshape(x.shape)


@triton.jit
def _channels(ROPE: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr) -> tl.tuple:
    """A head's three pieces, and which of their channels exist: two that turn, and the rest."""
    left = tl.arange(0, HALF)[None, :]
    right = left + (ROPE.pairs if ROPE.neox else HALF)
    rest = 2 * ROPE.pairs + tl.arange(0, REST)[None, :]
    in_left = left < (ROPE.pairs if ROPE.neox else 2 * ROPE.pairs)
    return (left, right, rest), (in_left, right < 2 * ROPE.pairs, rest < ROPE.head_size)


@triton.jit
def _rotate_rows(
    tokens: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    positions: tl.tuple,
    waves: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    ROPE: tl.constexpr,
    AXES: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tuple:
    """Normalise and rotate rows in place. Returns their three pieces as they now are."""
    HAS_REST: tl.constexpr = ROPE.head_size > 2 * ROPE.pairs
    channel, exists = _channels(ROPE, HALF, REST)
    to_left = token_pointers(tokens, strides, token, head, channel[0])
    to_right = token_pointers(tokens, strides, token, head, channel[1])
    to_rest = token_pointers(tokens, strides, token, head, channel[2])
    left = tl.load(to_left, live & exists[0], other=0.0).to(tl.float32)
    right = tl.load(to_right, live & exists[1], other=0.0).to(tl.float32)
    rest = tl.load(to_rest, live & exists[2], other=0.0).to(tl.float32)

    first, axis_stride, token_stride = positions
    at: tl.tuple = ()
    for axis in tl.static_range(AXES):
        position = tl.load(first + axis * axis_stride + token * token_stride, live, other=0)
        at += (position.to(tl.float32),)

    if weight is not None:
        squares = tl.sum(left * left + right * right, 1, keep_dims=True)
        if HAS_REST:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        gain = tl.rsqrt(squares / ROPE.head_size + eps)
        left = left * gain * tl.load(weight + channel[0], exists[0], other=0.0).to(tl.float32)
        right = right * gain * tl.load(weight + channel[1], exists[1], other=0.0).to(tl.float32)
        if HAS_REST:
            rest = rest * gain * tl.load(weight + channel[2], exists[2], other=0.0).to(tl.float32)

    if ROPE.neox:
        left, right = _turn(left, right, channel[0], at, waves, ROPE)
    else:
        left = _turn_neighbours(left, 0, at, waves, ROPE)
        right = _turn_neighbours(right, HALF // 2, at, waves, ROPE)

    DTYPE: tl.constexpr = tokens.dtype.element_ty
    pieces = narrow(left, DTYPE), narrow(right, DTYPE), narrow(rest, DTYPE)
    tl.store(to_left, pieces[0], live & exists[0])
    tl.store(to_right, pieces[1], live & exists[1])
    if HAS_REST and weight is not None:
        tl.store(to_rest, pieces[2], live & exists[2])
    return pieces


@triton.jit(do_not_specialize=["num_tokens", "axis_stride", "num_slots", "num_blocks"])
def rotate_tokens(
    positions: tl.tensor,  # [AXES, tokens]
    waves: tl.tensor,  # [2, pairs]: frequencies and amplitudes
    query: tl.tensor,  # [tokens, Q_HEADS, head_size], rotated in place
    key: tl.tensor,  # [tokens, K_HEADS, head_size], likewise, or None
    q_weight: tl.tensor,  # [head_size] or None
    k_weight: tl.tensor,
    value: tl.tensor,  # [tokens, K_HEADS, V.dim]; without a cache, this and the next five are None
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,  # [num_slots]
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    num_tokens: tl.int64,
    axis_stride: tl.int64,
    eps: tl.float32,
    num_slots: tl.int64,
    num_blocks: tl.int64,
    k_scale: tl.float32,
    v_scale: tl.float32,
    position_stride: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    ROPE: tl.constexpr,
    AXES: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    value_strides: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    V_WIDTH: tl.constexpr,
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
) -> None:
    """Programs take the keys, which have the most to do; then the queries; then the values."""
    tile, at = tl.program_id(0), (positions, axis_stride, position_stride)
    first_query = (num_tokens * K_HEADS + ROWS - 1) // ROWS
    first_value = first_query + (num_tokens * Q_HEADS + ROWS - 1) // ROWS
    if tile >= first_value:
        if slots is not None:
            token, head = tile_rows(tile - first_value, K_HEADS, ROWS)
            v_channel = tl.arange(0, V_WIDTH)[None, :]
            in_v = (token < num_slots) & (v_channel < V.dim)
            v = tl.load(token_pointers(value, value_strides, token, head, v_channel), in_v)
            place = read_slots(slots, token, token < num_slots, num_blocks, K.block_size)
            divisor = head_scale(v_scales, v_scale, head, V_SCALE_STRIDE)
            store_cached(v, v_cache, place, head, v_channel, in_v, divisor, V, FP8)
    elif tile >= first_query:
        token, head = tile_rows(tile - first_query, Q_HEADS, ROWS)
        rows = (token, head, token < num_tokens)
        _rotate_rows(query, query_strides, *rows, at, waves, q_weight, eps, ROPE, AXES, HALF, REST)
    elif K_HEADS > 0:
        token, head = tile_rows(tile, K_HEADS, ROWS)
        rows = (token, head, token < num_tokens)
        if slots is not None:  # loaded before any store, so that all the loads overlap
            place = read_slots(slots, token, token < num_slots, num_blocks, K.block_size)
            divisor = head_scale(k_scales, k_scale, head, K_SCALE_STRIDE)
        k = _rotate_rows(key, key_strides, *rows, at, waves, k_weight, eps, ROPE, AXES, HALF, REST)
        if slots is not None:
            channel, exists = _channels(ROPE, HALF, REST)
            for i in tl.static_range(3 if ROPE.head_size > 2 * ROPE.pairs else 2):
                store_cached(k[i], k_cache, place, head, channel[i], exists[i], divisor, K, FP8)


_launch = Launcher(rotate_tokens)
_NO_WRITE = (None,) * 6, (0, 0, 1.0, 1.0), (None,) * 7


def rotate(
    positions: Tensor,
    waves: Tensor,
    pairing: Pairing,
    query: Tensor,
    key: Tensor | None,
    norm: Norm = NO_NORM,
    write: tuple[Tensor, Cache, Tensor] | None = None,
    encoding: Encoding = BITS,
) -> Launch | None:
    """The launch for checked arguments. `write` is the values, the cache and the slots."""
    count, size, pairs = query.shape[0], pairing.head_size, pairing.pairs
    if count == 0:
        return None
    q_heads = query.numel() // (count * size)
    k_heads = 0 if key is None else key.numel() // (count * size)
    touched = 2 * pairs if write is None and norm is NO_NORM else size
    rows = TILE_ELEMENTS // padded(touched) or 1
    # Two warps would both load a piece with too few elements, and one could see the other's store.
    narrowest = max(32 * WARPS // rows, 2)
    half, rest = max(padded(pairs), narrowest), max(padded(size - 2 * pairs), narrowest)
    *axis_stride, position_stride = positions.stride()
    tensors, scalars, layout = _NO_WRITE if write is None else _write_arguments(*write, encoding)
    heads = (k_heads, q_heads, 0 if write is None else k_heads)
    return Launch(
        _launch,
        query.device,
        (sum(-(-count * each // rows) for each in heads), 1, 1),
        (positions, waves, query, key, norm.q_weight, norm.k_weight, *tensors),
        (count, axis_stride[0] if axis_stride else 0, norm.eps, *scalars),
        (
            position_stride,
            row_strides(query, size),
            None if key is None else row_strides(key, size),
            *(pairing, 3 if axis_stride else 1, q_heads, k_heads, rows, half, rest),
            *layout,
        ),
        WARPS,
    )


def _write_arguments(
    value: Tensor, cache: Cache, slots: Tensor, encoding: Encoding
) -> tuple[tuple[Tensor | None, ...], tuple[float, ...], tuple[object, ...]]:
    k_cache, v_cache, k, v, num_blocks, _ = cache
    if encoding is not BITS:
        k_cache, v_cache = as_bytes(k_cache), as_bytes(v_cache)
    return (
        (value, k_cache, v_cache, slots, encoding.k_scales, encoding.v_scales),
        (slots.numel(), num_blocks, encoding.k_scale, encoding.v_scale),
        (row_strides(value, v.dim), k, v, padded(v.dim), *encoding_constants(encoding)),
    )
