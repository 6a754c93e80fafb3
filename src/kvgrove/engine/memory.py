"""The tensors of KV and of states, and how many blocks there is room for."""

from collections.abc import Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor

from kvgrove.blocks.states import BLANK
from kvgrove.blocks.transfers import Transfer
from kvgrove.cache.fp8 import FORMATS
from kvgrove.cache_ops import copy_blocks, swap_blocks
from kvgrove.engine.config import EngineConfig
from kvgrove.engine.layout import Layout, Place, Sizes, state_dtype
from kvgrove.runtime.backend import CPU
from kvgrove.runtime.memory import free_bytes
from kvgrove.runtime.uploads import upload_array

_HOST_SHARE = 0.25  # of free memory, for a model on the CPU
_GRAPH_AND_PLAN_BYTES = 2**29
_STATES_PER_ROW = 3  # its own, the one that it saved last, and that of its prompt
_SAVED_STATES = 16  # more, for an engine of few rows or blocks


class KVCache:
    """The tensors of a `Layout`, on the device and on the host.

    `keys` and `values` have each attention layer's part, [blocks, block_size, kv_heads, dim].
    `states` has a tensor for each convolution and each delta rule, [slots, ...].
    """

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        device: torch.device,
        sizes: Sizes,
        kv_cache_dtype: str = "auto",
    ) -> None:
        stored = FORMATS.get(kv_cache_dtype, dtype)
        self.kv_cache_dtype = next((k for k, v in FORMATS.items() if v == stored), "auto")
        near, far = sizes.num_blocks, sizes.num_host_blocks
        shapes = [(sizes.block_size, *shape) for shape in layout.shapes]
        on_gpu = device.type == "cuda"
        # On the CPU, pages that are never written take no memory.
        make = torch.zeros if on_gpu else torch.empty
        self.tensors = [make((near, *shape), dtype=stored, device=device) for shape in shapes]
        self.keys = [self._part(place) for place, _ in layout.places]
        self.values = [self._part(place) for _, place in layout.places]
        self._host = [
            torch.empty((far, *shape), dtype=stored, device="cpu", pin_memory=on_gpu)
            for shape in (shapes if far else ())
        ]
        self.states = [
            make((sizes.num_states - BLANK, *spec), dtype=state_dtype(spec, dtype), device=device)
            for spec in layout.states
        ]
        for states in self.states:
            states[BLANK:] = 0

    def free(self) -> None:
        """Even if something still holds these lists, as the traceback of an error may."""
        for tensors in (self.tensors, self.keys, self.values, self._host, self.states):
            tensors.clear()

    def run(self, transfers: Iterable[Transfer]) -> None:
        for kind, listed in transfers:
            pairs = upload_array(listed, self.tensors[0].device)
            if kind == "copy":
                copy_blocks(self.tensors, [], pairs)
                continue
            for near, far in zip(self.tensors, self._host, strict=True):
                source, target = (near, far) if kind == "swap_out" else (far, near)
                swap_blocks(source, target, pairs)

    def _part(self, place: Place) -> Tensor:
        tensor = self.tensors[place.tensor]
        shape = (tensor.shape[1], place.heads, place.dim)
        part = tensor.flatten(1).narrow(1, shape[0] * place.offset, prod(shape))
        return part.view(len(tensor), *shape)


def working_bytes(
    config: Any, layout: Layout, dtype: torch.dtype, max_tokens: int, max_rows: int
) -> int:
    """A generous estimate of a step's activations and logits."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    inner = max(inner) if isinstance(inner, list | tuple) else inner  # one for each layer
    activations = max_tokens * (3 * inner + 8 * config.hidden_size) * dtype.itemsize
    # A layer copies its rows' states in and out, and keeps one for each chunk of 64 tokens.
    states = 4 * max(map(prod, layout.states), default=0) * (4 * max_rows + max_tokens // 16)
    return int(activations + states + 16 * max_rows * config.vocab_size + _GRAPH_AND_PLAN_BYTES)


def cache_sizes(layout: Layout, model: Any, config: EngineConfig) -> Sizes:
    """Those that the config gives, and the others by what there is room for. `model` is paged."""
    device, rows, block_size = model.device, config.max_num_seqs, config.block_size
    stored = FORMATS.get(config.kv_cache_dtype, model.dtype)
    block_bytes = layout.block_bytes(stored, block_size)
    unit = block_size * layout.token_bytes(stored)  # the config counts blocks for every layer
    _check_room("num_blocks", config.num_blocks or 0, unit, device)
    _check_room("num_host_blocks", config.num_host_blocks, unit, CPU)
    given, on_host = (config.num_blocks or 0) * unit, config.num_host_blocks * unit
    working = working_bytes(model.config, layout, model.dtype, config.max_num_batched_tokens, rows)
    spare = _spare_bytes(device, config.gpu_memory_utilization, working)

    num_states = 0
    if layout.states:
        state_bytes = layout.state_bytes(model.dtype) or 1  # a convolution of width 1 has no past
        _check_room("num_states", config.num_states or 0, state_bytes, device)
        least = min(_SAVED_STATES * state_bytes, free_bytes(device) - given - working)
        room = max(min(given, spare - given), least) if given else spare // 2
        useful = _STATES_PER_ROW * rows + _SAVED_STATES
        num_states = config.num_states or max(min(useful, room // state_bytes), 1)
        spare -= (num_states - BLANK) * state_bytes
    fit = min(spare // block_bytes, layout.num_tables * rows * -(-model.max_len // block_size))
    if (num_blocks := given // block_bytes or fit) < layout.num_tables:
        has_states = layout.states and config.num_states
        raise ValueError(
            f"{device} has no room for a cache beside the {working / 2**30:.1f} GiB of a "
            f"step: raise gpu_memory_utilization, or lower max_num_batched_tokens"
            + (" or num_states" if has_states else "")
        )
    return Sizes(block_size, num_blocks, on_host // block_bytes, num_states)


def _spare_bytes(device: torch.device, gpu_share: float, working: int) -> int:
    """The memory that the cache may take."""
    free = free_bytes(device)
    return int(gpu_share * free) - working if device.type == "cuda" else int(_HOST_SHARE * free)


def _check_room(name: str, count: int, bytes_each: int, device: torch.device) -> None:
    if count and count > (most := free_bytes(device) // bytes_each):
        raise ValueError(f"{name} is {count:,}, but {device} has free memory for only {most:,}")
