"""The model with random weights that the benchmarks of whole models time, and its options."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.bench.shapes import SHAPES, TOY, Sizes
from kvgrove.cli import options
from kvgrove.cli.terminal import say

if TYPE_CHECKING:
    import torch


class Shape(StrEnum):
    llama = "llama-3.1-8b"
    qwen = "qwen2.5-1.5b"
    hybrid = "qwen3.5-4b"


def size_option(what: str, on_gpu: int | None, on_cpu: int) -> Any:
    usual = f"{on_gpu:,}" if on_gpu else "the real model's"
    return typer.Option(min=1, help=f"{what} Default: {usual}, or {on_cpu:,} on the CPU.")


ShapeName = Annotated[Shape, typer.Option(help="The real model whose proportions it has.")]
Layers = Annotated[int | None, size_option("Layers.", None, TOY.layers)]
HiddenSize = Annotated[int | None, size_option("A multiple of 512.", None, TOY.hidden_size)]
VocabSize = Annotated[int | None, size_option("Tokens in the vocabulary.", None, TOY.vocab_size)]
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
        self._shape = SHAPES[shape]
        usual = self._shape.sizes if on_gpu else TOY
        self.sizes = Sizes(
            layers or usual.layers, hidden_size or usual.hidden_size, vocab_size or usual.vocab_size
        )
        self.settings: dict[str, Any] = {"shape": shape.value, **self.sizes._asdict()}
        self.settings |= {"dtype": self.dtype.value, "seed": seed}

    def describe(self) -> None:
        say(", ".join(f"{key}: {value}" for key, value in (self._machine | self.settings).items()))

    def recording(self, path: Path | None, **settings: Any) -> AbstractContextManager[Any]:
        return report.recording(path, self._machine, self.settings | settings)

    @contextmanager
    def built(self) -> Iterator[Any]:
        import torch
        from transformers import AutoModelForCausalLM

        device, config = self._device, self._shape.config(self.sizes)
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                torch.manual_seed(self._seed)
                with device:
                    dtype = options.torch_dtype(self.dtype)
                    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
                yield model.eval()
        except torch.OutOfMemoryError:
            raise ValueError(f"these sizes need more memory than {device} has") from None
