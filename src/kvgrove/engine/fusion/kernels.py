"""The kernels of `ops.py`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from kvgrove.runtime.gpu import describe_gpu
from kvgrove.runtime.kernels import dot, griddep_wait, narrow, silu
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.scalars import padded

_ELEMENTS = 2048  # for one program of an elementwise kernel


class _Tiles(NamedTuple):
    """Of a projection. All but `_GATES` were tuned on an H100, for models of 1.5B to 8B."""

    outputs: int
    inputs: int
    warps: int
    stages: int


_FEW_ROWS, _SEVERAL_ROWS = _Tiles(16, 128, 2, 6), _Tiles(64, 64, 4, 6)
_GATED, _GATES = _Tiles(64, 128, 4, 4), _Tiles(16, 128, 4, 4)


@triton.jit(do_not_specialize=["rows"])
def normalize_rows(
    x: tl.tensor,  # [rows, WIDTH], as are all but weight
    out: tl.tensor,
    weight: tl.tensor,  # [WIDTH]
    residual: tl.tensor,  # or None. It is added to x, in place.
    gate: tl.tensor,  # or None
    rows: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,  # of the weight
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    griddep_wait(PDL)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    factor = tl.load(weight + column, column < WIDTH).to(tl.float32) + OFFSET
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    if residual is not None:
        total = narrow(values + tl.load(residual + at, mask, 0.0), x.dtype.element_ty)
        tl.store(x + at, total, mask)
        values = total.to(tl.float32)
    if gate is not None:
        factor = factor * silu(tl.load(gate + at, mask, 0.0).to(tl.float32))
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + at, narrow(values * factor, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"])
def silu_and_mul(
    gate: tl.tensor,  # [rows, WIDTH], which takes the result
    up: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < rows * WIDTH
    product = silu(tl.load(gate + at, mask).to(tl.float32)) * tl.load(up + at, mask)
    tl.store(gate + at, narrow(product, gate.dtype.element_ty), mask)


@triton.jit
def _product(
    x: tl.tensor, weight: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A tile: every row of x, times the rows of a matrix from `weight` on."""
    row, output, column = tl.arange(0, TILE[0]), tl.arange(0, TILE[1]), tl.arange(0, TILE[2])
    x += row[:, None] * WIDTH + column[None, :]
    weight += output[None, :] * WIDTH + column[:, None]
    total = tl.full([TILE[0], TILE[1]], 0.0, tl.float32)
    for start in range(0, WIDTH, TILE[2]):
        inside = start + column < WIDTH
        inputs = tl.load(x + start, (row < rows)[:, None] & inside[None, :], 0.0)
        total = dot(inputs, tl.load(weight + start, inside[:, None], 0.0), total)
    return total


@triton.jit
def _store(out: tl.tensor, tile: tl.tensor, rows: tl.tensor, stride: tl.tensor) -> None:
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + row * stride + column, narrow(tile, out.dtype.element_ty), row < rows)


@triton.jit(do_not_specialize=["rows"])
def project_qkv(
    x: tl.tensor,  # [rows, WIDTH]
    out: tl.tensor,  # [rows, Q], then [rows, K], then [rows, V]
    weight: tl.tensor,  # [Q, WIDTH]
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    bias: tl.tensor,  # [Q]. All three may be None.
    k_bias: tl.tensor,
    v_bias: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,  # rows, outputs and inputs
    PDL: tl.constexpr,
) -> None:
    """Each program streams a few rows of one of the matrices."""
    griddep_wait(PDL)
    first = tl.program_id(0) * TILE[1]
    is_k, is_v = first >= Q, first >= Q + K
    before = tl.where(is_v, Q + K, tl.where(is_k, Q, 0))
    first = (first - before).to(tl.int64)
    weight = tl.where(is_v, v_weight, tl.where(is_k, k_weight, weight))
    total = _product(x, weight + first * WIDTH, rows, WIDTH, TILE)
    if bias is not None:
        bias = tl.where(is_v, v_bias, tl.where(is_k, k_bias, bias))
        total += tl.load(bias + first + tl.arange(0, TILE[1]))[None, :]
    _store(out + rows * before + first, total, rows, tl.where(is_v, V, tl.where(is_k, K, Q)))


@triton.jit(do_not_specialize=["rows"])
def project_gated(
    x: tl.tensor,  # [rows, WIDTH]
    out: tl.tensor,  # [rows, OUTPUTS]
    gate_weight: tl.tensor,  # [OUTPUTS, WIDTH], as is up_weight
    up_weight: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    griddep_wait(PDL)
    first = tl.program_id(0).to(tl.int64) * TILE[1]
    gate = silu(_product(x, gate_weight + first * WIDTH, rows, WIDTH, TILE))
    up = _product(x, up_weight + first * WIDTH, rows, WIDTH, TILE)
    _store(out + first, gate * up, rows, OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def project_delta_gates(
    x: tl.tensor,  # [rows, WIDTH]
    g: tl.tensor,  # [rows, HEADS], written, as is beta
    beta: tl.tensor,
    step_weight: tl.tensor,  # [HEADS, WIDTH], as is beta_weight
    beta_weight: tl.tensor,
    log_rate: tl.tensor,  # [HEADS], as is step_bias
    step_bias: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    griddep_wait(PDL)
    first, row = tl.program_id(0) * TILE[1], tl.program_id(1) * TILE[0]
    heads, at = first + tl.arange(0, TILE[1])[None, :], row.to(tl.int64) * HEADS + first
    x, rows = x + row.to(tl.int64) * WIDTH, rows - row
    step = _product(x, step_weight + first * WIDTH, rows, WIDTH, TILE) + tl.load(step_bias + heads)
    softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
    _store(g + at, -tl.exp(tl.load(log_rate + heads).to(tl.float32)) * softplus, rows, HEADS)
    logit = _product(x, beta_weight + first * WIDTH, rows, WIDTH, TILE)
    _store(beta + at, 1 / (1 + tl.exp(-logit)), rows, HEADS)


_normalize, _silu_and_mul = Launcher(normalize_rows), Launcher(silu_and_mul)
_qkv, _gated, _gates = map(Launcher, (project_qkv, project_gated, project_delta_gates))


def normalize(
    x: Tensor, weight: Tensor, eps: float, offset: int, residual: Tensor | None, gate: Tensor | None
) -> Tensor:
    out, width = torch.empty_like(x), len(weight)
    rows, tile = x.numel() // width, (max(_ELEMENTS // padded(width), 1), padded(width))
    grid, tensors = (triton.cdiv(rows, tile[0]), 1, 1), (x, out, weight, residual, gate)
    layout = (width, offset, *tile, early := _starts_early(x))
    _normalize(x.device, grid, tensors, (rows, eps), layout, num_warps=8, launch_pdl=early)
    return out


def gate_in_place(gate: Tensor, up: Tensor) -> Tensor:
    grid, width = (triton.cdiv(gate.numel(), _ELEMENTS), 1, 1), gate.shape[-1]
    _silu_and_mul(gate.device, grid, (gate, up), (gate.numel() // width,), (width, _ELEMENTS))
    return gate


def project(x: Tensor, linears: Sequence[nn.Linear]) -> list[Tensor]:
    """For up to 128 rows. Of two matrices, the second also stands in for an empty third."""
    rows, sizes = x.numel() // x.shape[-1], [len(each.weight) for each in linears]
    out, three = x.new_empty(rows * sum(sizes)), [*linears, linears[-1]][:3]
    tensors = [out, *(each.weight for each in three), *(each.bias for each in three)]
    _project(_qkv, _FEW_ROWS if rows <= 32 else _SEVERAL_ROWS, 128, x, tensors, [*sizes, 0][:3])
    return [each.view(*x.shape[:-1], -1) for each in out.split([rows * size for size in sizes])]


def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """For up to 32 rows."""
    out = x.new_empty(*x.shape[:-1], len(gate))
    _project(_gated, _GATED, 32, x, [out, gate, up], [len(gate)])
    return out


def gates(x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    shape = len(x), len(weights[0])
    g, beta = x.new_empty(shape, dtype=torch.float32), x.new_empty(shape)
    _project(_gates, _GATES, 16 if len(x) <= 256 else 64, x, [g, beta, *weights], [shape[1]])
    return g, beta


def _project(
    launch: Launcher,
    tiles: _Tiles,
    most_rows: int,
    x: Tensor,
    tensors: Sequence[Tensor],
    sizes: list[int],
) -> None:
    width, early = x.shape[-1], _starts_early(x)
    rows = x.numel() // width
    tile = (min(max(padded(rows), 16), most_rows), tiles.outputs, tiles.inputs)
    grid = (sum(sizes) // tile[1], triton.cdiv(rows, tile[0]), 1)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "launch_pdl": early}
    layout = (width, *sizes, tile, early)
    launch(x.device, grid, (x, *tensors), (rows,), layout, maxnreg=168, **options)


def _starts_early(x: Tensor) -> bool:
    return x.is_cuda and describe_gpu(x.device).has_pdl
