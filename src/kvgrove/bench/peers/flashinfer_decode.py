"""FlashInfer's tensor-core decode in the engine's graphs, for comparison only."""

from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.batch import Batch
from kvgrove.engine.outputs import Stats
from kvgrove.engine.planning import Attends, Planning
from kvgrove.runtime.uploads import upload_array

_WORKSPACE_BYTES = 2**28


class FlashInferPlanning(Planning):
    """For a model in bfloat16 or float16 whose layers are all alike. Prefill stays kvgrove's."""

    def __init__(self, *args: Any, dtype: torch.dtype) -> None:
        super().__init__(*args)
        ((self._layer, settings),) = self._settings.items()
        self._device, self._block_size = settings["device"], settings["block_size"]
        self._dtype = dtype
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self._device)
        self._wrappers: dict[int, Any] = {}
        self._uploaded = torch.cuda.current_stream().record_event()

    def in_place(self, batch: Batch, padded_rows: int, stats: Stats) -> Attends:
        spare, size, layer = padded_rows - len(batch.seq_lens), self._block_size, self._layer
        lengths = np.pad(batch.seq_lens, (0, spare), constant_values=1)
        table, blocks = np.pad(batch.block_table, ((0, spare), (0, 0))), -(-lengths // size)
        starts, last_lengths = np.append(0, blocks.cumsum()), (lengths - 1) % size + 1
        wrapper = self._wrappers.get(padded_rows) or self._add_wrapper(padded_rows)
        self._uploaded.synchronize()  # a wrapper stages every plan in the same pinned buffer
        wrapper.plan(
            torch.from_numpy(starts.astype(np.int32)).pin_memory(),
            upload_array(table[np.arange(table.shape[1]) < blocks[:, None]], self._device),
            torch.from_numpy(last_lengths.astype(np.int32)).pin_memory(),
            layer.q_heads,
            layer.kv_heads,
            layer.k_dim,
            size,
            q_data_type=self._dtype,
        )
        self._uploaded.record()
        return {layer: partial(_attend, wrapper)}

    def _add_wrapper(self, rows: int) -> Any:
        buffer = partial(torch.zeros, dtype=torch.int32, device=self._device)
        wrapper = self._wrappers[rows] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            "NHD",
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=buffer(rows + 1),
            paged_kv_indices_buffer=buffer(
                rows * -(-self._limits["max_seq_len"] // self._block_size)
            ),
            paged_kv_last_page_len_buffer=buffer(rows),
        )
        return wrapper


def _attend(wrapper: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor, scale: float) -> Any:
    """Its default scale is Llama's."""
    return wrapper.run(q, (k_cache, v_cache))
