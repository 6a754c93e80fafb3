"""The model with random weights that `bench generate` and `bench score` time, and its options."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.cli import options
from kvgrove.cli.terminal import say

if TYPE_CHECKING:
    import torch


class Shape(StrEnum):
    llama = "llama-3.1-8b"
    qwen = "qwen3.5-4b"


_SIZES = {Shape.llama: (32, 4096, 128_256), Shape.qwen: (32, 2560, 248_320)}
_TOY_SIZES = (2, 512, 1024)


def size_option(what: str, on_gpu: int, on_cpu: int) -> Any:
    return typer.Option(min=1, help=f"{what} Default: {on_gpu:,}, or {on_cpu:,} on the CPU.")


Layers = Annotated[int | None, size_option("Layers.", 32, 2)]
HiddenSize = Annotated[int | None, size_option("A multiple of 512.", 4096, 512)]
VocabSize = Annotated[int | None, size_option("Tokens in the vocabulary.", 128_256, 1024)]
DType = Annotated[
    options.DType | None, typer.Option(help="Default: bfloat16 on a GPU, float32 on the CPU.")
]


class RandomModel:
    def __init__(
        self,
        layers: int | None,
        hidden_size: int | None,
        vocab_size: int | None,
        dtype: options.DType | None,
        device: "torch.device",
        seed: int,
        shape: Shape = Shape.llama,
    ) -> None:
        from kvgrove.runtime.timing import describe_machine

        if (hidden_size or 0) % 512:
            raise ValueError(f"--hidden-size must be a multiple of 512, got {hidden_size}")
        on_gpu = device.type == "cuda"
        self._device, self._seed, self._machine = device, seed, describe_machine(device)
        self.dtype = dtype or (options.DType.bfloat16 if on_gpu else options.DType.float32)
        usual, self._is_llama = _SIZES[shape] if on_gpu else _TOY_SIZES, shape == Shape.llama
        self._sizes = {
            "layers": layers or usual[0],
            "hidden_size": hidden_size or usual[1],
            "vocab_size": vocab_size or usual[2],
        }
        self.settings: dict[str, Any] = {"shape": shape.value, **self._sizes}
        self.settings |= {"dtype": self.dtype.value, "seed": seed}

    def describe(self) -> None:
        say(", ".join(f"{key}: {value}" for key, value in (self._machine | self.settings).items()))

    def recording(self, path: Path | None, **settings: Any) -> AbstractContextManager[Any]:
        return report.recording(path, self._machine, self.settings | settings)

    @contextmanager
    def built(self) -> Iterator[Any]:
        import torch

        from kvgrove.bench.generate import random_llama, random_qwen3_5

        with running_on(self._device):
            torch.manual_seed(self._seed)
            build = random_llama if self._is_llama else random_qwen3_5
            yield build(**self._sizes, dtype=options.torch_dtype(self.dtype), device=self._device)


@contextmanager
def running_on(device: "torch.device") -> Iterator[None]:
    import torch

    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    except torch.OutOfMemoryError:
        raise ValueError(f"these sizes need more memory than {device} has") from None
