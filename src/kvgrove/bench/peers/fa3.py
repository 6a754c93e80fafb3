"""vLLM's build of FlashAttention 3, called as its attention backend calls it."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from kvgrove.bench.workload import FP8, Attend, Workload
from kvgrove.workloads.batches import Batch

_SPLITS = (0, 32)  # what vLLM passes eagerly, where FA3 chooses, and in CUDA graphs


def fa3_variants(batch: Batch, workload: Workload, q: Tensor) -> dict[str, Attend]:
    """Each way that vLLM runs it, already scheduled; or none, if it cannot run here."""
    if not can_run(workload):
        return {}
    module = import_module("vllm.vllm_flash_attn")
    return {f"FA3, num_splits={n}": _schedule(module, n, batch, workload, q) for n in _SPLITS}


def can_run(workload: Workload) -> bool:
    return (
        workload.device.type == "cuda"
        and torch.cuda.get_device_capability(workload.device)[0] == 9
        and getattr(find_spec("vllm"), "origin", None) is not None  # a mere folder has none
        and workload.dtype in ((torch.bfloat16,) if workload.fp8 else (torch.bfloat16, torch.half))
        and workload.heads.head_dim in (64, 96, 128, 192, 256)
    )


def _schedule(fa3: ModuleType, splits: int, batch: Batch, workload: Workload, q: Tensor) -> Attend:
    """With an FP8 cache it takes FP8 queries. vLLM rounds them beforehand, so that is not timed."""
    heads, counts, rows = workload.heads, workload.query_lens(batch), len(batch.lengths)
    put = partial(torch.tensor, dtype=torch.int32, device=workload.device)
    lengths, q = put(batch.lengths), q.to(FP8 if workload.fp8 else q.dtype)
    common = {
        "cu_seqlens_q": put(np.append(0, counts.cumsum())),
        "max_seqlen_q": int(counts.max()),
        "max_seqlen_k": int(batch.lengths.max()),
        "causal": True,
        "num_splits": splits,
    }
    schedule = fa3.get_scheduler_metadata(
        batch_size=rows,
        num_heads_q=heads.q_heads,
        num_heads_kv=heads.kv_heads,
        headdim=heads.head_dim,
        cache_seqlens=lengths,
        qkv_dtype=q.dtype,
        page_size=heads.block_size,
        **common,
    )
    one = torch.ones(1, 1, device=q.device).expand(rows, heads.kv_heads) if workload.fp8 else None
    attend = partial(
        fa3.flash_attn_varlen_func,
        q,
        seqused_k=lengths,
        block_table=put(batch.table),
        scheduler_metadata=schedule,
        fa_version=3,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), one),
        **common,
    )
    return lambda _, k_cache, v_cache: attend(k_cache, v_cache)
