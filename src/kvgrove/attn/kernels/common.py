"""Small pieces that the attention kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvgrove.runtime.kernels import INTERPRETED

LN_2 = tl.constexpr(0.6931471805599453)
# Where a running maximum starts. Unlike -inf, it gives 0 when taken from itself.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """a @ b + acc. float32 is multiplied as float32, not as TF32."""
    if INTERPRETED:  # it holds bfloat16 as raw bits, and cannot multiply them
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def normalize(acc: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """An online softmax's output [n, dim] and base-2 LSE [n]. With no keys, 0 and -inf."""
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return acc * (1 / total)[:, None], tl.where(empty, -float("inf"), peak + tl.log2(total))


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the kernel before this one, then let the one after it start.

    From Hopper on, a kernel can start early and read its plan while the one before it finishes.
    Nothing else may be read or written before this call.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def vectors(
    base: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    used: tl.tensor,
    C: tl.constexpr,
    i_stride: tl.tensor,
    j_stride: tl.tensor,
    dim_stride: tl.tensor,
) -> tl.tuple:
    """Pointers to base[i, j, :] and their mask, [n, padded_dim]. Offsets are 64-bit."""
    dim = tl.arange(0, C.padded_dim)
    first = i.to(tl.int64) * i_stride + j.to(tl.int64) * j_stride
    mask = used[:, None]
    if C.head_dim < C.padded_dim:
        mask &= (dim < C.head_dim)[None, :]
    return base + (first[:, None] + (dim.to(tl.int64) * dim_stride)[None, :]), mask
