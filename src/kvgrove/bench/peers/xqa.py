"""FlashInfer's XQA decode, which compiles a module for each head shape and block size."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from kvgrove.bench.workload import Attend, Workload
from kvgrove.workloads.batches import Batch

_WORKSPACE_BYTES = 2**26  # 8 MiB of semaphores, then a partial result for each multiprocessor


def check_xqa(workload: Workload) -> None:
    """Refuse what XQA cannot run, before anything is timed."""
    heads, device = workload.heads, workload.device
    on_gpu = device.type == "cuda"
    needs = {
        "one query a row": workload.queries == 1,
        "KV heads, not --mla": not heads.latent,
        "a 16-bit cache, not --fp8": not workload.fp8,
        f"blocks of 16, 32, 64 or 128, got {heads.block_size}": (
            heads.block_size in (16, 32, 64, 128)
        ),
        f"heads of 64, 128 or 256, got {heads.head_dim}": heads.head_dim in (64, 128, 256),
        f"a Hopper or Blackwell GPU, but the device is {device}": (
            on_gpu and torch.cuda.get_device_capability(device)[0] in (9, 10, 12)
        ),
        "float16 or bfloat16": workload.dtype.itemsize == 2,
        "FlashInfer: pip install flashinfer-python": find_spec("flashinfer") is not None,
    }
    for need, met in needs.items():
        if not met:
            raise ValueError(f"--xqa needs {need}")


def flashinfer_xqa(batch: Batch, workload: Workload) -> Attend:
    """For a workload that has passed `check_xqa`. The first call compiles."""
    if not batch.lengths.all():
        raise ValueError(f"--xqa needs tokens in every row, but {batch.name} has an empty one")
    put = partial(torch.tensor, dtype=torch.int32, device=workload.device)
    decode = partial(
        import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache,
        # Its semaphores must start at 0, and each call leaves them so: nothing else may use this.
        workspace_buffer=torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=workload.device),
        block_tables=put(batch.table),
        seq_lens=put(batch.lengths),
        max_seq_len=int(batch.lengths.max()),
        bmm1_scale=workload.scale,
        kv_layout="NHD",
    )

    def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        try:
            out: Tensor = decode(q, (k_cache, v_cache))
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"FlashInfer could not build or run XQA: {cause}") from error
        return out

    return attend
