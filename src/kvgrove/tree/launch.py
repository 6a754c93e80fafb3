"""Tree attention on a GPU. No binary depends on the tree or on its size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from kvgrove.runtime.gpu import describe_gpu
from kvgrove.runtime.scalars import padded
from kvgrove.tree.arguments import BackwardArgs, TreeArgs
from kvgrove.tree.hopper import launch as hopper
from kvgrove.tree.kernels.backward import tree_attention_dkv, tree_attention_dq
from kvgrove.tree.kernels.forward import tree_attention_forward
from kvgrove.tree.tiles import KernelTiles, Tiles, choose_tiles

_ALIGNMENT = 16  # of addresses in bytes and of strides in elements, for wide loads
_WAVES = 8  # KV tiles differ greatly in their work, so each multiprocessor should get several


class Constants(NamedTuple):
    block_m: int
    block_n: int
    dim: int  # padded, as is v_dim
    v_dim: int
    windowed: bool
    capped: bool


class Strided(NamedTuple):
    """What a TMA descriptor says, for GPUs without TMA."""

    base: Tensor
    stride: int  # from one token to the next
    extent: int  # tokens x stride. Triton would compile anew for some numbers of tokens.


def forward(args: TreeArgs, out: Tensor, lse: Tensor) -> None:
    """Fill `out` [T, heads, value dim] and `lse` [heads, T or more]."""
    q, k, v, result = map(_padded, (args.q, args.k, args.v, out))
    sinks = None if args.sinks is None else args.sinks.float().clone()
    dense = args._replace(q=q, k=k, v=v, sinks=sinks)
    (hopper.forward if hopper.supports(dense) else _forward)(dense, result, lse)
    if result is not out:
        out.copy_(result[..., : out.shape[2]])


def backward(
    args: TreeArgs, out: Tensor, lse: Tensor, d_out: Tensor, delta: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. Fills `delta`, like `lse`, with each `out` dot `d_out`."""
    q, k, v, out, d_out = map(_padded, (args.q, args.k, args.v, out, d_out))
    dense, (tokens, heads, _) = args._replace(q=q, k=k, v=v), q.shape
    is_hopper = hopper.supports(dense)
    kv_tiles = cdiv(tokens, hopper.BLOCK if is_hopper else _tiles(args).dkv.block_n)
    parts = heads // _heads_per_cta(args, kv_tiles)
    dk, dv = (lse.new_empty(tokens, parts, x.shape[2]) for x in (k, v))
    into = BackwardArgs(out, lse, d_out, delta, q.new_empty(q.shape), dk, dv)
    (hopper.backward if is_hopper else _backward)(dense, into)
    return into.dq[..., : args.q.shape[2]].contiguous(), _summed(dk, args.k), _summed(dv, args.v)


def _forward(args: TreeArgs, out: Tensor, lse: Tensor) -> None:
    tiles, (tokens, heads, _) = _tiles(args).forward, args.q.shape
    m, n = tiles.block_m, tiles.block_n
    tensors = _tiled(args.q, m), _tiled(args.k, n), _tiled(args.v, n), _tiled(out, m), args.sinks
    _launch(tree_attention_forward, cdiv(tokens, m) * heads, tiles, tensors, lse, args)


def _backward(args: TreeArgs, into: BackwardArgs) -> None:
    (q, k, v), (out, lse, d_out, delta, dq, dk, dv) = args[:3], into
    tiles, (tokens, heads, _), parts = _tiles(args), q.shape, dk.shape[1]

    m, n = tiles.dq.block_m, tiles.dq.block_n
    tensors = _tiled(q, m), _tiled(k, n), _tiled(v, n), *(_tiled(x, m) for x in (out, d_out, dq))
    _launch(tree_attention_dq, cdiv(tokens, m) * heads, tiles.dq, (*tensors, delta), lse, args)

    m, n = tiles.dkv.block_m, tiles.dkv.block_n
    tensors = _tiled(q, m), _tiled(k, n), _tiled(v, n), _tiled(d_out, m), _tiled(dk, n)
    tensors += (_tiled(dv, n), heads // parts, delta)
    _launch(tree_attention_dkv, cdiv(tokens, n) * parts, tiles.dkv, tensors, lse, args)


def _summed(parts: Tensor, like: Tensor) -> Tensor:
    _, kv_heads, dim = like.shape
    parts = parts[..., :dim]
    if parts.shape[1] > kv_heads:
        parts = torch.unflatten(parts, 1, (kv_heads, -1)).sum(2)
    return parts.to(like.dtype).contiguous()


def _tiles(args: TreeArgs) -> KernelTiles:
    widest = max(_width(args.k), _width(args.v))
    return choose_tiles(widest, args.q.itemsize, describe_gpu(args.q.device))


def _heads_per_cta(args: TreeArgs, kv_tiles: int) -> int:
    """As many of a group as leave enough CTAs. What several CTAs find is summed afterwards."""
    heads, group = args.q.shape[1], args.q.shape[1] // args.k.shape[1]
    most = int(kv_tiles * heads / _WAVES / describe_gpu(args.q.device).multiprocessors)
    return max((n for n in range(1, min(most, group) + 1) if group % n == 0), default=1)


def _width(x: Tensor) -> int:
    return max(padded(x.shape[2]), 32)


def _padded(x: Tensor) -> Tensor:
    """`x` as the kernels take it: aligned, its heads side by side and of a power of two."""
    step, head_step, dim_step = x.stride()
    is_dense = (head_step, dim_step) == (x.shape[2], 1) and x.shape[2] == _width(x)
    if is_dense and step and not (step % _ALIGNMENT or x.data_ptr() % _ALIGNMENT):
        return x
    copy = x.new_zeros(*x.shape[:2], _width(x))
    copy[..., : x.shape[2]] = x
    return copy


def _tiled(x: Tensor, tile_tokens: int) -> Any:
    (tokens, heads, dim), stride = x.shape, x.stride(0)
    if describe_gpu(x.device).capability >= 90:
        return TensorDescriptor(x, [tokens, heads * dim], [stride, 1], [tile_tokens, dim])
    return Strided(x, stride, tokens * stride)


def _launch(
    kernel: Any, ctas: int, tiles: Tiles, tensors: tuple[Any, ...], lse: Tensor, args: TreeArgs
) -> None:
    (tokens, heads, _), device = args.q.shape, args.q.device
    tree = args.links, tokens, args.window or 0
    scalars = heads, heads // args.k.shape[1], args.scale, args.softcap or 0.0
    switches = args.window is not None, args.softcap is not None
    constants = Constants(tiles.block_m, tiles.block_n, _width(args.k), _width(args.v), *switches)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[ctas,](*tensors, lse, lse.stride(0), *tree, *scalars, constants, **options)
