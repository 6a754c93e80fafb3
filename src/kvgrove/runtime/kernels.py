"""What the kernels of every package share. Importing it imports Triton."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvgrove.runtime.environment import interpreting

INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest DTYPE."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrowed = tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        narrowed = x.to(DTYPE)
    return narrowed


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """a @ b + acc, and never in TF32."""
    if INTERPRETED:  # which cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def griddep_wait(PDL: tl.constexpr) -> None:
    """Programmatic dependent launch: wait for the previous kernel, and let the next one start.

    From Hopper on, a kernel can start while the one before it finishes. Until this call it may
    write only what that one never uses, and read only what is older, as attention does its plan.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
