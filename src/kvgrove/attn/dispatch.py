"""Runs an attention call on its backend: directly, or as a registered op under torch.compile.

A plan reaches an op as its two tensors. All checks are made inside, when the op runs.
"""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kvgrove.attn import repeats
from kvgrove.attn.args import Call, check_call, check_mla_operands, check_operands
from kvgrove.attn.plan.plan import Plan, PlanData, unwrap
from kvgrove.cache.fp8 import Scale, join_scale, split_scale
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor
from kvgrove.runtime.compiled import will_write


def attend(
    tensors: list[Tensor],  # q and two caches, or MLA's two parts of each
    plan: Plan,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    scales: tuple[Scale, Scale],
    out: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    q, data = tensors[0], unwrap(plan)
    if not torch.compiler.is_compiling():
        return _attend_eagerly(tensors, data, (scale, softcap, sinks, *scales, out), return_lse)

    if out is None:
        out = q.new_empty(*q.shape[:2], (tensors[2] if len(tensors) == 3 else q).shape[-1])
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    held, plain = zip(*map(split_scale, (scale, softcap, *scales)), strict=True)
    inputs, sinks = [each.detach() for each in tensors], None if sinks is None else sinks.detach()
    will_write(out, lse)
    attention_op(inputs, data.buffer, data.numbers, sinks, list(held), *plain, out, lse)
    return out if lse is None else (out, lse)


def _attend_eagerly(
    tensors: list[Tensor], plan: PlanData, options: tuple[Any, ...], return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    arguments = (*tensors, *options)
    key = repeats.describe(arguments, return_lse)
    if (known := plan.launches.get(key)) is not None:
        index = torch._C._cuda_getDevice()
        stream = torch._C._cuda_getCurrentRawStream(index)
        if index == plan.devices[0].index and stream == plan.stream:
            return known.run(arguments, plan.buffer.data_ptr(), stream, return_lse)

    operands = (check_operands if len(tensors) == 3 else check_mla_operands)(plan, *tensors)
    q, (scale, softcap, sinks, k_scale, v_scale, out) = operands.q, options
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    call = check_call(operands, scale, softcap, sinks, k_scale, v_scale, out, lse)
    made = _run(call, plan)
    as_given = call.sinks is sinks and (len(tensors) == 3 or call.q_pe is not None)
    if key and made and as_given and len(plan.launches) < repeats.MAX_REMEMBERED:
        plan.launches[key] = made
    return call.out if lse is None else (call.out, lse)


@torch.library.custom_op("kvgrove::attention", mutates_args=("out", "lse"))
def attention_op(
    tensors: list[Tensor],
    plan_buffer: Tensor,
    plan_numbers: Tensor,
    sinks: Tensor | None,
    held: list[Tensor | None],  # each of the next four that is a tensor
    scale: float | None,
    softcap: float | None,
    k_scale: float | None,
    v_scale: float | None,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    plan = PlanData.restore(plan_buffer, plan_numbers)
    operands = (check_operands if len(tensors) == 3 else check_mla_operands)(plan, *tensors)
    numbers: list[Any] = list(map(join_scale, held, (scale, softcap, k_scale, v_scale)))
    call = check_call(operands, numbers[0], numbers[1], sinks, numbers[2], numbers[3], out, lse)
    _run(call, plan)


def _run(call: Call, plan: PlanData) -> repeats.Repeat | None:
    """Returns how to make the same launches on other tensors, if these were used as they came."""
    q, q_pe, scale = call.q, call.q_pe, call.scale
    if not uses_triton(q.device):
        backend = "reference"
    elif not q.shape[0]:
        return None
    elif scale <= 0:  # the kernels scale a query's maximum after finding it
        sign, scale = (-1, -scale) if scale else (0, 1.0)
        q_pe = None if q_pe is None else q_pe * sign
        _run(call._replace(q=q * sign, q_pe=q_pe, scale=scale), plan)
        return None
    elif plan.spec.config.hopper and q.is_cuda and _backend("hopper.launch").suits(call, plan):
        backend = "hopper.launch"
    else:
        backend = "triton.launch"
    made: repeats.Repeat | None = _backend(backend).attend(call, plan)
    return made


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    check_tensor("out_a", out_a, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    device = out_a.device
    check_tensor("out_b", out_b, out_a.shape, (out_a.dtype,), device)
    check_tensor("lse_a", lse_a, out_a.shape[:2], (torch.float32,), device)
    check_tensor("lse_b", lse_b, out_a.shape[:2], (torch.float32,), device)
    out, lse = _merged_like(out_a, lse_a)
    _backend("triton.launch" if uses_triton(device) else "reference").merge(
        out_a, lse_a, out_b, lse_b, out, lse
    )
    return out, lse


def _merged_like(out_a: Tensor, lse_a: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


merge_op = torch.library.custom_op("kvgrove::merge_states", merge, mutates_args=())
merge_op.register_fake(_merged_like)


@functools.cache
def _backend(name: str) -> ModuleType:
    """Imported on first use, so that the reference works where Triton is not installed."""
    return import_module(f"kvgrove.attn.backends.{name}")
