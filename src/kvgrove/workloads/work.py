"""The least that attention must read and compute."""

import torch

from kvgrove.attn.plan.limits import MAX_ROPE_DIM
from kvgrove.attn.plan.spec import HeadShape


def work(pairs: int, distinct: int, heads: HeadShape, stored: torch.dtype) -> tuple[int, int]:
    """Bytes and arithmetic, for so many pairs of a query and a key, and so many distinct keys."""
    v_dim = heads.head_dim - (MAX_ROPE_DIM if heads.latent else 0)
    return (
        distinct * heads.token_bytes * stored.itemsize // 2,
        2 * pairs * heads.q_heads * (heads.head_dim + v_dim),
    )
