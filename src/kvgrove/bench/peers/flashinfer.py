"""FlashInfer, set up to run the same attention as kvgrove."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import torch

from kvgrove.bench.workload import FP8, Attend, Workload, split_latent
from kvgrove.workloads.batches import Batch

_WORKSPACE_BYTES = 2**28


def flashinfer_backends(batch: Batch, workload: Workload) -> dict[str, Attend]:
    """Each of its backends that can run the workload here, already planned."""
    heads, device = workload.heads, workload.device
    if not (
        device.type == "cuda"
        and find_spec("flashinfer") is not None
        and workload.dtype.itemsize == 2
        and heads.head_dim in ((64, 128, 256) if workload.fp8 else (64, 128, 256, 576))
        and batch.lengths.all()
    ):
        return {}
    if workload.decodes(batch) and not heads.latent:
        names = ["decode"]
    elif torch.cuda.get_device_capability(device)[0] == 9 and not workload.fp8:
        names = ["fa2", "fa3"]
    else:
        names = ["fa2"]
    return {name: _plan(import_module("flashinfer"), name, batch, workload) for name in names}


def kvgrove_wrapper(batch: Batch, workload: Workload) -> Attend:
    """The same calls, with the one import changed."""
    backend = "decode" if workload.decodes(batch) and not workload.heads.latent else "fa2"
    return _plan(import_module("kvgrove.compat.flashinfer"), backend, batch, workload)


def _plan(flashinfer: ModuleType, backend: str, batch: Batch, workload: Workload) -> Attend:
    heads, dtype, device = workload.heads, workload.dtype, workload.device
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    indices = partial(torch.tensor, dtype=torch.int32)
    blocks = -(-batch.lengths // batch.block_size)
    used = np.arange(batch.table.shape[1]) < blocks[:, None]
    pages = indices(np.append(0, blocks.cumsum())), indices(batch.table[used], device=device)
    queries = indices(np.append(0, workload.query_lens(batch).cumsum()))

    if heads.latent:
        mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
        shape = (heads.q_heads, 512, 64, heads.block_size)
        causal = not workload.decodes(batch)
        mla.plan(
            queries, *pages, indices(batch.lengths), *shape, causal, workload.scale, dtype, dtype
        )
        return lambda q, ckv, kpe: mla.run(*split_latent(q), ckv, kpe)

    rest = (indices((batch.lengths - 1) % batch.block_size + 1), *heads)
    types = {"q_data_type": dtype, "kv_data_type": FP8 if workload.fp8 else dtype}
    if backend == "decode":
        paged = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        paged.plan(*pages, *rest, **types)
    else:
        paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        paged.plan(queries, *pages, *rest, causal=True, **types)
    return lambda q, k_cache, v_cache: paged.run(q, (k_cache, v_cache))
