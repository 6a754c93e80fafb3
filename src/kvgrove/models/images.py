"""Images in a prompt, for the Qwen models that have a vision tower."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.models.clone import clone
from kvgrove.rope.positions import mrope_positions
from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor
from kvgrove.runtime.extras import require
from kvgrove.runtime.scalars import check_int

_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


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
        self.token: int = model.config.image_token_id
        vision = model.config.vision_config
        self._merge: int = vision.spatial_merge_size
        self._patch_width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2

    def place(
        self, tokens: list[int], images: Any, options: Any
    ) -> tuple[list[int], list[Picture], Ids, int]:
        """The tokens with a run of placeholders for each image, the images, and `mrope_positions`.

        `images` is one, a list, or the processor's `pixel_values` and `image_grid_thw`. The tokens
        may hold one placeholder for each image, or the whole runs already. `options` are vLLM's
        `mm_processor_kwargs`.
        """
        patches, grids = self._preprocess(images, options)
        sizes = grids.prod(1).tolist()
        lengths = [size // self._merge**2 for size in sizes]
        if (found := tokens.count(self.token)) == len(lengths):
            runs = iter(lengths)
            tokens = [t for t in tokens for _ in range(next(runs) if t == self.token else 1)]
        elif found != sum(lengths):
            raise ValueError(
                f"it must hold one image placeholder (token {self.token}) for each of its "
                f"{len(lengths)} images, got {found}"
            )
        positions, delta = mrope_positions(
            tokens, image_token_id=self.token, image_grid_thw=grids, spatial_merge_size=self._merge
        )
        pictures, end = [], 0
        for length, own, grid in zip(lengths, patches.split(sizes), grids, strict=True):
            start = tokens.index(self.token, end)
            pictures.append(Picture(start, length, own.detach().cpu(), grid[None]))
            end = start + length
        return tokens, pictures, positions.numpy(), delta

    def split(self, rows: list[list[int]], images: Any) -> list[dict[str, Tensor] | None]:
        """Each row's share of the `pixel_values` and `image_grid_thw` of a processor's batch."""
        patches, grids = self._preprocess(images, {})
        bounds = [0, *accumulate(row.count(self.token) * self._merge**2 for row in rows)]
        ends = grids.prod(1).cumsum(0)
        if bounds[-1] != len(patches):
            raise ValueError(
                f"input_ids must hold {len(patches) // self._merge**2:,} image placeholders for "
                f"its pixel_values, got {bounds[-1] // self._merge**2:,}"
            )
        return [
            {"pixel_values": patches[a:b], "image_grid_thw": grids[(a < ends) & (ends <= b)]}
            if a < b
            else None
            for a, b in pairwise(bounds)
        ]

    def embed(self, picture: Picture) -> Tensor:
        """[tokens, levels, hidden]: embeddings, and then what DeepStack adds after early layers.

        The tower runs only for an image whose tokens are not all cached.
        """
        if picture.features is None:
            inputs = (each.to(self._model.device) for each in (picture.patches, picture.grid))
            output = self._model.get_image_features(*inputs, return_dict=True)
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            whole = [each if isinstance(each, Tensor) else each[0] for each in levels]
            picture.features = torch.stack([each.to(whole[0].dtype) for each in whole], 1)
        return picture.features

    def _preprocess(self, images: Any, options: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(options, Mapping) or set(options) - set(_EDGES):
            raise ValueError(
                f"mm_processor_kwargs may hold {' and '.join(_EDGES)}, got {options!r:.60}"
            )
        if not isinstance(images, Mapping):
            require("PIL", "an image")
            listed = list(map(_open, images if isinstance(images, list | tuple) else [images]))
            size = {
                edge: check_int(name, options.get(name) or self._processor.size[edge], 1)
                for name, edge in _EDGES.items()
            }
            images = self._processor(images=listed, size=size, return_tensors="pt")
        patches, grids = images.get("pixel_values"), images.get("image_grid_thw")
        check_tensor("image_grid_thw", grids, ("images", 3), (torch.int64, torch.int32))
        shape = (int(grids.prod(1).sum()), self._patch_width)
        check_tensor("pixel_values", patches, shape, FLOAT_DTYPES)
        return patches, grids.cpu().long()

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


def embed_with_images(
    model: Any, tokens: Tensor, images: Sequence[tuple[int, Tensor]]
) -> dict[str, Any]:
    """The keywords that take the place of `input_ids`, [1, T], after `take_deepstack`.

    `images` holds parts of what `Vision.embed` returns, in order, each with the index of its first.
    """
    embeddings = model.get_input_embeddings()(tokens)
    for start, features in images:
        embeddings[0, start : start + len(features)] = features[:, 0]
    if images[0][1].shape[1] == 1:
        return {"inputs_embeds": embeddings}
    is_image = torch.zeros_like(tokens, dtype=torch.bool)
    for start, features in images:
        is_image[0, start : start + len(features)] = True
    later = torch.cat([features[:, 1:] for _, features in images]).unbind(1)
    deepstack = {"visual_pos_masks": is_image, "deepstack_visual_embeds": later}
    return {"inputs_embeds": embeddings, "kvgrove_deepstack": deepstack}


def take_deepstack(model: Any) -> None:
    """Let a clone pass on DeepStack's features of images that it has not encoded itself."""
    if getattr(model.config.vision_config, "deepstack_visual_indexes", None):
        text = model.model.language_model
        text.forward = partial(_with_deepstack, text.forward)


def _with_deepstack(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    deepstack = options.pop("kvgrove_deepstack", {})
    return forward(*args, **options | deepstack)


def _open(image: Any) -> Any:
    from PIL import Image, ImageOps

    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, str | bytes | os.PathLike):
        raise TypeError(
            f"an image must be a PIL image, a path, a data: URL or a file's bytes, "
            f"got {type(image).__name__}"
        )
    try:
        with Image.open(_source(image)) as file:
            return ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {image!s:.200}: {error}") from None


def _source(image: Any) -> Any:
    """A path or a file in memory. Whoever wrote a prompt must not be able to reach the network."""
    if not isinstance(image, str):
        return BytesIO(image) if isinstance(image, bytes) else image
    if image.startswith("data:"):
        return urlopen(image)
    if image.startswith("file:///"):
        return url2pathname(urlsplit(image).path)
    if "://" in image:
        raise ValueError("images are never downloaded, so give a path or a data: URL")
    return image
