"""The tile sizes of the tree attention kernels, chosen to fit registers and shared memory."""

from typing import NamedTuple

from kvgrove.runtime.gpu import Gpu


class Tiles(NamedTuple):
    block_m: int  # queries; a divisor of LSE_ALIGNMENT
    block_n: int  # keys; for dK and dV, a multiple of block_m
    warps: int
    stages: int


class KernelTiles(NamedTuple):
    forward: Tiles
    dq: Tiles
    dkv: Tiles


# By the widest head that they serve, in 16 bits. Those for other GPUs fit 99 KiB.
_HOPPER = {
    64: KernelTiles(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 3)),
    128: KernelTiles(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 3)),
    256: KernelTiles(Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 2), Tiles(32, 64, 8, 2)),
}
_PORTABLE = {
    64: KernelTiles(Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(32, 128, 8, 3)),
    128: KernelTiles(Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 2), Tiles(32, 64, 8, 2)),
    256: KernelTiles(Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
}
_SMALLEST = KernelTiles(*[Tiles(16, 16, 8, 1)] * 3)  # for wider heads, and for float32


def choose_tiles(padded_dim: int, itemsize: int, gpu: Gpu) -> KernelTiles:
    table = _HOPPER if gpu.capability == 90 else _PORTABLE
    return table.get(max(padded_dim, 64), _SMALLEST) if itemsize == 2 else _SMALLEST
