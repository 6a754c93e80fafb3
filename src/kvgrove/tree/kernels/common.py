"""What the three kernels share: tiles, logits, the mask, and the walk from queries to their keys.

On a GPU without TMA, a `Strided` of launch.py stands in for each tensor descriptor. `tree` is
(links, T, window), `scaling` is (scale, soft cap), and `C` is a `Constants` of launch.py.
"""

import triton
import triton.language as tl

from kvgrove.attn.backends.triton.kernels.softmax import LOG2_E, tanh
from kvgrove.runtime.kernels import narrow
from kvgrove.tree import layout

ENDS, POSITIONS = tl.constexpr(layout.ENDS), tl.constexpr(layout.POSITIONS)
PARENTS, CHAIN_STARTS = tl.constexpr(layout.PARENTS), tl.constexpr(layout.CHAIN_STARTS)
FAR = tl.constexpr(2**30)  # beyond any index or position


@triton.jit
def load_tile(
    tensor: tl.tensor_descriptor,
    token: tl.tensor,
    head: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[TOKENS, DIM], from `token` on. Tokens past the end are zeros."""
    if isinstance(tensor, tl.tensor_descriptor):
        return tensor.load([token, head * DIM])
    else:
        pointers, mask = _tile_pointers(tensor, token, head, TOKENS, DIM)
        return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_tile(
    tensor: tl.tensor_descriptor, token: tl.tensor, head: tl.tensor, tile: tl.tensor
) -> None:
    if isinstance(tensor, tl.tensor_descriptor):
        tensor.store([token, head * tile.shape[1]], narrow(tile, tensor.dtype))
    else:
        pointers, mask = _tile_pointers(tensor, token, head, tile.shape[0], tile.shape[1])
        tl.store(pointers, narrow(tile, pointers.dtype.element_ty), mask=mask)


@triton.jit
def _tile_pointers(
    tensor: tl.tuple, token: tl.tensor, head: tl.tensor, TOKENS: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    base, stride, extent = tensor
    rows = (token + tl.arange(0, TOKENS))[:, None].to(tl.int64) * stride
    return base + rows + (head * DIM + tl.arange(0, DIM))[None, :], rows < extent


@triton.jit
def link(tree: tl.tuple, ROW: tl.constexpr, token: tl.tensor, other: tl.constexpr) -> tl.tensor:
    links_ptr, tokens, _ = tree
    return tl.load(links_ptr + ROW * tokens + token, mask=token < tokens, other=other)


@triton.jit
def sees(tree: tl.tuple, query: tl.tensor, key: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The mask. One of `query` and `key` is a column, and the other a row."""
    visible = (key <= query) & (query < link(tree, ENDS, key, 0))
    if C.windowed:
        visible &= link(tree, POSITIONS, query, 0) < link(tree, POSITIONS, key, 0) + tree[2]
    return visible


@triton.jit
def to_logits(scores: tl.tensor, scaling: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Logits in base 2, and their slope: that of natural logits in the scaled scores."""
    scale, softcap = scaling
    if C.capped:
        capped = tanh(scores * (scale / softcap))
        return capped * (softcap * LOG2_E), 1 - capped * capped
    else:
        return scores * (scale * LOG2_E), 1.0


@triton.jit
def fold_keys(
    STEP: tl.constexpr,
    state: tl.tuple,
    operands: tl.tuple,
    tree: tl.tuple,
    first: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Put `state` through `STEP` for each KV tile that the query tile at `first` sees.

    Those keys are the tile's own tokens and the ancestors of its first, which lie in a few chains.
    Ancestors above the tile's shallowest token belong to all of its queries, and need no mask.
    """
    query = first + tl.arange(0, C.block_m)
    shallowest = tl.min(link(tree, POSITIONS, query, FAR))
    last, stop = first, tl.minimum(first + C.block_m, tree[1])
    while last >= 0:
        start = link(tree, CHAIN_STARTS, last, 0)
        above = shallowest - link(tree, POSITIONS, start, 0)
        last = link(tree, PARENTS, start, 0)
        if C.windowed:
            out_of_reach = above - tree[2] + 1
            masked = start + tl.maximum(out_of_reach, 0)
            last = tl.where(out_of_reach >= 0, -1, last)
        else:
            masked = start + tl.maximum(tl.minimum(above, stop - start), 0) // C.block_n * C.block_n
            for at in range(start, masked, C.block_n):
                state = STEP(state, operands, at, None, C)
        for at in range(masked, stop, C.block_n):
            key = at + tl.arange(0, C.block_n)
            key = tl.where(key < stop, key, FAR)
            state = STEP(state, operands, at, sees(tree, query[:, None], key[None, :], C), C)
        stop = last + 1
    return state


@triton.jit
def query_tile(heads: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """This CTA's first query and its head. Late tiles see the most keys, and so start first."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    return index // heads * C.block_m, index % heads
