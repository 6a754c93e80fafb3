"""How tokens are stored: bit for bit, or as FP8 with a scale. stored = fp8(value / scale)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgrove.cache.layouts import Cache
from kvgrove.runtime.checks import FLOAT_DTYPES, check_float

Fp8Scale = Tensor | float | None

FORMATS = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_FLOAT32 = torch.finfo(torch.float32)


class Encoding(NamedTuple):
    """Each scale is a number, unless a tensor on the cache's device gives one or one a head."""

    fp8: torch.dtype | None = None  # None copies bits
    k_scales: Tensor | None = None
    k_scale: float = 1.0
    v_scales: Tensor | None = None
    v_scale: float = 1.0


BITS = Encoding()


def split_scale(scale: Fp8Scale) -> tuple[Tensor | None, float | None]:
    """A scale as two arguments, since those of a `torch.library` op have one type each."""
    if isinstance(scale, (np.ndarray, np.generic)):  # the compiler traces these as tensors
        scale = torch.as_tensor(scale, dtype=torch.float32)
    return (scale.detach(), None) if isinstance(scale, Tensor) else (None, scale)


def join_scale(tensor: Tensor | None, number: float | None) -> Fp8Scale:
    return number if tensor is None else tensor


def choose_encoding(
    name: str,
    dtype: torch.dtype,
    cache: Cache,
    kv_cache_dtype: str,
    k_scale: Fp8Scale,
    v_scale: Fp8Scale,
    k_scale_name: str = "k_scale",
) -> Encoding:
    """The conversion between `cache` and the tokens called `name`, which have `dtype`."""
    stored = cache.k.dtype
    if kv_cache_dtype == "auto":
        if dtype != stored:
            hint = "; to convert to FP8, set kv_cache_dtype" if stored.itemsize == 1 else ""
            raise TypeError(f"{name} must have the cache's dtype {stored}, got {dtype}{hint}")
        return BITS
    if not isinstance(kv_cache_dtype, str) or kv_cache_dtype not in FORMATS:
        known = ", ".join(map(repr, ["auto", *FORMATS]))
        raise ValueError(f"kv_cache_dtype must be one of {known}, got {kv_cache_dtype!r}")
    fp8 = FORMATS[kv_cache_dtype]
    if stored != fp8 and stored != torch.uint8:
        raise TypeError(
            f"kv_cache_dtype={kv_cache_dtype!r} needs a cache of dtype {fp8} or torch.uint8, "
            f"got {stored}"
        )
    if dtype == fp8:
        return BITS
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or {fp8}, got {dtype}")
    return Encoding(
        fp8,
        *check_scale(k_scale_name, k_scale, cache.k_layout.heads, cache.device),
        *check_scale("v_scale", v_scale, cache.k_layout.heads, cache.device),
    )


def check_scale(
    name: str, scale: Fp8Scale, heads: int, device: torch.device
) -> tuple[Tensor | None, float]:
    """The scale as a tensor on `device`, or else as a number."""
    if scale is None:
        return None, 1.0
    if not isinstance(scale, Tensor):
        return None, _check_positive(name, scale)
    count = scale.numel()
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} must have dtype torch.float32, got {scale.dtype}")
    if count != 1 and scale.shape != (heads,):
        raise ValueError(f"{name} must have one element or shape [{heads}], got {[*scale.shape]}")
    if scale.is_cpu:
        numbers = [_check_positive(name, number) for number in scale.flatten().tolist()]
        if count == 1 and device.type != "cpu":
            return None, numbers[0]
    if scale.device != device:
        raise ValueError(f"{name} must be on device {device}, got {scale.device}")
    return scale, 1.0


def _check_positive(name: str, value: float) -> float:
    number = check_float(name, value)
    if not _FLOAT32.tiny <= number <= _FLOAT32.max:
        raise ValueError(f"{name} must be a positive number within float32's range, got {number}")
    return number


def encode(values: Tensor, fp8: torch.dtype, scales: Tensor | None, scale: float) -> Tensor:
    """[tokens, heads, dim] as FP8 bytes. Overflow saturates, and NaN stays NaN."""
    largest = torch.finfo(fp8).max
    scaled = values.float() / _per_head(scales, scale, values.device)
    return scaled.clamp_(-largest, largest).to(fp8).view(torch.uint8)


def decode(stored: Tensor, fp8: torch.dtype, scales: Tensor | None, scale: float) -> Tensor:
    """FP8 bytes [tokens, heads, dim] as float32."""
    return stored.view(fp8).float() * _per_head(scales, scale, stored.device)


def _per_head(scales: Tensor | None, scale: float, device: torch.device) -> Tensor:
    if scales is None:
        return torch.full((1, 1), scale, dtype=torch.float32, device=device)
    return scales.reshape(-1, 1)


def as_bytes(tensor: Tensor) -> Tensor:
    """FP8 tensors as uint8, which every GPU and every PyTorch op can move. Others unchanged."""
    dtype = tensor.dtype
    return tensor.view(torch.uint8) if dtype.itemsize == 1 and dtype != torch.uint8 else tensor
