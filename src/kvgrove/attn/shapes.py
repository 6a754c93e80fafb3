"""The shape of a model's attention, of a GPU, and of the tiles that suit the two."""

from functools import cache
from typing import NamedTuple

import torch

from kvgrove.attn.tiles import MAX_TILE_ROWS
from kvgrove.runtime.scalars import padded


class Geometry(NamedTuple):
    """What every layer that uses a plan has in common."""

    q_heads: int
    kv_heads: int
    head_dim: int
    block_size: int

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def padded_dim(self) -> int:
        """`head_dim` as the kernels hold it: a power of two, and wide enough to multiply."""
        return max(padded(self.head_dim), 32)


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for each of them
    capability: int


H100 = Gpu(multiprocessors=132, shared_bytes=228 * 1024, capability=90)


@cache
def describe_gpu(device: torch.device) -> Gpu:
    """The interpreter, on the CPU, gets the plans of an H100, so that tests run those."""
    if device.type != "cuda":
        return H100
    found = torch.cuda.get_device_properties(device)
    return Gpu(
        found.multi_processor_count,
        found.shared_memory_per_multiprocessor,
        10 * found.major + found.minor,
    )


class TileShape(NamedTuple):
    """One program's matrix, and how it is compiled for 16-bit values."""

    lanes: int  # query vectors: rows x heads in a group
    step_tokens: int
    stages: int = 3  # of the pipeline that loads K and V
    resident: int = 1  # programs that a multiprocessor runs at once
    warps: int = 4

    def programs_per_group(self, geometry: Geometry) -> int:
        """More than one where a single row's group of heads overflows the lanes."""
        return -(-geometry.group // self.lanes)

    def programs_per_item(self, geometry: Geometry) -> int:
        return geometry.kv_heads * self.programs_per_group(geometry)

    def lanes_per_row(self, geometry: Geometry) -> int:
        return -(-geometry.group // self.programs_per_group(geometry))

    def max_rows(self, geometry: Geometry) -> int:
        return min(self.lanes // self.lanes_per_row(geometry), MAX_TILE_ROWS)


NARROW_LANES = 16
TWIN_SHAPE = TileShape(lanes=1024, step_tokens=16)


@cache
def tile_shapes(padded_dim: int, gpu: Gpu) -> tuple[TileShape, TileShape]:
    """A wide shape, which is Hopper's smallest matrix instruction, and a narrow one.

    GPUs with less shared memory take shorter steps. Any shape must also fit it in float32.
    """
    roomy = gpu.shared_bytes >= 228 * 1024
    step_tokens = min((8192 if roomy else 4096) // padded_dim, 64)

    def fit(lanes: int, most_resident: int) -> TileShape:
        if lanes == 64 and roomy:  # an asynchronous product holds its stage for one more turn
            elements = (lanes + 6 * step_tokens) * padded_dim
        else:  # the weights pass through shared memory
            elements = (lanes + 4 * step_tokens) * padded_dim + lanes * step_tokens
        resident = min(max(gpu.shared_bytes // (2 * elements + 1024), 1), most_resident)
        return TileShape(lanes, step_tokens, stages=3, resident=resident)

    wide_lanes = 64 if 512 * padded_dim <= gpu.shared_bytes else 32
    wide = fit(wide_lanes, most_resident=3 if padded_dim <= 64 else 2)  # as registers allow
    return wide, fit(NARROW_LANES, most_resident=4)
