"""Online softmax, in base 2.

A state is (peak [n], total [n], acc [n, dim]): the largest logit so far, and the sums of the
weights and of the weighted values, both relative to it. The kernels are compiled with no fusing
of their own, so that these functions round in the same way wherever they are used.
"""

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
LOG2_E = tl.constexpr(1.4426950408889634)
# Where a running maximum starts. Unlike -inf, it gives 0 when taken from itself.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def empty_state(N: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    peak, total = tl.full([N], LOWEST, tl.float32), tl.full([N], 0.0, tl.float32)
    return peak, total, tl.full([N, DIM], 0.0, tl.float32)


@triton.jit
def absorb(state: tl.tuple, other: tl.tuple) -> tl.tuple:
    """The state over the keys of both. An `other` with a peak of -inf changes no bit."""
    peak = tl.maximum(state[0], other[0])
    decay, weight = tl.exp2(state[0] - peak), tl.exp2(other[0] - peak)
    total = tl.fma(other[1], weight, state[1] * decay)
    return peak, total, tl.fma(other[2], weight[:, None], state[2] * decay[:, None])


@triton.jit
def conclude(state: tl.tuple, sink: tl.tensor, gain: tl.tensor) -> tl.tuple:
    """The output [n, dim] times `gain`, and the LSE [n]. With no keys, they are 0 and -inf.

    `sink` is one more logit, in natural units, whose value is 0. It may be None.
    """
    peak, total, acc = state
    if sink is not None:
        sink = sink.to(tl.float32) * LOG2_E
        top = tl.maximum(peak, sink)
        decay = tl.exp2(peak - top)
        peak, total, gain = top, tl.fma(total, decay, tl.exp2(sink - top)), gain * decay
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return acc * (gain / total)[:, None], tl.where(empty, -float("inf"), peak + tl.log2(total))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few float32 roundings, which the GPU's own instruction is not."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    far = tl.fma(1 / (tl.exp2(x * (2 * LOG2_E)) + 1), -2.0, 1.0)
    return tl.where(square < 0.0625, tl.fma(series, square * x, x), far)
