"""What the benchmarks of memory-bound ops share: seeded data, a check, and the usual figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.timing import Call, ceilings, cold_copies, device_time, wall_time

T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator

    @classmethod
    def on(cls, device: str | None, dtype: torch.dtype, seed: int) -> "Bench":
        found = resolve_device(device)
        return cls(found, dtype, torch.Generator(found).manual_seed(seed))

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=self.dtype, device=self.device)

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    def copies(self, make: Callable[[], T], nbytes: int) -> list[T]:
        """Enough sets of data, of `nbytes` each, that a rotation over them finds L2 cold."""
        return [make() for _ in range(cold_copies(self.device, nbytes))]

    def measure(self, calls: Sequence[Call], traffic: int) -> dict[str, float]:
        """Time calls that each read and write `traffic` bytes in all."""
        took = device_time(self.device, calls)
        rounds = (50, 5) if self.device.type == "cuda" else (1, 3)
        return {
            "device_us": took,
            "wall_us": wall_time(self.device, calls[0], *rounds),
            "gb_per_s": traffic / took / 1e3,
            "share_of_copy": traffic / took / ceilings(self.device, torch.float16).copy_bytes,
        }


def require_same(op: str, got: Tensor, expected: Tensor, tolerance: float = 0.0) -> None:
    """Stop before a wrong result is timed. `tolerance` is a share of the largest value."""
    if tolerance:
        same = bool((got - expected).abs().max() <= tolerance * expected.abs().max())
    else:
        same = torch.equal(got, expected)
    if not same:
        raise RuntimeError(f"{op} gave a wrong result, so it was not timed")
