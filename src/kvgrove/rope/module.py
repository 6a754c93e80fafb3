"""The module that `get_rope` and `rope_from_config` return."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.library import custom_op

from kvgrove.rope.checks import check_in_place, check_inputs, check_switch, is_batched
from kvgrove.rope.rotation import Pairing, cos_sin, rotate_in_place_torch, rotate_torch
from kvgrove.runtime.autograd import needs_grad, overwrite
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.compiled import writing
from kvgrove.runtime.replay import Launch, Replayable
from kvgrove.runtime.uploads import capturing

Rotated = tuple[Tensor, Tensor | None]


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys by their positions. Build one with `get_rope`.

    Positions are [tokens]; for M-RoPE also [3, tokens], and otherwise also [batch, seq]. Queries
    and keys have the same token axes, and then [heads * head_size] or [heads, head_size].
    `offsets`, if given, is added to the positions.

    It follows its inputs' device and computes in float32, so casting a model to half precision
    never rounds the frequencies.
    """

    _cos_sin: Tensor

    def __init__(
        self,
        pairing: Pairing,
        waves: Tensor,
        switch: int | None,
        mrope_section: list[int] | None,
        cache_rows: int,
        cache_dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.head_size = pairing.head_size
        self.rotary_dim = 2 * pairing.pairs
        self.is_neox_style = pairing.neox
        self.mrope_section = mrope_section
        self.mrope_interleaved = pairing.interleaved
        self._pairing = pairing
        self._host_waves = waves
        self._switch = switch  # the first position that `waves` is not right for
        self._tables: dict[torch.device, Tensor] = {}
        self._cache_rows = cache_rows
        # Empty until it is read, but a buffer from the start so that it follows `to`. It stays off
        # the meta device, from which no checkpoint would bring it back.
        empty = torch.empty(0, dtype=cache_dtype)
        empty = torch.empty_like(empty, device="cpu") if empty.is_meta else empty
        self.register_buffer("_cos_sin", empty, persistent=False)

    @property
    def cos_sin_cache(self) -> Tensor:
        """vLLM's table, [positions, rotary_dim]: the cosines, then the sines.

        It is for other kernels, and is built when first read. This module never uses it.
        """
        if self._cos_sin.numel() == 0:
            positions = torch.arange(self._cache_rows, device=self._cos_sin.device)
            halves = cos_sin(positions, self._waves(positions), self._pairing)
            self._cos_sin = torch.cat([half[:, 0].to(self._cos_sin.dtype) for half in halves], 1)
        return self._cos_sin

    def forward_native(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Rotated:
        """Return rotated copies, computed by PyTorch."""
        positions = check_inputs(self._pairing, positions, query, key, offsets)
        batched = is_batched(positions, self._pairing)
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
        """Rotate `query` and `key` in place, on any device, and return them.

        Where either needs a gradient, `forward_native` computes them, so that autograd follows.
        """
        if needs_grad(query, key):
            new_query, new_key = self.forward_native(positions, query, key, offsets)
            if not is_compiling():
                check_in_place(query, key)
            query = overwrite(query, new_query)
            return query, None if key is None or new_key is None else overwrite(key, new_key)
        pairing = self._pairing
        if offsets is not None:
            positions = check_inputs(pairing, positions, query, key, offsets)
        waves = self._waves(positions)
        if is_compiling():
            with writing(query, key):
                _rotate_op(positions, waves, query, key, pairing.numbers())
        else:
            rotate = _rotate_batch if is_batched(positions, pairing) else _rotate
            rotate(positions, waves, query, key, pairing)
            increment_version(query if key is None else (query, key))
        return query, key

    forward = forward_cuda

    def extra_repr(self) -> str:
        names = ["head_size", "rotary_dim", "is_neox_style"]
        names += ["mrope_section", "mrope_interleaved"] if self.mrope_section else []
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _waves(self, positions: Tensor) -> Tensor:
        """The frequencies and amplitudes for these positions, [2, pairs]."""
        if not isinstance(positions, Tensor):
            raise TypeError(f"positions must be a torch.Tensor, got {type(positions).__name__}")
        device = positions.device
        if (table := self._tables.get(device)) is None:
            if not is_compiling() and capturing(device):
                raise ValueError(f"call this module once on {device} before capturing a CUDA graph")
            table = self._tables[device] = self._host_waves.to(device)
        if self._switch is None:
            return table
        if is_compiling():
            checked: Tensor = _checked_op(table, positions, self._switch)
            return checked
        check_switch(positions, self._switch)
        return table


@Replayable
def _rotate(
    positions: Tensor, waves: Tensor, query: Tensor, key: Tensor | None, pairing: Pairing
) -> Launch | None:
    check_inputs(pairing, positions, query, key)
    check_in_place(query, key)
    if uses_triton(query.device):
        from kvgrove.rope import kernels

        return kernels.rotate(positions, waves, pairing, query, key)
    rotate_in_place_torch(positions, waves, pairing, query, key)
    return None


def _rotate_batch(
    positions: Tensor, waves: Tensor, query: Tensor, key: Tensor | None, pairing: Pairing
) -> None:
    check_inputs(pairing, positions, query, key)
    check_in_place(query, key)
    if _flattens(query) and (key is None or _flattens(key)):
        flat_key = None if key is None else key.flatten(0, 1)
        _rotate(positions.flatten(), waves, query.flatten(0, 1), flat_key, pairing)
    else:
        for i, row in enumerate(positions):
            _rotate(row, waves, query[i], None if key is None else key[i], pairing)


@custom_op("kvgrove::rotate", mutates_args=("query", "key"))
def _rotate_op(
    positions: Tensor, waves: Tensor, query: Tensor, key: Tensor | None, fields: list[int]
) -> None:
    pairing = Pairing.from_numbers(fields)
    rotate = _rotate_batch if is_batched(positions, pairing) else _rotate
    rotate(positions, waves, query, key, pairing)


@custom_op("kvgrove::check_switch", mutates_args=())
def _checked_op(waves: Tensor, positions: Tensor, switch: int) -> Tensor:
    """The waves pass through the check, or the compiler would drop it."""
    check_switch(positions, switch)
    return waves.clone()


_checked_op.register_fake(lambda waves, *_: torch.empty_like(waves))


def _flattens(tokens: Tensor) -> bool:
    """Whether merging the first two axes gives a view, and not a copy."""
    batch, seq = tokens.shape[:2]
    return batch == 1 or seq == 1 or tokens.stride(0) == seq * tokens.stride(1)
