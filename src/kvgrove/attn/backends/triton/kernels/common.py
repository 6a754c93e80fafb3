"""What the attention and merge kernels share."""

import triton
import triton.language as tl

from kvgrove.attn.backends.triton.kernels.softmax import LN_2, finalize
from kvgrove.runtime.kernels import INTERPRETED, narrow


@triton.constexpr_function
def padded_dim(dim: int) -> int:
    """`spec.padded_width`, which a kernel cannot call."""
    return max(1 << (dim - 1).bit_length(), 32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """a @ b + acc. float32 is multiplied as float32, not as TF32."""
    if INTERPRETED:
        # It holds bfloat16 as raw bits, and cannot multiply them. And on some processors NumPy
        # rounds a row by its index in the matrix, so each row is a matmul of its own.
        rows = a.to(tl.float32)[:, None, :]
        copies = b.to(tl.float32)[None, :, :].broadcast_to(a.shape[0], b.shape[0], b.shape[1])
        result = tl.dot(rows, copies, input_precision="ieee").reshape(a.shape[0], b.shape[1])
        return result if acc is None else result + acc
    elif a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def vector_ptrs(
    base: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    i_stride: tl.tensor,
    j_stride: tl.tensor,
    dim_stride: tl.tensor,
) -> tl.tuple:
    """Pointers to base[i, j, :DIM] and their mask, [n, padded_dim(DIM)]. Offsets are 64-bit."""
    dim = tl.arange(0, padded_dim(DIM))
    first = i.to(tl.int64) * i_stride + j.to(tl.int64) * j_stride
    mask = valid[:, None]
    if padded_dim(DIM) > DIM:
        mask &= (dim < DIM)[None, :]
    return base + (first[:, None] + (dim.to(tl.int64) * dim_stride)[None, :]), mask


@triton.jit
def load_scale(scale: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    """An FP8 scale: a number, unless a stride other than -1 says that a tensor holds it."""
    scales_ptr, stride, number = scale
    return tl.load(scales_ptr + kv_head * stride, mask=kv_head * 0 + stride >= 0, other=number)


@triton.jit
def store_output(
    outputs: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    state: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Write final results. A plan that only the GPU has seen may name tokens that q lacks."""
    out_ptr, out_strides, lse_ptr, lse_stride, tokens, sinks_ptr, v_scales = outputs
    sink = None if sinks_ptr is None else tl.load(sinks_ptr + head, mask=valid, other=0.0)
    v_scale = 1.0 if C.fp8 is None else load_scale(v_scales, tl.where(valid, head // C.group, 0))
    out, lse = finalize(state, sink, v_scale)
    valid &= token.broadcast_to(valid.shape) < tokens
    at, mask = vector_ptrs(out_ptr, token, head, valid, C.v_dim, *out_strides)
    tl.store(at, narrow(out, out_ptr.dtype.element_ty), mask=mask)
    if lse_stride > 0:
        tl.store(lse_ptr + token.to(tl.int64) * lse_stride + head, lse * LN_2, mask=valid)
