"""The module that `get_rope` and `rope_from_config` return."""

import torch
from torch import Tensor

from kvgrove.cache.indices import INDEX_DTYPES, capturing
from kvgrove.rope.rotation import Pairing, cos_sin, rotate_in_place_torch, rotate_torch
from kvgrove.rope.scaling import Spectrum
from kvgrove.runtime.backend import load_kernels, uses_triton
from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor, check_writable

Rotated = tuple[Tensor, Tensor | None]


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys by their positions. Build one with `get_rope`.

    Positions are [tokens]; for M-RoPE also [3, tokens], and otherwise also [batch, seq]. Queries
    and keys have the same token axes, and then [heads * head_size] or [heads, head_size].
    `offsets`, if given, is added to the positions.

    It has no parameters and no buffers. It follows its inputs' device and computes in float32, so
    casting a model to half precision never rounds the frequencies.
    """

    def __init__(
        self, pairing: Pairing, spectrum: Spectrum, mrope_section: list[int] | None
    ) -> None:
        super().__init__()
        self.head_size = pairing.head_size
        self.rotary_dim = 2 * pairing.pairs
        self.is_neox_style = pairing.neox
        self.mrope_section = mrope_section
        self.mrope_interleaved = pairing.interleaved
        self._pairing = pairing
        self._spectrum = spectrum
        self._tables: dict[torch.device, Tensor] = {}

    def forward_native(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Rotated:
        """Return rotated copies, computed by PyTorch."""
        positions, batched = self._check(positions, query, key, offsets)
        flat = positions.flatten() if batched else positions
        cos, sin = cos_sin(flat, self._waves(positions), self._pairing)

        def rotate(tokens: Tensor) -> Tensor:
            rows = tokens.flatten(0, 1) if batched else tokens
            return rotate_torch(rows, cos, sin, self._pairing).view(tokens.shape)

        return rotate(query), None if key is None else rotate(key)

    def forward_cuda(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Rotated:
        """Rotate `query` and `key` in place, on any device, and return them."""
        positions, batched = self._check(positions, query, key, offsets)
        check_in_place(query, key)
        waves, pairing = self._waves(positions), self._pairing
        triton = uses_triton(query.device)
        rotate = load_kernels("kvgrove.rope.kernels").rotate if triton else rotate_in_place_torch
        if not batched:
            rotate(positions, waves, pairing, query, key)
        elif _flattens(query) and (key is None or _flattens(key)):
            flat_key = None if key is None else key.flatten(0, 1)
            rotate(positions.flatten(), waves, pairing, query.flatten(0, 1), flat_key)
        else:
            for row in range(len(positions)):
                rotate(
                    positions[row], waves, pairing, query[row], None if key is None else key[row]
                )
        return query, key

    forward = forward_cuda

    def extra_repr(self) -> str:
        names = ["head_size", "rotary_dim", "is_neox_style"]
        names += ["mrope_section", "mrope_interleaved"] if self.mrope_section else []
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _waves(self, positions: Tensor) -> Tensor:
        """The frequencies and amplitudes for this call, [2, pairs]."""
        device = positions.device
        if (table := self._tables.get(device)) is None:
            if capturing(device):
                raise ValueError(f"call this module once on {device} before capturing a CUDA graph")
            with torch.inference_mode(False):  # the table outlives the caller's mode
                table = self._tables[device] = self._spectrum.table.to(device)
        at_length = self._spectrum.at_length
        if at_length is None:
            return table
        return at_length(
            table, positions.max() + 1 if positions.numel() else positions.new_ones(())
        )

    def _check(
        self, positions: Tensor, query: Tensor, key: Tensor | None, offsets: Tensor | None
    ) -> tuple[Tensor, bool]:
        """Returns the positions with their offsets, and whether they are [batch, seq]."""
        two_axes = isinstance(positions, Tensor) and positions.ndim == 2
        batched = two_axes and self.mrope_section is None
        shape = ("batch", "seq") if batched else (3, "tokens") if two_axes else ("tokens",)
        check_tensor("positions", positions, shape, INDEX_DTYPES)
        device = positions.device
        tokens = tuple(positions.shape) if batched else (positions.shape[-1],)
        self._check_heads("query", query, tokens, device)
        if key is not None:
            self._check_heads("key", key, tokens, device)
        if offsets is not None:
            check_tensor("offsets", offsets, tokens, INDEX_DTYPES, device)
            positions = positions + offsets
        return positions, batched

    def _check_heads(
        self,
        name: str,
        tensor: Tensor,
        tokens: tuple[int, ...],
        device: torch.device,
    ) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
            check_tensor(name, tensor, (), FLOAT_DTYPES)
        if tensor.device != device:
            raise ValueError(
                f"{name} must be on device {device}, as positions is, got {tensor.device}"
            )
        shape, size, axes = tuple(tensor.shape), self.head_size, len(tokens)
        if len(shape) == axes + 1:
            fits = shape[-1] > 0 and shape[-1] % size == 0
        else:
            fits = len(shape) == axes + 2 and shape[-2] > 0 and shape[-1] == size
        if not fits or shape[:axes] != tokens:
            lead = ", ".join(map(str, tokens))
            raise ValueError(
                f"{name} must have shape [{lead}, heads * {size}] or [{lead}, heads, {size}], "
                f"with a row for each of the positions, got {list(shape)}"
            )


def check_in_place(query: Tensor, key: Tensor | None) -> None:
    """Refuse tensors whose elements would be rotated twice."""
    if 0 in query.stride():
        check_writable("query", query)
    if key is None:
        return
    if 0 in key.stride():
        check_writable("key", key)
    if key.data_ptr() == query.data_ptr() and key.numel():
        raise ValueError("key is rotated in place, so it must not be the same memory as query")


def _flattens(tokens: Tensor) -> bool:
    """Whether merging the first two axes gives a view, and not a copy."""
    batch, seq = tokens.shape[:2]
    return batch == 1 or seq == 1 or tokens.stride(0) == seq * tokens.stride(1)
