"""Compiles the CUDA kernels in `csrc/`, once for each kind of layer."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kvgrove.attn.plan import tables
from kvgrove.attn.plan.limits import MAX_HEAD_DIM
from kvgrove.attn.plan.spec import NO_WINDOW, PlanSpec
from kvgrove.cache.kernels.rows import FP8_NAMES
from kvgrove.runtime import driver, nvrtc

_SOURCE = Path(__file__).parent / "csrc" / "attend.cu"
Arguments = driver.read_struct(_SOURCE.with_name("arguments.cuh"), "Arguments")

_CHUNK = 64  # shared memory holds squares of 16-bit values with this side
_CHUNK_BYTES = 2 * _CHUNK**2
_SHARED_BYTES = 227 * 1024
_RING_BYTES = 128 * 1024  # of the caches, in all stages: more gains nothing
_THREADS = 384
_REGISTERS = 168  # that each starts with
MERGE_THREADS = 128
MERGE_COLUMNS = 128  # of one warp


class Variant(NamedTuple):
    """What the kernels are compiled for. No batch and no stride changes any of it."""

    spec: PlanSpec
    dtype: torch.dtype
    stored: torch.dtype
    mla: bool
    widths: tuple[int, int]  # of K and V, or of MLA's latent and rotary parts
    capped: bool
    sinks: torch.dtype | None


class Kernels(NamedTuple):
    attend: driver.Kernel
    merge_short: driver.Kernel
    merge_long: driver.Kernel


def constants(variant: Variant) -> dict[str, int]:
    (heads, options, config), dtype, stored, latent, (first, second), capped, sinks = variant
    chunks = [-(-width // _CHUNK) for width in (first, second)]
    if heads.wide:  # whose values are padded, for each warpgroup to take a half
        chunks[0 if latent else 1] = MAX_HEAD_DIM // _CHUNK
    query_chunks = config.block_m // _CHUNK * (sum(chunks) if latent else chunks[0])
    others = query_chunks * _CHUNK_BYTES + 10240 * heads.wide + 640  # an exchange; barriers
    stage_bytes = sum(chunks) * _CHUNK_BYTES
    most_stages = _RING_BYTES // (stage_bytes * stored.itemsize // 2)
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
        "WIDE": heads.wide,
        "BFLOAT16": dtype == torch.bfloat16,
        "FP8": stored != dtype,
        "CAPPED": capped,
        "SINK_BITS": 0 if sinks is None else 8 * sinks.itemsize,
        "SINKS_ARE_FLOAT16": sinks == torch.float16,
        "WINDOWED": options.window < NO_WINDOW,
        "DETERMINISTIC": options.deterministic,
        "SEGMENT_TOKENS": heads.segment_tokens,
        "BLOCK_M": config.block_m,
        "HEADS_PER_CTA": config.heads_per_cta(heads),
        "CTAS_PER_GROUP": config.ctas_per_group(heads),
        "CTAS_PER_ITEM": config.ctas_per_item(heads),
        "BLOCK_N": config.block_n,
        "FRAGMENT_TOKENS": tables.fragment_tokens(config.block_n, heads.block_size),
        "KV_TILE_WIDTH": variant.spec.kv_tile_width,
        "PARTIAL_WIDTH": tables.partial_width(heads.q_heads, v_dim),
        "FIRST_CHUNKS": chunks[0],
        "SECOND_CHUNKS": chunks[1],
        "STAGES": stages,
        "SHARED_BYTES": others + stages * stage_bytes,
        "ARGUMENT_BYTES": ctypes.sizeof(Arguments),
        "THREADS": _THREADS,
        "REGISTERS": _REGISTERS,
        "MERGE_THREADS": MERGE_THREADS,
        "MERGE_COLUMNS": MERGE_COLUMNS,
    }


@cache
def build(variant: Variant) -> nvrtc.Binary:
    formats = {name: n for name, n in vars(tables).items() if name.isupper()}
    return nvrtc.compile_for_hopper(
        _SOURCE,
        constants(variant) | formats,
        ELEMENT="bf16" if variant.stored == torch.bfloat16 else "f16",
        FP8_FORMAT=FP8_NAMES.get(variant.stored) or "e4m3",
    )


@cache
def load(variant: Variant, device: torch.device) -> Kernels:
    binary, shared_bytes = build(variant), constants(variant)["SHARED_BYTES"]
    with torch.cuda.device(device):
        module = driver.load(binary.cubin)
        attending = driver.Kernel(module, "attend_items", _THREADS, shared_bytes)
        attending.require_registers(_REGISTERS)
        return Kernels(
            attending,
            driver.Kernel(module, "merge_short", MERGE_THREADS),
            driver.Kernel(module, "merge_long", MERGE_THREADS),
        )
