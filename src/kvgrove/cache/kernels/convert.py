"""FP8 conversions that give PyTorch's bits on every GPU and in the interpreter."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from kvgrove.runtime.kernels import INTERPRETED


@triton.jit
def to_fp8(x: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Round float32 to the bytes of "e4m3" or "e5m2". Overflow saturates, and NaN stays NaN."""
    # Older GPUs lack the instruction or round twice, and the interpreter rounds wrongly.
    if not INTERPRETED and cuda_capability_geq(9, 0):
        stored = x.to(tl.float8e4nv if FP8 == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    elif FP8 == "e4m3":
        stored = _round_to_byte(x, MANTISSA=3, BIAS=7, LARGEST=448.0)
    else:
        stored = _round_to_byte(x, MANTISSA=2, BIAS=15, LARGEST=57344.0)
    return stored


@triton.jit
def _round_to_byte(
    x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    to_even = (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)
    normal = ((bits + to_even) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Beside this number, float32's last bit is worth one subnormal step, so the sum rounds to it.
    subnormal = (size + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(x == x, code, 0x7F) | sign).to(tl.uint8)


@triton.jit
def from_fp8(stored: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """The float32 value of "e4m3" or "e5m2" bytes, by way of float16, which holds both."""
    byte = stored.to(tl.uint16)
    if FP8 == "e5m2":
        x = (byte << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        size = byte & 0x7F
        half = tl.where(size == 0x7F, 0x7E00, size << 7) | ((byte & 0x80) << 8)
        x = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0  # the biases differ by 8
    return x
