"""The M-RoPE benchmark: the kernel beside its PyTorch reference, at real models' head counts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.bench.measure import Bench, require_same
from kvgrove.bench.report import Row
from kvgrove.compat.vllm import get_config
from kvgrove.rope.config import rope_from_config
from kvgrove.rope.module import RotaryEmbedding
from kvgrove.runtime.timing import Call

DEFAULT_SWEEP = {
    "Qwen/Qwen2-VL-2B-Instruct": (1,),
    "Qwen/Qwen2-VL-7B-Instruct": (1,),
    "Qwen/Qwen2-VL-72B-Instruct": (2, 4, 8),
    "Qwen/Qwen2.5-VL-3B-Instruct": (1, 2, 4, 8),
    "Qwen/Qwen2.5-VL-7B-Instruct": (1, 2, 4, 8),
    "Qwen/Qwen2.5-VL-72B-Instruct": (2, 4, 8),
}
_STATISTICS = ("mean", "median", "p99", "min", "max")
CSV_COLUMNS = (
    *("model_name", "tp_size", "num_tokens", "num_heads", "num_kv_heads", "head_dim"),
    *("max_position", "rope_theta", "is_neox_style", "rope_scaling", "dtype"),
    *(f"{path}_{statistic}" for path in ("torch", "triton") for statistic in _STATISTICS),
    "speedup",
)


@dataclass(frozen=True)
class Shard:
    """The heads that one GPU holds under tensor parallelism."""

    model_name: str
    tp_size: int
    heads: int
    kv_heads: int
    config: Any
    rope: RotaryEmbedding

    @classmethod
    def of_model(cls, name: str, tp_sizes: Sequence[int], trust_remote_code: bool) -> list["Shard"]:
        config = get_config(name, trust_remote_code=trust_remote_code)
        length = config.max_position_embeddings
        rope = rope_from_config(config, layer_type="full_attention", max_model_len=length)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if max(tp_sizes) > heads:
            raise ValueError(
                f"--tp-size must be at most {name}'s {heads} heads, got {max(tp_sizes)}"
            )
        return [cls(name, tp, heads // tp, max(kv_heads // tp, 1), config, rope) for tp in tp_sizes]


def rounding_tolerance(dtype: torch.dtype) -> float:
    """Two roundings to `dtype`, or float32 arithmetic's own error."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def time_mrope(bench: Bench, shard: Shard, num_tokens: int, warmup: int, repeats: int) -> Row:
    """The `torch_` and `triton_` figures are seconds of wall time, for one call at a time."""
    rope, config = shard.rope, shard.config
    widths = shard.heads * rope.head_size, shard.kv_heads * rope.head_size

    def inputs() -> tuple[Tensor, Tensor, Tensor]:
        axes = (3,) if rope.mrope_section else ()
        positions = bench.randint(max(config.max_position_embeddings // 4, 1), *axes, num_tokens)
        return positions, bench.randn(num_tokens, widths[0]), bench.randn(num_tokens, widths[1])

    nbytes = num_tokens * sum(widths) * bench.dtype.itemsize
    sets = bench.copies(inputs, nbytes)
    for expected, got in zip(rope.forward_native(*sets[0]), rope(*sets[0]), strict=True):
        if expected is not None:
            require_same("the rotation", got, expected, rounding_tolerance(bench.dtype))

    row: dict[str, Any] = {
        "model_name": shard.model_name,
        "tp_size": shard.tp_size,
        "num_tokens": num_tokens,
        "num_heads": shard.heads,
        "num_kv_heads": shard.kv_heads,
        "head_dim": rope.head_size,
        "max_position": config.max_position_embeddings,
        "rope_theta": config.rope_theta,
        "is_neox_style": rope.is_neox_style,
        "rope_scaling": str(config.rope_scaling),
        "dtype": str(bench.dtype),
    }
    for path, forward in (("torch", rope.forward_native), ("triton", rope.forward_cuda)):
        took = _seconds(bench.device, partial(forward, *sets[0]), warmup + repeats)[warmup:]
        figures = fmean(took), median(took), float(np.percentile(took, 99)), min(took), max(took)
        row |= {f"{path}_{name}": x for name, x in zip(_STATISTICS, figures, strict=True)}
    row["speedup"] = row["torch_mean"] / row["triton_mean"]
    traffic = 2 * nbytes * rope.rotary_dim // rope.head_size
    return row | bench.measure([partial(rope.forward_cuda, *each) for each in sets], traffic)


def _seconds(device: torch.device, call: Call, count: int) -> list[float]:
    finish = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    finish(device)
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        finish(device)
        samples.append(time.perf_counter() - start)
    return samples
