"""Compiles and launches the CUDA kernels in `csrc/`. The arguments are checked."""

import math
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvgrove.attn.args import Call
from kvgrove.attn.backends.hopper.backend import HOPPER_FOLDED_DIM
from kvgrove.attn.plan import tables
from kvgrove.attn.plan.limits import MAX_LATENT_DIM
from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import NO_WINDOW, PlanSpec
from kvgrove.attn.repeats import Addresses, Repeat
from kvgrove.cache.kernels.rows import FP8_NAMES
from kvgrove.runtime import driver, nvrtc
from kvgrove.runtime.gpu import describe_gpu

_SOURCE = Path(__file__).parent / "csrc" / "attend.cu"
# The two parts of `Arguments` in `program.cuh`: addresses, and what a repeated call keeps.
_ADDRESSES = struct.Struct("128s128s9Q")
_NUMBERS = struct.Struct("6q2i2f6i2f24x")

_CHUNK = 64  # shared memory holds squares of 16-bit values with this side
_CHUNK_BYTES = 2 * _CHUNK**2
_SHARED_BYTES = 227 * 1024
_BYTES_IN_FLIGHT = 128 * 1024  # with more, memory serves the multiprocessors less evenly
_THREADS = 384
_REGISTERS = 168  # that each starts with
_MERGE_THREADS = 128
_MERGE_COLUMNS = 128  # of one warp
_MERGE_RESIDENT = 8  # programs on a multiprocessor
_LONG_MERGE = 12  # slots


class Variant(NamedTuple):
    """What the kernels are compiled for. No batch and no stride changes any of it."""

    spec: PlanSpec
    dtype: torch.dtype
    stored: torch.dtype
    widths: tuple[int, int]  # of K and V, or of MLA's latent and rotary parts
    capped: bool
    sinks: torch.dtype | None


class Kernels(NamedTuple):
    attend: driver.Kernel
    merge_short: driver.Kernel
    merge_long: driver.Kernel


def suits(call: Call, plan: PlanData) -> bool:
    """Whether the kernel can take this kind of layer. Triton's follows the plan if not."""
    (heads, options, _), second = plan.spec, call.v if call.k_pe is None else call.k_pe
    if second is None or call.q.itemsize != 2 or heads.latent != (call.v is None):
        return False
    if options.deterministic and second.shape[3] > HOPPER_FOLDED_DIM:
        return False
    return all(
        cache.numel() and cache.shape[3] % 8 == 0 and _is_aligned(cache) and all(_strides(cache))
        for cache in (call.k, second)
    )


def attend(call: Call, plan: PlanData) -> Repeat | None:
    """Returns how to make the same launches on other tensors. The scale must be positive."""
    q, k, v, q_pe, k_pe, _, _, sinks, k_scale, v_scale, out, lse = call
    if not all(each is None or _is_aligned(each) for each in (q, q_pe, out)):
        # Copies, and not the other kernel, so that how a query is laid out changes no bit.
        with torch.no_grad():
            q_pe, result = None if q_pe is None else _dense_copy(q_pe), out.new_empty(out.shape)
            attend(call._replace(q=_dense_copy(q), q_pe=q_pe, out=result), plan)
            out.copy_(result)
        return None

    floats = plan.layout.partials * tables.partial_width(*out.shape[1:])
    buffer, partial = plan.buffer_for(q.device), q.new_empty(floats, dtype=torch.float32)
    lse, k_scales, v_scales = (
        buffer if each is None else each for each in (lse, k_scale.tensor, v_scale.tensor)
    )
    tensors = (q, k, v, q_pe, k_pe, out, lse, partial, sinks, k_scales, v_scales, buffer)
    addresses = tuple(None if each is None else each.data_ptr() for each in tensors)
    with torch.cuda.device(q.device):
        start = _starter(call, plan)
        start(addresses, torch._C._cuda_getCurrentRawStream(q.device.index))
    return Repeat.of(start, q, out, partial)


def _starter(call: Call, plan: PlanData) -> Callable[[Addresses, int], None]:
    """What launches calls like this one. It keeps no tensor alive."""
    q, k, v, q_pe, k_pe, scale, softcap, sinks, k_scale, v_scale, out, lse = call
    (heads, _, config), layout, (tokens, q_heads, v_dim) = plan.spec, plan.layout, out.shape
    caches = [each for each in (k, v, k_pe) if each is not None]
    widths, sinks_type = (k.shape[3], caches[1].shape[3]), None if sinks is None else sinks.dtype
    variant = Variant(plan.spec, q.dtype, k.dtype, widths, bool(softcap), sinks_type)
    kernels = _load(variant, q.device.index)

    programs = layout.workers * config.programs_per_item(heads)
    merge = kernels.merge_long if plan.merge_depth(tokens) > _LONG_MERGE else kernels.merge_short
    merge_threads = min(layout.merges, tokens) * q_heads * -(-v_dim // _MERGE_COLUMNS) * 32
    merge_places = _MERGE_RESIDENT * describe_gpu(q.device).multiprocessors
    merge_programs = min(-(-merge_threads // _MERGE_THREADS), merge_places)

    span = tables.fragment_tokens(config.block_n, heads.block_size)
    first, second = (_mapper(each.shape, _strides(each), each.itemsize, span) for each in caches)
    strides = [n for each in (q, q if q_pe is None else q_pe, out) for n in each.stride()[:2]]
    scales = (k_scale.stride, v_scale.stride, k_scale.number, v_scale.number)
    numbers = _NUMBERS.pack(*strides, *scales, *layout[:4], layout.merges, tokens, scale, softcap)
    wants_lse = lse is not None

    def start(at: Addresses, stream: int) -> None:
        q, k, v, q_pe, k_pe, out, lse, partial, sinks, k_scales, v_scales, plan = at
        maps, lse = (first(k), second(v or k_pe)), lse if wants_lse else 0
        pointers = (q, q_pe or 0, out, lse, partial, sinks or 0, k_scales, v_scales, plan)
        arguments = _ADDRESSES.pack(*maps, *pointers) + numbers
        kernels.attend.launch(programs, stream, arguments)
        merge.launch(merge_programs, stream, arguments)

    return start


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """In bytes, of all but the last axis. One with a single entry may have any."""
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple(stride * tensor.itemsize if size > 1 else 16 for size, stride in pairs)


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 and math.gcd(tensor.data_ptr(), *_strides(tensor)) % 16 == 0


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=256)
def _mapper(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, span: int
) -> Callable[[int | None], bytes]:
    """What describes caches of this form to the copy engine, given an address."""
    (blocks, block_size, heads, dim), (block, token, head) = shape, strides
    sizes, box = (dim, block_size, heads, min(blocks, 2**31)), (128 // itemsize, span, 1, 1)

    @lru_cache(maxsize=1024)
    def describe(address: int) -> bytes:
        return driver.tensor_map(address, itemsize, sizes, (token, head, block), box)

    return describe


def constants(variant: Variant) -> dict[str, int]:
    (heads, options, config), dtype, stored, (first, second), capped, sinks = variant
    latent = heads.latent
    chunks = [-(-width // _CHUNK) for width in (MAX_LATENT_DIM if latent else first, second)]
    query_chunks = sum(chunks) if latent else 2 * chunks[0]
    others = query_chunks * _CHUNK_BYTES + (10240 if latent else 0) + 512  # a relay, and barriers
    stage_bytes = sum(chunks) * _CHUNK_BYTES
    most_stages = _BYTES_IN_FLIGHT // (stage_bytes * stored.itemsize // 2)
    stages = min((_SHARED_BYTES - others) // stage_bytes, max(most_stages, 2), 8)
    v_dim = first if latent else second
    return {
        "Q_HEADS": heads.q_heads,
        "GROUP": heads.group,
        "BLOCK_SIZE": heads.block_size,
        "K_DIM": first,
        "V_DIM": v_dim,
        "PE_DIM": second if latent else 0,
        "LATENT": latent,
        "BFLOAT16": dtype == torch.bfloat16,
        "FP8": stored != dtype,
        "CAPPED": capped,
        "SINK_BITS": 0 if sinks is None else 8 * sinks.itemsize,
        "SINKS_ARE_FLOAT16": sinks == torch.float16,
        "WINDOWED": options.window < NO_WINDOW,
        "DETERMINISTIC": options.deterministic,
        "BLOCK_M": config.block_m,
        "HEADS_PER_PROGRAM": config.heads_per_program(heads),
        "PROGRAMS_PER_GROUP": config.programs_per_group(heads),
        "PROGRAMS_PER_ITEM": config.programs_per_item(heads),
        "BLOCK_N": config.block_n,
        "FRAGMENT_TOKENS": tables.fragment_tokens(config.block_n, heads.block_size),
        "KV_TILE_WIDTH": variant.spec.kv_tile_width,
        "PARTIAL_WIDTH": tables.partial_width(heads.q_heads, v_dim),
        "FIRST_CHUNKS": chunks[0],
        "SECOND_CHUNKS": chunks[1],
        "STAGES": stages,
        "SHARED_BYTES": others + stages * stage_bytes,
        "ARGUMENT_BYTES": _ADDRESSES.size + _NUMBERS.size,
        "THREADS": _THREADS,
        "REGISTERS": _REGISTERS,
        "MERGE_THREADS": _MERGE_THREADS,
        "MERGE_COLUMNS": _MERGE_COLUMNS,
    }


@cache
def build(variant: Variant) -> nvrtc.Binary:
    formats = {name: n for name, n in vars(tables).items() if name.isupper()}
    lines = [f"constexpr int {name} = {n:d};" for name, n in (constants(variant) | formats).items()]
    lines.append(f'#define ELEMENT "{"bf16" if variant.dtype == torch.bfloat16 else "f16"}"')
    lines.append(f'#define FP8_FORMAT "{FP8_NAMES.get(variant.stored, "e4m3")}"')
    return nvrtc.compile_source(_SOURCE, {"constants.cuh": "\n".join(lines)}, "sm_90a")


@cache
def _load(variant: Variant, device: int) -> Kernels:
    """The device must be the current one."""
    binary, shared_bytes = build(variant), constants(variant)["SHARED_BYTES"]
    module = driver.load(binary.cubin)
    attending = driver.Kernel(module, "attend_items", _THREADS, shared_bytes)
    attending.require_registers(_REGISTERS)
    return Kernels(
        attending,
        driver.Kernel(module, "merge_short", _MERGE_THREADS),
        driver.Kernel(module, "merge_long", _MERGE_THREADS),
    )
