"""Online softmax, in base 2.

A state is (row_max [m], row_sum [m], acc [m, dim]): the largest logit so far, and the sums of
the probs and of probs x values, both relative to it. The kernels are compiled without FMA
contraction, so that these functions round in the same way wherever they are used.
"""

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
LOG2_E = tl.constexpr(1.4426950408889634)
# Where a running maximum starts. Unlike -inf, it gives 0 when taken from itself.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def empty_state(M: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    row_max, row_sum = tl.full([M], LOWEST, tl.float32), tl.full([M], 0.0, tl.float32)
    return row_max, row_sum, tl.full([M, DIM], 0.0, tl.float32)


@triton.jit
def merge_state(state: tl.tuple, other: tl.tuple) -> tl.tuple:
    """The state over the keys of both. An `other` whose `row_max` is -inf changes no bit."""
    row_max = tl.maximum(state[0], other[0])
    rescale, factor = tl.exp2(state[0] - row_max), tl.exp2(other[0] - row_max)
    row_sum = tl.fma(other[1], factor, state[1] * rescale)
    return row_max, row_sum, tl.fma(other[2], factor[:, None], state[2] * rescale[:, None])


@triton.jit
def finalize(state: tl.tuple, sink: tl.tensor, v_scale: tl.tensor) -> tl.tuple:
    """The output [m, dim] times `v_scale`, and the LSE [m]. With no keys, they are 0 and -inf.

    `sink` is one more logit, in natural units, whose value is 0. It may be None.
    """
    row_max, row_sum, acc = state
    if sink is not None:
        sink = sink.to(tl.float32) * LOG2_E
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2(row_max - new_max)
        row_sum = tl.fma(row_sum, rescale, tl.exp2(sink - new_max))
        row_max, v_scale = new_max, v_scale * rescale
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    out = acc * (v_scale / row_sum)[:, None]
    return out, tl.where(empty, -float("inf"), row_max + tl.log2(row_sum))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few float32 roundings, which `tanh.approx` is not."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    far = tl.fma(1 / (tl.exp2(x * (2 * LOG2_E)) + 1), -2.0, 1.0)
    return tl.where(square < 0.0625, tl.fma(series, square * x, x), far)
