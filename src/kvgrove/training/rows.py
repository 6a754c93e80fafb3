"""The rows in a call of a model, read from its token ids, its attention mask and its positions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.blocks.arrays import Ids

# What collators add for padding-free rows. It says again what the positions say.
ROW_MARKERS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class CannotShare(Exception):
    """This call takes the model's own path. The message is the reason, as `stats` shows it."""


class BatchRows(NamedTuple):
    """N tokens, without the padding. A line of the batch holds one row, or several."""

    is_token: NDArray[np.bool_]  # [lines, width]
    tokens: Ids  # [N]
    positions: Ids  # [N]: they rise by one within a row
    offsets: Ids  # [rows + 1]

    @property
    def is_padding_free(self) -> bool:
        return len(self.offsets) - 1 > len(self.is_token)

    @property
    def has_late_tokens(self) -> bool:
        """Whether any token comes after padding."""
        return bool((self.is_token[:, 1:] & ~self.is_token[:, :-1]).any())

    @property
    def has_gaps(self) -> bool:
        """Whether any padding lies between tokens."""
        return bool((np.diff(self.is_token, prepend=False).sum(1) > 2).any())

    @property
    def ends(self) -> Ids:
        """[rows]: the position after each row's last."""
        return self.positions[self.offsets[1:] - 1] + 1

    @property
    def keys(self) -> Ids:
        """[N]. Equal tokens at unequal positions have nothing to share."""
        return self.positions << 32 | self.tokens


def read_rows(inputs: dict[str, Any]) -> BatchRows:
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if ids.ndim != 2 or ids.is_floating_point():
        raise CannotShare("input_ids are not a matrix of token ids")
    is_token = np.ones(ids.shape, bool) if mask is None else _read_mask(mask, ids)
    tokens, counts = ids.numpy(force=True)[is_token].astype(np.int64), is_token.sum(1)
    if not len(tokens) or tokens.min() < 0:
        raise CannotShare("it has no valid tokens")
    line_offsets = np.cumsum([0, *counts])
    if (given := inputs.get("position_ids")) is None:
        positions = np.arange(len(tokens)) - line_offsets[:-1].repeat(counts)
        offsets = np.unique(line_offsets)
    else:
        positions = _read_positions(given, is_token)
        jumps = np.setdiff1d(np.flatnonzero(np.diff(positions) != 1) + 1, line_offsets)
        # Beside a mask, or at any jump but to 0, FlashAttention and SDPA disagree on a row's start.
        if len(jumps) and (mask is not None or positions[jumps].any()):
            raise CannotShare("position_ids jump within a row")
        offsets = np.union1d(line_offsets, jumps)
    for name in ROW_MARKERS[:2]:
        if inputs.get(name) is not None and inputs[name].flatten().tolist() != offsets.tolist():
            raise CannotShare(f"{name} marks other rows than position_ids")
    return BatchRows(is_token, tokens, positions, offsets)


def count_tokens(inputs: dict[str, Any]) -> int:
    """In any call. After a cache, the mask is wider than the input."""
    given = inputs.get("input_ids")
    given, mask = (
        inputs.get("inputs_embeds") if given is None else given,
        inputs.get("attention_mask"),
    )
    if given is None:
        return 0
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return int(mask[:, -given.shape[1] :].count_nonzero())
    return int(given.shape[:2].numel())


def _read_mask(mask: Any, ids: Tensor) -> NDArray[np.bool_]:
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        is_token = (mask := mask.cpu()) == 1
        if (is_token | (mask == 0)).all():
            return is_token.numpy()
    raise CannotShare("attention_mask does more than mark padding")


def _read_positions(given: Tensor, is_token: NDArray[np.bool_]) -> Ids:
    lines, width = is_token.shape
    if given.shape in ((lines, width), (1, width)) and not given.is_floating_point():
        positions = np.broadcast_to(given.numpy(force=True), is_token.shape)[is_token]
        return positions.astype(np.int64)
    raise CannotShare("position_ids are not one integer for each token")
