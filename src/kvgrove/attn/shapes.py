"""The shape of a model's attention, of a GPU, and of the tiles that suit the two."""

from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from kvgrove.attn.limits import MAX_HEAD_DIM, MAX_LATENT_DIM, MAX_ROPE_DIM
from kvgrove.attn.tables import MAX_BAND_QUERIES
from kvgrove.runtime.environment import hopper_allowed, interpreting
from kvgrove.runtime.scalars import padded

NO_WINDOW = 2**30  # wider than any row


def padded_width(dim: int) -> int:
    """A vector's size as the kernels hold it: a power of two, and wide enough to multiply."""
    return max(padded(dim), 32)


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
    def latent(self) -> bool:
        """Whether the head is so wide that it can only be MLA's, whose keys are its values."""
        return self.head_dim > MAX_HEAD_DIM

    @property
    def padded_dim(self) -> int:
        return MAX_LATENT_DIM + MAX_ROPE_DIM if self.latent else padded_width(self.head_dim)

    @property
    def token_bytes(self) -> int:
        """In a 16-bit cache."""
        return (2 if self.latent else 4) * self.kv_heads * self.head_dim


class Rules(NamedTuple):
    """Which keys a query sees, and what a plan may do to be fast."""

    window: int = NO_WINDOW
    causal: bool = True
    deterministic: bool = False
    share: bool = True

    def anchor_tokens(self, block_size: int) -> int:
        """Rows are sorted by their blocks from the first multiple of this that is in the window.

        The order must be one for all rows, whose windows start at different places. A prefix
        that ends within the first quarter of a window can so be missed.
        """
        return max(self.window // (4 * block_size), 1) * block_size


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for each of them
    capability: int
    hopper: bool = False  # whether `kernels/hopper/` can run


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
        hopper=(found.major, found.minor) == (9, 0) and _can_compile_cuda(),
    )


def _can_compile_cuda() -> bool:
    if interpreting() or not hopper_allowed():
        return False
    try:
        return bool(import_module("kvgrove.runtime.nvrtc").compiler_is_usable())
    except ImportError:
        return False


class TileShape(NamedTuple):
    """One program's matrix, and how it is compiled for 16-bit values."""

    lanes: int  # query vectors: queries x heads in a group
    step_tokens: int
    stages: int = 3  # of the pipeline that loads K and V
    resident: int = 1  # programs that a multiprocessor runs at once
    warps: int = 4
    hopper: bool = False  # whether it is meant for `kernels/hopper/`, and so has chained items

    def programs_per_group(self, geometry: Geometry) -> int:
        """More than one where a single query's group of heads overflows the lanes."""
        return -(-geometry.group // self.lanes)

    def programs_per_item(self, geometry: Geometry) -> int:
        return geometry.kv_heads * self.programs_per_group(geometry)

    def lanes_per_query(self, geometry: Geometry) -> int:
        return -(-geometry.group // self.programs_per_group(geometry))

    def room(self, geometry: Geometry) -> int:
        """The most queries in a band."""
        return min(self.lanes // self.lanes_per_query(geometry), MAX_BAND_QUERIES)

    def places(self, geometry: Geometry, gpu: Gpu) -> int:
        """How many items run at once."""
        return max(self.resident * gpu.multiprocessors // self.programs_per_item(geometry), 1)


NARROW_LANES = 16
HOPPER_TURN_TOKENS = 64  # that its kernel takes at once
HOPPER_FOLDED_DIM = 128  # the widest sums that it can hold twice, as deterministic mode needs
# For chains of up to so many slots: the floats that one program merges, and the slots that it
# loads at once.
MERGE_SHAPES = {2: (2048, 2), 8: (512, 4), 24: (256, 16), 2**30: (128, 32)}


def twin_shape(rules: Rules) -> TileShape:
    """Short steps share the most. In deterministic mode, each step is a product of its own."""
    return TileShape(lanes=1024, step_tokens=64 if rules.deterministic else 16)


def tile_shapes(geometry: Geometry, rules: Rules, gpu: Gpu) -> tuple[TileShape, ...]:
    """A wide shape, which suits any batch, and perhaps a narrow one."""
    aligned = geometry.head_dim % 8 == geometry.block_size % 8 == 0
    folds = geometry.head_dim <= HOPPER_FOLDED_DIM or not rules.deterministic
    if gpu.hopper and aligned and folds:
        # Shorter steps share more, but which of them make a turn depends on the batch.
        step_tokens = HOPPER_TURN_TOKENS // (1 if rules.deterministic else 2)
        return (TileShape(64 if geometry.latent else 128, step_tokens, hopper=True),)
    wide, narrow = _triton_shapes(geometry.padded_dim, gpu)
    return (wide,) if rules.deterministic or geometry.group > narrow.lanes else (wide, narrow)


@cache
def _triton_shapes(padded_dim: int, gpu: Gpu) -> tuple[TileShape, TileShape]:
    """The wide one is Hopper's smallest matrix instruction.

    GPUs with less shared memory take shorter steps. Any shape must also fit it in float32.
    """
    roomy = gpu.shared_bytes >= 228 * 1024
    if padded_dim > MAX_HEAD_DIM:
        narrow = TileShape(NARROW_LANES, 32 if roomy else 16, stages=3, resident=2 if roomy else 1)
        return TileShape(64, 32, stages=3, warps=8) if roomy else narrow, narrow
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
