"""The KV tensors, and how many blocks there is room for."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kvgrove.blocks.transfers import Transfer
from kvgrove.cache.fp8 import FORMATS
from kvgrove.cache_ops import copy_blocks, swap_blocks
from kvgrove.models.layers import LayerSpec
from kvgrove.runtime.memory import free_bytes
from kvgrove.runtime.uploads import upload_array

_HOST_SHARE = 0.25  # of free memory, for a model on the CPU
_GRAPH_AND_PLAN_BYTES = 2**29


class KVCache:
    """K and V for every layer, [blocks, block_size, kv_heads, dim], and the same on the host."""

    def __init__(
        self,
        layers: Sequence[LayerSpec],
        dtype: torch.dtype,
        device: torch.device,
        block_size: int,
        num_blocks: int,
        num_host_blocks: int = 0,
    ) -> None:
        shapes = [(block_size, layer.kv_heads, layer.k_dim) for layer in layers]
        shapes += [(block_size, layer.kv_heads, layer.v_dim) for layer in layers]
        self.kv_cache_dtype = next((k for k, v in FORMATS.items() if v == dtype), "auto")
        on_gpu = device.type == "cuda"
        # On the CPU, pages that are never written take no memory.
        make = torch.zeros if on_gpu else torch.empty
        self.tensors = [make((num_blocks, *shape), dtype=dtype, device=device) for shape in shapes]
        self.keys, self.values = self.tensors[: len(layers)], self.tensors[len(layers) :]
        self._host = [
            torch.empty((num_host_blocks, *shape), dtype=dtype, device="cpu", pin_memory=on_gpu)
            for shape in (shapes if num_host_blocks else ())
        ]

    def free(self) -> None:
        """Even if something still holds this object, as the traceback of an error may."""
        self.tensors, self.keys, self.values, self._host = [], [], [], []

    def run(self, transfers: Iterable[Transfer]) -> None:
        for kind, listed in transfers:
            pairs = upload_array(listed, self.tensors[0].device)
            if kind == "copy":
                copy_blocks(self.keys, self.values, pairs)
                continue
            for near, far in zip(self.tensors, self._host, strict=True):
                source, target = (near, far) if kind == "swap_out" else (far, near)
                swap_blocks(source, target, pairs)


def block_bytes(layers: Sequence[LayerSpec], dtype: torch.dtype, block_size: int) -> int:
    channels = sum(layer.kv_heads * (layer.k_dim + layer.v_dim) for layer in layers)
    return block_size * channels * dtype.itemsize


def working_bytes(config: Any, dtype: torch.dtype, max_tokens: int, max_rows: int) -> int:
    """A generous estimate of a step's activations and logits."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    activations = max_tokens * (3 * inner + 8 * config.hidden_size) * dtype.itemsize
    return int(activations + 16 * max_rows * config.vocab_size + _GRAPH_AND_PLAN_BYTES)


def spare_bytes(device: torch.device, gpu_share: float, working: int) -> int:
    """The memory that the cache may take."""
    free = free_bytes(device)
    return int(gpu_share * free) - working if device.type == "cuda" else int(_HOST_SHARE * free)


def check_room(name: str, blocks: int, bytes_each: int, device: torch.device) -> None:
    if blocks and blocks > (most := free_bytes(device) // bytes_each):
        raise ValueError(f"{name} is {blocks:,}, but {device} has free memory for only {most:,}")
