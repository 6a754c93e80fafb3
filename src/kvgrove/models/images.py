"""Images in a prompt, for Qwen2-VL and Qwen2.5-VL."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.models.clone import clone
from kvgrove.rope.positions import mrope_positions
from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor
from kvgrove.runtime.extras import require


@dataclass(eq=False)
class Picture:
    """One image, and the tokens that stand for it."""

    start: int
    length: int
    patches: Tensor
    grid: Tensor  # [1, 3]: frames, rows and columns of patches
    features: Tensor | None = None  # held only while the prompt is being computed

    @cached_property
    def digest(self) -> bytes:
        content = sha256(repr(self.grid.tolist()).encode())
        content.update(self.patches.float().contiguous().numpy().data)
        return content.digest()


class Vision:
    """A model's image processor and vision tower."""

    def __init__(self, model: Any) -> None:
        self._model = clone(model)
        self._token: int = model.config.image_token_id
        vision = model.config.vision_config
        self._merge: int = vision.spatial_merge_size
        self._patch_width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2

    def place(self, tokens: list[int], images: Any) -> tuple[list[int], list[Picture], Ids, int]:
        """The tokens with a run of placeholders for each image, the images, and `mrope_positions`.

        `images` is one, a list, or the processor's `pixel_values` and `image_grid_thw`. The tokens
        may hold one placeholder for each image, or the whole runs already.
        """
        patches, grids = self._preprocess(images)
        sizes = grids.prod(1).tolist()
        check_tensor("pixel_values", patches, (sum(sizes), self._patch_width), FLOAT_DTYPES)
        lengths = [size // self._merge**2 for size in sizes]
        if (found := tokens.count(self._token)) == len(lengths):
            runs = iter(lengths)
            tokens = [t for t in tokens for _ in range(next(runs) if t == self._token else 1)]
        elif found != sum(lengths):
            raise ValueError(
                f"it must hold one image placeholder (token {self._token}) for each of its "
                f"{len(lengths)} images, got {found}"
            )
        positions, delta = mrope_positions(
            tokens, image_token_id=self._token, image_grid_thw=grids, spatial_merge_size=self._merge
        )
        pictures, end = [], 0
        for length, own, grid in zip(lengths, patches.split(sizes), grids, strict=True):
            start = tokens.index(self._token, end)
            pictures.append(Picture(start, length, own.detach().cpu(), grid[None]))
            end = start + length
        return tokens, pictures, positions.numpy(), delta

    def embed(self, picture: Picture) -> Tensor:
        """[tokens, hidden]. The tower runs only for an image whose tokens are not all cached."""
        if picture.features is None:
            inputs = (each.to(self._model.device) for each in (picture.patches, picture.grid))
            output = self._model.get_image_features(*inputs, return_dict=True)
            picture.features = output.pooler_output[0]
        return picture.features

    def _preprocess(self, images: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(images, Mapping):
            require("PIL", "an image")
            listed = images if isinstance(images, list | tuple) else [images]
            images = self._processor(images=list(map(_open, listed)), return_tensors="pt")
        grids = images.get("image_grid_thw")
        check_tensor("image_grid_thw", grids, ("images", 3), (torch.int64, torch.int32))
        return images.get("pixel_values"), grids.cpu().long()

    @cached_property
    def _processor(self) -> Any:
        from transformers import Qwen2VLImageProcessorPil

        if source := self._model.name_or_path:
            with suppress(OSError):
                return Qwen2VLImageProcessorPil.from_pretrained(source)
        raise ValueError(
            "no image processor was found with the model, so give its images as "
            "{'pixel_values': ..., 'image_grid_thw': ...}"
        )


def _open(image: Any) -> Any:
    from PIL import Image, ImageOps

    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, str | os.PathLike):
        raise TypeError(f"an image must be a PIL image or a path, got {type(image).__name__}")
    try:
        with Image.open(image) as file:
            return ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {image}: {error}") from None
