"""Options that several commands share."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch


_MODEL_FILES = (
    *("*config.json", "*.safetensors", "*.bin", "*.index.json", "tokenizer*", "vocab.*"),
    *("merges.txt", "*.model", "*_tokens*.json", "chat_template.*"),
)


class DType(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


DeviceName = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: the GPU, if any.")
]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Write the results as JSON.")]
CsvPath = Annotated[Path | None, typer.Option("--csv", help="Write the results as CSV.")]
PlotPath = Annotated[Path | None, typer.Option("--plot", help="Draw a .png, .svg or .pdf.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the random data.")]
QHeads = Annotated[int, typer.Option(min=1, help="Query heads.")]
TokenCounts = Annotated[
    list[int] | None, typer.Option("--num-tokens", min=1, help="One or more token counts.")
]
KvHeads = Annotated[int, typer.Option(min=1, help="KV heads.")]
HeadSize = Annotated[int, typer.Option(min=1, help="Channels in a head.")]
BlockSize = Annotated[int, typer.Option(min=1, help="Tokens in a block.")]


def model_files(model: str, output: Path | None) -> Iterator[Path]:
    """The files that loading `model` may read.

    The Hub's cache and an adapter's base are elsewhere, so a model beside `output` counts too.
    """
    for folder in (Path(model), *([output.parent] if output else [])):
        if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
            for pattern in _MODEL_FILES:
                yield from folder.glob(pattern)


def torch_dtype(dtype: DType) -> "torch.dtype":
    import torch

    found: torch.dtype = getattr(torch, dtype.value)
    return found
