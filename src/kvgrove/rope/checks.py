"""Checks of what a rotary embedding is called with."""

import torch
from torch import Tensor

from kvgrove.cache.indices import INDEX_DTYPES
from kvgrove.rope.rotation import Pairing
from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor, check_writable
from kvgrove.runtime.internals import assert_on_device
from kvgrove.runtime.uploads import capturing


def is_batched(positions: Tensor, pairing: Pairing) -> bool:
    """Whether `positions` is [batch, seq]."""
    return not pairing.mrope and isinstance(positions, Tensor) and positions.ndim == 2


def check_inputs(
    pairing: Pairing,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Returns the positions, with their offsets added."""
    if is_batched(positions, pairing):
        check_tensor("positions", positions, ("batch", "seq"), INDEX_DTYPES)
        tokens = tuple(positions.shape)
    else:
        axes = (3,) if isinstance(positions, Tensor) and positions.ndim == 2 else ()
        check_tensor("positions", positions, (*axes, "tokens"), INDEX_DTYPES)
        tokens = (positions.shape[-1],)
    _check_heads("query", query, tokens, pairing.head_size, positions.device)
    if key is not None:
        _check_heads("key", key, tokens, pairing.head_size, positions.device)
    if offsets is None:
        return positions
    check_tensor("offsets", offsets, tokens, INDEX_DTYPES, positions.device)
    return positions + offsets


def _check_heads(
    name: str, tensor: Tensor, tokens: tuple[int, ...], size: int, device: torch.device
) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
        check_tensor(name, tensor, (), FLOAT_DTYPES)
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, as positions is, got {tensor.device}")
    shape, axes = tuple(tensor.shape), len(tokens)
    if len(shape) == axes + 1:
        fits = shape[-1] > 0 and shape[-1] % size == 0
    else:
        fits = len(shape) == axes + 2 and shape[-2] > 0 and shape[-1] == size
    if not fits or shape[:axes] != tokens:
        lead = ", ".join(map(str, tokens))
        raise ValueError(
            f"{name} must have shape [{lead}, heads * {size}] or [{lead}, heads, {size}], "
            f"with a row for each of the positions, got {list(shape)}"
        )


def check_switch(positions: Tensor, switch: int) -> None:
    """Refuse positions whose rotation depends on a length that was not given.

    This waits for a GPU. A CUDA graph cannot, so there the device asserts it.
    """
    if not positions.numel() or positions.dtype not in INDEX_DTYPES:
        return
    message = (
        f"positions must stay below {switch:,}, past which this scaling depends on the sequence's "
        "length, unless the module is built with max_model_len"
    )
    if capturing(positions.device):
        assert_on_device(positions.max() < switch, message)
    elif (largest := int(positions.max())) >= switch:
        raise ValueError(f"{message}; got {largest:,}")


def check_in_place(query: Tensor, key: Tensor | None) -> None:
    """Refuse tensors whose elements would be rotated twice."""
    check_writable("query", query)
    if key is None:
        return
    check_writable("key", key)
    if key.data_ptr() == query.data_ptr() and key.numel():
        raise ValueError("key is rotated in place, so it must not be the same memory as query")
