"""M-RoPE position ids for a prompt of text, images and video."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kvgrove.rope.settings import check_positive
from kvgrove.runtime.checks import check_int

Item = tuple[tuple[int, int, int], np.float32]  # a grid of tokens, and the time between frames


def mrope_positions(
    input_ids: Tensor | ArrayLike,
    *,
    image_token_id: int | None = None,
    video_token_id: int | None = None,
    image_grid_thw: Tensor | ArrayLike | None = None,
    video_grid_thw: Tensor | ArrayLike | None = None,
    spatial_merge_size: int = 2,
    second_per_grid_ts: Tensor | ArrayLike | None = None,
    tokens_per_second: float | None = None,
) -> tuple[Tensor, int]:
    """The (time, height, width) positions of one prompt, int64 [3, tokens], and their delta.

    A token generated at index j of the sequence has position j + delta on every axis. The grids,
    [items, 3], count patches, as a Qwen VL processor returns them. A video's frames lie
    `second_per_grid_ts` (one for each video, by default 1) times `tokens_per_second` apart, as in
    Qwen2.5-VL. Without `tokens_per_second` they lie 1 apart, as in Qwen2-VL.
    """
    ids = _array("input_ids", input_ids, "iu")
    if ids.ndim != 1:
        raise ValueError(f"input_ids must be one prompt, of shape [tokens], got {list(ids.shape)}")
    merge = check_int("spatial_merge_size", spatial_merge_size, 1)
    images = _grids("image_grid_thw", image_grid_thw, merge)
    videos = _grids("video_grid_thw", video_grid_thw, merge)
    steps = _frame_steps(len(videos), second_per_grid_ts, tokens_per_second)
    if image_token_id is not None and image_token_id == video_token_id:
        raise ValueError(f"image_token_id and video_token_id must differ, got {image_token_id}")
    items = _place("image", ids, image_token_id, [(grid, np.float32(1)) for grid in images])
    items |= _place("video", ids, video_token_id, list(zip(videos, steps, strict=True)))

    positions = np.empty((3, len(ids)), np.int64)
    done, following = 0, 0  # the tokens numbered so far, and the next unused position
    for start, (grid, step) in sorted(items.items()):
        positions[:, done:start] = following + np.arange(start - done)
        following += start - done
        within = np.indices(grid).reshape(3, -1)
        within[0] = within[0].astype(np.float32) * step
        done = start + within.shape[1]
        positions[:, start:done] = following + within
        following += int(within.max()) + 1
    positions[:, done:] = following + np.arange(len(ids) - done)
    device = input_ids.device if isinstance(input_ids, Tensor) else None
    return torch.as_tensor(positions, device=device), following - done


def _array(name: str, value: Any, kinds: str) -> NDArray[Any]:
    try:
        array = np.asarray(value.tolist() if isinstance(value, Tensor) else value)
    except ValueError:
        raise ValueError(f"{name} must have rows of equal length, got {value!r:.60}") from None
    if array.size and array.dtype.kind not in kinds:
        expected = "numbers" if "f" in kinds else "integers"
        raise TypeError(f"{name} must hold {expected}, got {value!r:.60}")
    return array


def _grids(name: str, value: Any, merge: int) -> list[tuple[int, int, int]]:
    """Each item's frames, rows and columns of tokens."""
    grids = _array(name, [] if value is None else value, "iu")
    if grids.size and (grids.ndim != 2 or grids.shape[1] != 3):
        raise ValueError(f"{name} must have shape [items, 3], got {list(grids.shape)}")
    merged = []
    for frames, height, width in grids.reshape(-1, 3).tolist():
        if min(frames, height, width) < 1 or height % merge or width % merge:
            raise ValueError(
                f"{name} must be positive, with heights and widths that spatial_merge_size="
                f"{merge} divides, got {[frames, height, width]}"
            )
        merged.append((frames, height // merge, width // merge))
    return merged


def _frame_steps(videos: int, seconds: Any, tokens_per_second: float | None) -> list[np.float32]:
    """In float32, because rounding decides on which side of a whole number a frame falls."""
    if tokens_per_second is None and seconds is not None:
        raise ValueError("second_per_grid_ts needs tokens_per_second, from the vision config")
    rate = check_positive(
        "tokens_per_second", 1 if tokens_per_second is None else tokens_per_second
    )
    spans = _array("second_per_grid_ts", [1] * videos if seconds is None else seconds, "iuf")
    if spans.shape != (videos,):
        raise ValueError(f"second_per_grid_ts must have shape [{videos}], got {list(spans.shape)}")
    return [np.float32(rate) * np.float32(check_positive("second_per_grid_ts", s)) for s in spans]


def _place(
    kind: str, ids: NDArray[Any], token_id: int | None, items: list[Item]
) -> dict[int, Item]:
    """Each item by the index of its first token."""
    if token_id is None:
        if items:
            raise ValueError(f"{kind}_grid_thw needs {kind}_token_id, which is missing")
        return {}
    (found,) = np.nonzero(ids == check_int(f"{kind}_token_id", token_id, 0))
    sizes = [frames * rows * columns for (frames, rows, columns), _ in items]
    if sum(sizes) != len(found):
        raise ValueError(
            f"input_ids must hold the {sum(sizes)} {kind} tokens that {kind}_grid_thw describes, "
            f"got {len(found)}"
        )
    placed, first = {}, 0
    for number, (item, size) in enumerate(zip(items, sizes, strict=True)):
        if found[first + size - 1] - found[first] != size - 1:
            raise ValueError(f"input_ids must hold the {size} tokens of {kind} {number} in one run")
        placed[int(found[first])] = item
        first += size
    return placed
