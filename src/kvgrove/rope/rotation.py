"""What a rotation is, and its PyTorch reference."""

from typing import NamedTuple

import torch
from torch import Tensor


class Pairing(NamedTuple):
    """Which channels of a head turn together, and which position turns them."""

    head_size: int
    pairs: int  # the channels from 2 * pairs on pass through
    neox: bool  # pair i is channels (i, i + pairs); otherwise (2i, 2i + 1)
    mrope: bool = False
    # M-RoPE: how many pairs follow the height and the width. The others follow time.
    height_pairs: int = 0
    width_pairs: int = 0
    interleaved: bool = False

    @classmethod
    def from_numbers(cls, numbers: list[int]) -> "Pairing":
        """The inverse of `numbers`."""
        size, pairs, neox, mrope, height, width, interleaved = numbers
        return cls(size, pairs, bool(neox), bool(mrope), height, width, bool(interleaved))

    def numbers(self) -> list[int]:
        """The fields, as a `torch.library` op can take them."""
        return [int(field) for field in self]

    def axes(self, device: torch.device) -> Tensor:
        """For each pair, its row of M-RoPE positions."""
        pair = torch.arange(self.pairs, device=device)
        if self.interleaved:
            height = (pair % 3 == 1) & (pair < 3 * self.height_pairs)
            width = (pair % 3 == 2) & (pair < 3 * self.width_pairs)
        else:
            width = pair >= self.pairs - self.width_pairs
            height = ~width & (pair >= self.pairs - self.width_pairs - self.height_pairs)
        return height + 2 * width


class Norm(NamedTuple):
    """An RMSNorm over each head before it is rotated. A weight of None leaves its heads alone."""

    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 0.0


NO_NORM = Norm()


def cos_sin(positions: Tensor, waves: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
    """Both as float32 [tokens, 1, pairs], for positions [tokens] or [3, tokens].

    `waves` is [2, pairs]: the frequencies, then the amplitudes.
    """
    if positions.ndim == 1:
        by_pair = positions[:, None]
    else:
        by_pair = positions.T[:, pairing.axes(positions.device)]
    frequency, amplitude = waves
    angle = (by_pair.float() * frequency)[:, None]
    return angle.cos() * amplitude, angle.sin() * amplitude


def rotate_torch(
    tokens: Tensor,
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
    weight: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """A rotated copy of [tokens, heads, head_size] or [tokens, heads * head_size]."""
    size, pairs = pairing.head_size, pairing.pairs
    x = (
        tokens if tokens.ndim == 3 else tokens.unflatten(1, (tokens.shape[1] // size, size))
    ).float()
    if weight is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
    if pairing.neox:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    else:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    a, b = x[..., first], x[..., second]
    rotated = tokens.new_empty(x.shape)
    rotated[..., first] = a * cos - b * sin
    rotated[..., second] = b * cos + a * sin
    rotated[..., 2 * pairs :] = x[..., 2 * pairs :]
    return rotated.view(tokens.shape)


@torch.no_grad()
def rotate_in_place_torch(
    positions: Tensor,
    waves: Tensor,
    pairing: Pairing,
    query: Tensor,
    key: Tensor | None,
    norm: Norm = NO_NORM,
) -> None:
    cos, sin = cos_sin(positions, waves, pairing)
    for tokens, weight in ((query, norm.q_weight), (key, norm.k_weight)):
        if tokens is not None:
            tokens.copy_(rotate_torch(tokens, cos, sin, pairing, weight, norm.eps))
