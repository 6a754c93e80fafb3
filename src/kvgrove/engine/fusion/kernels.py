"""The kernels of `ops.py`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from kvgrove.runtime.gpu import describe_gpu
from kvgrove.runtime.kernels import dot, griddep_wait, narrow
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.scalars import padded

_ELEMENTS = 2048  # for one program of an elementwise kernel
_PROJECTION = {"tile": (16, 128), "num_warps": 2, "num_stages": 6}  # outputs and inputs
_GATED = {"tile": (64, 128), "num_warps": 4, "num_stages": 4, "maxnreg": 128}


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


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
        factor = factor * _silu(tl.load(gate + at, mask, 0.0).to(tl.float32))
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
    product = _silu(tl.load(gate + at, mask).to(tl.float32)) * tl.load(up + at, mask)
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
def _store(out: tl.tensor, tile: tl.tensor, rows: tl.tensor, OUTPUTS: tl.constexpr) -> None:
    row = tl.arange(0, tile.shape[0])[:, None]
    column = tl.program_id(0) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + row * OUTPUTS + column, narrow(tile, out.dtype.element_ty), row < rows)


@triton.jit(do_not_specialize=["rows"])
def project_qkv(
    x: tl.tensor,  # [rows, WIDTH]
    out: tl.tensor,  # [rows, Q + K + V]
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
    first = (first - tl.where(is_v, Q + K, tl.where(is_k, Q, 0))).to(tl.int64)
    weight = tl.where(is_v, v_weight, tl.where(is_k, k_weight, weight))
    total = _product(x, weight + first * WIDTH, rows, WIDTH, TILE)
    if bias is not None:
        bias = tl.where(is_v, v_bias, tl.where(is_k, k_bias, bias))
        total += tl.load(bias + first + tl.arange(0, TILE[1]))[None, :]
    _store(out, total, rows, Q + K + V)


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
    start = tl.program_id(0).to(tl.int64) * TILE[1] * WIDTH
    gate = _silu(_product(x, gate_weight + start, rows, WIDTH, TILE))
    _store(out, gate * _product(x, up_weight + start, rows, WIDTH, TILE), rows, OUTPUTS)


_normalize, _silu_and_mul = Launcher(normalize_rows), Launcher(silu_and_mul)
_qkv, _gated = Launcher(project_qkv), Launcher(project_gated)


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


def qkv(x: Tensor, linears: Sequence[nn.Linear]) -> Sequence[Tensor]:
    sizes = [len(each.weight) for each in linears]
    tensors = [each.weight for each in linears] + [each.bias for each in linears]
    return _project(_qkv, _PROJECTION, x, tensors, sizes).split_with_sizes(sizes, -1)


def gated(x: Tensor, gate: nn.Linear, up: nn.Linear) -> Tensor:
    return _project(_gated, _GATED, x, [gate.weight, up.weight], [len(gate.weight)])


def _project(
    launch: Launcher, config: dict, x: Tensor, tensors: Sequence[Tensor], sizes: list[int]
) -> Tensor:
    out, width = x.new_empty(*x.shape[:-1], sum(sizes)), x.shape[-1]
    options, rows = dict(config), x.numel() // width
    tile = (max(padded(rows), 16), *options.pop("tile"))
    grid = (sum(sizes) // tile[1], 1, 1)
    layout = (width, *sizes, tile, early := _starts_early(x))
    launch(x.device, grid, (x, out, *tensors), (rows,), layout, **options, launch_pdl=early)
    return out


def _starts_early(x: Tensor) -> bool:
    return x.is_cuda and describe_gpu(x.device).capability >= 90
