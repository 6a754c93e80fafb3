"""Times training on groups of samples: finding the tree, attention, and a model's whole pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from kvgrove.bench.measure import Bench, require_same
from kvgrove.blocks.arrays import Ids
from kvgrove.runtime.backend import CPU
from kvgrove.runtime.memory import free_bytes
from kvgrove.runtime.timing import wall_time
from kvgrove.training.sharing import share_prefixes
from kvgrove.tree.attention import tree_attention
from kvgrove.tree.layout import ENDS
from kvgrove.tree.packing import PrefixTree, pack_tree

Figures = dict[str, dict[str, float]]  # by contender

_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128  # of attention alone: Llama-3.1-8B's
_ULPS = {"attention": 8, "pass": 32}  # allowed, as a share of the largest value


@dataclass(frozen=True)
class Groups:
    """Prompts, each with its samples."""

    prompts: int
    prompt_tokens: int
    samples: int
    sample_tokens: int

    def __str__(self) -> str:
        samples = f"{self.samples} x {self.sample_tokens:,}"
        return f"{self.prompts} x ({self.prompt_tokens:,} + {samples}) tokens"

    def draw(self, vocab_size: int, seed: int) -> Ids:
        """[rows, length]. They share their prompts, and nothing by chance."""
        random, count = np.random.default_rng(seed), self.prompts * self.samples
        prompts = random.integers(vocab_size, size=(self.prompts, self.prompt_tokens))
        samples = random.integers(vocab_size, size=(count, self.sample_tokens))
        prompts[:, :1], samples[:, 0] = np.arange(self.prompts)[:, None], np.arange(count)
        return np.hstack([prompts.repeat(self.samples, 0), samples])


WORKLOADS = {  # each packs into 32,768 tokens
    "long-prompt": Groups(4, 4096, 16, 256),
    "agents": Groups(1, 16_384, 16, 1024),
    "code": Groups(4, 2048, 8, 768),
    "math": Groups(2, 256, 8, 2016),
    "unshared": Groups(4, 0, 1, 8192),
}
TOYS = {
    name: Groups(each.prompts, each.prompt_tokens // 64, each.samples, -(-each.sample_tokens // 64))
    for name, each in WORKLOADS.items()
}


def time_packing(rows: Ids, repeats: int) -> Figures:
    return {"kvgrove": {"ms": wall_time(CPU, partial(pack_tree, rows), 1, repeats) / 1e3}}


def time_attention(rows: Ids, bench: Bench, repeats: int) -> Figures:
    """Forward and backward, beside each row whole and, on a GPU, FlexAttention on the tree."""
    tree = pack_tree(rows, bench.device)
    heads = _HEADS, _KV_HEADS, _KV_HEADS, _HEADS
    packed = [bench.randn(len(tree), count, _HEAD_DIM) for count in heads]  # q, k, v and d_out
    whole = torch.stack(tree.indices)
    calls = {
        "kvgrove": _with_backward(partial(tree_attention, tree=tree), packed),
        "repeated": _with_backward(_causal, [each[whole] for each in packed]),
    }
    tolerance, ours = _ULPS["attention"] * _ulp(bench), calls["kvgrove"]()
    for got, expected in zip(ours[:2], calls["repeated"](), strict=False):  # the output and dq
        require_same("tree_attention", got[whole], expected, tolerance)
    if bench.device.type == "cuda":  # FlexAttention has no backward pass on the CPU
        calls["flex"] = _with_backward(_flex(tree), packed)
        for got, expected in zip(ours, calls["flex"](), strict=True):
            require_same("tree_attention", got, expected, tolerance)
    return {
        name: {"ms": wall_time(bench.device, call, 1, repeats) / 1e3}
        for name, call in calls.items()
    }


def time_pass(model: Any, rows: Ids, bench: Bench, repeats: int) -> Figures:
    """The layers' forward and backward, with gradient checkpointing, no head and no optimizer.

    Unpatched, rows that do not fit in memory together accumulate their gradients in micro-batches.
    """
    backbone, ids = model.base_model.train(), torch.from_numpy(rows).to(bench.device)
    backbone.gradient_checkpointing_enable({"use_reentrant": False})
    d_states = bench.randn(backbone.config.hidden_size)
    first = backbone.layers[0]  # whose gradient has passed through all the others
    values = (
        first.self_attn.v_proj if hasattr(first, "self_attn") else first.linear_attn.in_proj_qkv
    )

    def run(*batches: Tensor) -> None:
        backbone.zero_grad(set_to_none=False)
        for batch in batches:
            d_out = d_states.expand(*batch.shape, -1)
            backbone(batch, use_cache=False).last_hidden_state.backward(d_out)

    def gradient(*batches: Tensor) -> Tensor:
        run(*batches)
        found: Tensor = values.weight.grad.clone()
        return found

    batches = ids.chunk(_micro_batches(partial(run, ids[:1]), len(ids), bench.device))
    expected = gradient(*batches)
    unpatched = _time_and_memory(partial(run, *batches), bench.device, repeats)
    with share_prefixes(backbone):
        require_same("share_prefixes", gradient(ids), expected, _ULPS["pass"] * _ulp(bench))
        ours = _time_and_memory(partial(run, ids), bench.device, repeats)
    return {"kvgrove": ours, "unpatched": unpatched | {"micro_batches": len(batches)}}


def _micro_batches(run_one_row: Callable[[], None], rows: int, device: torch.device) -> int:
    """One if all rows fit, or else so many that each takes about half of the free memory."""
    if device.type != "cuda":
        return 1
    run_one_row()  # which allocates the gradients
    needed = rows * _time_and_memory(run_one_row, device, 1)["peak_gib"] * 2**30
    share = needed / free_bytes(device)
    return 1 if share < 0.9 else math.ceil(2 * share)


def _time_and_memory(
    run: Callable[[], None], device: torch.device, repeats: int
) -> dict[str, float]:
    """The memory is the peak beyond weights and gradients."""
    if device.type != "cuda":
        return {"ms": wall_time(device, run, 1, repeats) / 1e3}
    torch.cuda.reset_peak_memory_stats(device)
    held, took = torch.cuda.memory_allocated(device), wall_time(device, run, 1, repeats)
    return {"ms": took / 1e3, "peak_gib": (torch.cuda.max_memory_allocated(device) - held) / 2**30}


def _ulp(bench: Bench) -> float:
    """Long sums in float32 lose more than their last bit."""
    return max(torch.finfo(bench.dtype).eps / 2, 1e-5)


def _with_backward(
    attend: Callable[..., Tensor], tensors: list[Tensor]
) -> Callable[[], list[Tensor]]:
    inputs = [each.detach().requires_grad_() for each in tensors[:3]]

    def call() -> list[Tensor]:
        out = attend(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]

    return call


def _causal(*inputs: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in inputs)
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _flex(tree: PrefixTree) -> Callable[..., Tensor]:
    """Making its mask is not timed."""
    ends, size = tree.links[ENDS].clone(), len(tree)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    mask = torch.compile(create_block_mask)(sees, None, None, size, size, ends.device)
    compiled: Any = torch.compile(flex_attention, dynamic=False)

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (each.transpose(0, 1)[None] for each in inputs)
        out: Tensor = compiled(q, k, v, block_mask=mask, enable_gqa=True)
        return out[0].transpose(0, 1)

    return attend
