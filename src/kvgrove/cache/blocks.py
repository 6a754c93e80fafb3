"""The ops that copy whole blocks. A cache here is any tensor whose first axis counts blocks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling
from torch.library import custom_op

from kvgrove.cache.indices import as_indices, checkable, upload
from kvgrove.runtime.autograd import refuse_backward
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import check_int, check_writable
from kvgrove.runtime.compiled import writing
from kvgrove.runtime.environment import interpreting
from kvgrove.runtime.replay import Launch, Replayable
from kvgrove.runtime.uploads import capturing

BlockMapping = (
    Tensor | NDArray[np.integer[Any]] | Sequence[Sequence[int]] | Mapping[int, int | Sequence[int]]
)


def copy_blocks(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor], block_mapping: BlockMapping
) -> None:
    """Copy blocks within the K and V cache of every layer, in one launch.

    `block_mapping` holds (source, destination) pairs: [pairs, 2], or {source: [destination, ...]}.
    The pairs run at once, so no destination may also be a source or have two sources. For caches
    with no separate V, such as MLA's, pass an empty `value_caches`.
    """
    for name, layers in (("key_caches", key_caches), ("value_caches", value_caches)):
        if not isinstance(layers, (list, tuple)):
            raise TypeError(f"{name} must be a list of tensors, got {type(layers).__name__}")
    if value_caches and len(value_caches) != len(key_caches):
        raise ValueError(
            f"value_caches must be empty or have {len(key_caches)} layers, as key_caches has, "
            f"got {len(value_caches)}"
        )
    if not (caches := [*key_caches, *value_caches]):
        return
    if is_compiling():
        with writing(*caches):
            _copy_op(caches, len(key_caches), block_mapping)
    else:
        _copy(caches, len(key_caches), block_mapping)
    refuse_backward("copy_blocks", (), caches)


def _copy(caches: Sequence[Tensor], layers: int, block_mapping: BlockMapping) -> None:
    # The kernel takes the caches by address, so the addresses tell one call from another.
    addresses = tuple([cache.data_ptr() for cache in caches if isinstance(cache, Tensor)])
    _copy_within(block_mapping, layers, addresses, *caches)


_copy_op = custom_op(
    "kvgrove::copy_blocks",
    _copy,
    mutates_args=("caches",),
    schema="(Tensor(a!)[] caches, SymInt layers, Tensor block_mapping) -> ()",
)


@Replayable
def _copy_within(
    block_mapping: BlockMapping, layers: int, _addresses: tuple[int, ...], *caches: Tensor
) -> Launch | None:
    for index, cache in enumerate(caches):
        name = f"{'value' if index >= layers else 'key'}_caches[{index % layers}]"
        _check_cache(name, cache, written=True)
        if cache.device != caches[0].device:
            raise ValueError(f"{name} must be on device {caches[0].device}, got {cache.device}")
    device, num_blocks = caches[0].device, min(cache.shape[0] for cache in caches)
    pairs = _check_pairs(block_mapping, device, num_blocks, num_blocks, same_cache=True)
    if not _kernel_serves(device, pairs):
        copy_torch([(cache, cache) for cache in caches], pairs)
        return None
    from kvgrove.cache.kernels.blocks import copy_within

    launches = copy_within(caches, upload("block_mapping", pairs, device))
    if len(launches) == 1:
        return launches[0]
    for launch in launches:
        launch.run()
    return None


def swap_blocks(
    src: Tensor,
    dst: Tensor,
    block_size_in_bytes: int | BlockMapping | None = None,
    block_mapping: BlockMapping | None = None,
) -> None:
    """Copy block i of `src` to block j of `dst`, for each pair (i, j) of `block_mapping`.

    Call it as (src, dst, block_mapping), or as (src, dst, block_size_in_bytes, block_mapping) to
    treat two contiguous tensors as runs of blocks of that size. Either may be on the host. The
    copy is queued on the current stream: until that has run, leave a pinned tensor untouched.
    """
    if block_mapping is None:
        block_mapping, block_size_in_bytes = cast(BlockMapping, block_size_in_bytes), None
    if is_compiling():
        with writing(dst):
            _swap_op(src, dst, block_size_in_bytes, block_mapping)
    else:
        _swap(src, dst, block_size_in_bytes, block_mapping)
    refuse_backward("swap_blocks", (src,), (dst,))


def _swap(src: Tensor, dst: Tensor, block_size_in_bytes: object, mapping: BlockMapping) -> None:
    places = tuple([(t.data_ptr(), _is_pinned(t)) for t in (src, dst) if isinstance(t, Tensor)])
    _copy_between(mapping, places, src, dst, block_size_in_bytes)
    near, far = (dst, src) if src.is_cpu else (src, dst)
    if near.is_cuda and any(pinned for _, pinned in places):
        _keep_alive(far, near.device)


def _keep_alive(pinned: Tensor, device: torch.device) -> None:
    """PyTorch reuses freed pinned memory at once, unless a copy of its own from it is queued."""
    if pinned.numel() and not capturing(device):
        pinned.detach().as_strided((1,), (1,)).to(device, non_blocking=True)


_swap_op = custom_op(
    "kvgrove::swap_blocks",
    _swap,
    mutates_args=("dst",),
    schema="(Tensor src, Tensor(a!) dst, SymInt? block_size_in_bytes, Tensor block_mapping) -> ()",
)


@Replayable
def _copy_between(
    mapping: BlockMapping, _places: object, src: Tensor, dst: Tensor, block_size_in_bytes: object
) -> Launch | None:
    _check_cache("src", src, written=False)
    _check_cache("dst", dst, written=True)
    if isinstance(block_size_in_bytes, Tensor):  # a replay would not see its value change
        raise TypeError("block_size_in_bytes must be an integer, got a tensor")
    if block_size_in_bytes is not None:
        size = check_int("block_size_in_bytes", block_size_in_bytes, 1)
        src, dst = _as_byte_blocks("src", src, size), _as_byte_blocks("dst", dst, size)
    if dst.dtype != src.dtype:
        raise TypeError(f"dst must have the dtype of src, {src.dtype}, got {dst.dtype}")
    (src_blocks, *block), (dst_blocks, *dst_block) = src.shape, dst.shape
    if dst_block != block:
        raise ValueError(f"dst must have blocks of shape {block}, as src has, got {dst_block}")
    near, far = (dst, src) if src.is_cpu else (src, dst)
    device = near.device
    if not far.is_cpu and far.device != device:
        raise ValueError(f"dst must be on the host or on {device}, as src is, got {dst.device}")
    same_cache = src.data_ptr() == dst.data_ptr()
    pairs = _check_pairs(mapping, device, src_blocks, dst_blocks, same_cache)

    if _kernel_serves(device, pairs) and (far.device == device or _is_pinned(far)):
        from kvgrove.cache.kernels.blocks import copy_between

        return copy_between(src, dst, upload("block_mapping", pairs, device))
    copy_torch([(src, dst)], pairs)
    return None


@torch.no_grad()
def copy_torch(routes: Iterable[tuple[Tensor, Tensor]], pairs: Tensor) -> None:
    """For each (source, target), one copy for each run of consecutive blocks."""
    listed = pairs.tolist()
    for source, target in routes:
        runs: list[list[int]] = []
        source_blocks, target_blocks = len(source), len(target)
        for old, new in listed:
            if not (0 <= old < source_blocks and 0 <= new < target_blocks):
                continue
            if runs and (old - runs[-1][0], new - runs[-1][1]) == (runs[-1][2],) * 2:
                runs[-1][2] += 1
            else:
                runs.append([old, new, 1])
        on_gpu = source.is_cuda or target.is_cuda
        for old, new, count in runs:
            target[new : new + count].copy_(source[old : old + count], non_blocking=on_gpu)


def _is_pinned(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_pinned()


def _kernel_serves(device: torch.device, pairs: Tensor) -> bool:
    if not uses_triton(device):
        return False
    # The kernel takes raw addresses, which the interpreter can follow only on the host. And a
    # graph cannot capture the upload of host pairs, but can capture the copies that they name.
    return device.type == "cpu" or not (interpreting() or (pairs.is_cpu and capturing(device)))


def _check_cache(name: str, cache: Tensor, written: bool) -> None:
    if not isinstance(cache, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(cache).__name__}")
    if cache.ndim == 0:
        raise ValueError(f"{name} must have shape [blocks, ...], got []")
    if cache.itemsize > 8:
        raise TypeError(f"{name} must have elements of at most 8 bytes, got {cache.dtype}")
    if written:
        check_writable(name, cache)


def _as_byte_blocks(name: str, cache: Tensor, size: int) -> Tensor:
    if not cache.is_contiguous() or cache.nbytes % size:
        raise ValueError(
            f"with block_size_in_bytes={size:,}, {name} must be contiguous and hold whole blocks, "
            f"got {cache.nbytes:,} bytes with strides {cache.stride()}"
        )
    return cache.view(-1).view(torch.uint8).view(-1, size)


def _check_pairs(
    mapping: object, device: torch.device, source_blocks: int, target_blocks: int, same_cache: bool
) -> Tensor:
    """`mapping` as a tensor [pairs, 2], on `device` or on the host."""
    if not isinstance(mapping, Tensor) and isinstance(mapping, Mapping):
        mapping = [
            (old, new)
            for old, targets in mapping.items()
            for new in (targets if isinstance(targets, Iterable) else [targets])
        ]
    pairs = as_indices("block_mapping", mapping, ("pairs", 2), device)
    if not checkable(pairs):
        return pairs
    source_of: dict[int, int] = {}
    for old, new in pairs.tolist():
        if not (0 <= old < source_blocks and 0 <= new < target_blocks):
            raise ValueError(
                f"block_mapping must take blocks 0 to {source_blocks - 1} "
                f"to blocks 0 to {target_blocks - 1}, got ({old}, {new})"
            )
        if source_of.setdefault(new, old) != old:
            raise ValueError(
                f"block_mapping must give block {new} one source, got {source_of[new]} and {old}"
            )
    if same_cache and (both := [i for i in source_of.values() if source_of.get(i, i) != i]):
        raise ValueError(
            f"block_mapping must not use a block as both source and destination, got {both[0]}"
        )
    return pairs
