"""What a plan is made for: a head shape, options and a tile config."""

from typing import NamedTuple

from kvgrove.attn.plan.limits import MAX_LATENT_DIM, MAX_ROPE_DIM, MAX_USUAL_DIM
from kvgrove.attn.plan.tables import MAX_TILE_QUERIES, kv_tile_width
from kvgrove.runtime.gpu import Gpu
from kvgrove.runtime.scalars import padded

NO_WINDOW = 2**30  # wider than any row
NARROW_BLOCK_M = 16  # of the Triton kernel's smaller tile config
HOPPER_ITERATION_TOKENS = 64  # that Hopper's kernel takes at once


def padded_width(dim: int) -> int:
    """A vector's size as the kernels hold it: a power of two, and wide enough to multiply."""
    return max(padded(dim), 32)


class HeadShape(NamedTuple):
    """What every layer that uses a plan has in common."""

    q_heads: int
    kv_heads: int
    head_dim: int
    block_size: int

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def wide(self) -> bool:
        """Whether its sums take so many registers that it needs tiles of its own."""
        return self.head_dim > MAX_USUAL_DIM

    @property
    def latent(self) -> bool:
        """Whether it is planned as MLA's, whose keys are its values: one KV head, and wide."""
        return self.kv_heads == 1 and self.wide

    @property
    def padded_dim(self) -> int:
        return MAX_LATENT_DIM + MAX_ROPE_DIM if self.latent else padded_width(self.head_dim)

    @property
    def segment_tokens(self) -> int:
        """In the shortest of deterministic mode's segments. A wide result is slow to fold."""
        return 256 if self.head_dim <= 128 else 512

    @property
    def token_bytes(self) -> int:
        """In a 16-bit cache."""
        return (2 if self.latent else 4) * self.kv_heads * self.head_dim


class PlanOptions(NamedTuple):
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


class TileConfig(NamedTuple):
    """One CTA's matrix, and how it is compiled for 16-bit values."""

    block_m: int  # query vectors: queries x heads in a group
    block_n: int  # tokens in a KV tile
    stages: int = 3  # of the pipeline that loads K and V
    resident: int = 1  # CTAs that a multiprocessor runs at once
    warps: int = 4
    hopper: bool = False  # whether it is meant for `backends/hopper/`, and so has work lists

    def ctas_per_group(self, heads: HeadShape) -> int:
        """More than one where a single query's group of heads overflows `block_m`."""
        return -(-heads.group // self.block_m)

    def ctas_per_item(self, heads: HeadShape) -> int:
        return heads.kv_heads * self.ctas_per_group(heads)

    def heads_per_cta(self, heads: HeadShape) -> int:
        return -(-heads.group // self.ctas_per_group(heads))

    def queries_per_tile(self, heads: HeadShape) -> int:
        """The most queries in a query tile."""
        return min(self.block_m // self.heads_per_cta(heads), MAX_TILE_QUERIES)

    def workers(self, heads: HeadShape, gpu: Gpu) -> int:
        """How many work items run at once."""
        return max(self.resident * gpu.multiprocessors // self.ctas_per_item(heads), 1)


class PlanSpec(NamedTuple):
    """What a plan is made for. No batch changes any of it."""

    heads: HeadShape
    options: PlanOptions
    config: TileConfig

    @property
    def kv_tile_width(self) -> int:
        return kv_tile_width(self.config.block_n, self.heads.block_size)
