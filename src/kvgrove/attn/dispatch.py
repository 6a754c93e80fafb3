"""Takes a call to its backend: directly, or through a registered op under torch.compile."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from kvgrove.attn.backends import BACKENDS, reference
from kvgrove.attn.backends.base import AttentionArgs, Launch, State
from kvgrove.attn.backends.triton import backend as triton
from kvgrove.attn.checks import check_args, check_out_is_apart
from kvgrove.attn.plan.plan import Plan, PlanData, unwrap
from kvgrove.cache.fp8 import join_scale, split_scale
from kvgrove.runtime.autograd import needs_grad, refuse_backward
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import FLOAT_DTYPES, byte_span, check_tensor
from kvgrove.runtime.compiled import writing
from kvgrove.runtime.replay import signature

_PLAIN = (float, int, type(None))


class Prepared(NamedTuple):
    """What the first layer leaves in the plan for later ones."""

    launch: Launch
    out_shape: tuple[int, int, int]
    like_q: bool  # whether a new output has q's shape and strides, and so is quicker to make
    requires_grad: bool
    # For each cache, the distances from it at which `out` may overlap it.
    near_k: range = range(0)
    near_v: range = range(0)


def attend(args: AttentionArgs, plan: Plan) -> Tensor | State:
    return (_call_op if is_compiling() else _run)(args, unwrap(plan))


def _run(args: AttentionArgs, plan: PlanData, lse: Tensor | None = None) -> Tensor | State:
    """The route of every layer. Only the first with each signature is checked and prepared."""
    given, (key, _) = args, signature(args)
    if (prepared := plan.launches.find(key)) is None:
        args = check_args(given, plan)
        prepared = _prepare(args, plan, any(getattr(each, "requires_grad", 0) for each in given))
        if _can_replay(given, args):
            plan.launches.keep(key, prepared)

    launch, shape, like_q, requires_grad, near_k, near_v = prepared
    if (out := args.out) is None:
        out = torch.empty_like(args.q) if like_q else args.q.new_empty(shape)
    else:
        at, v = out.data_ptr(), args.v if args.k_pe is None else args.k_pe
        if at - args.k.data_ptr() in near_k or (near_v and at - v.data_ptr() in near_v):
            check_out_is_apart(out, args)
        increment_version(out)  # for a backward pass that needs what it held
    if args.return_lse and lse is None:
        lse = out.new_empty(shape[:2], dtype=torch.float32)
    launch(args, plan, out, lse)
    if requires_grad:
        _refuse_backward(given, out, lse)
    return out if lse is None else (out, lse)


def _prepare(args: AttentionArgs, plan: PlanData, requires_grad: bool) -> Prepared:
    backend = next(each for each in BACKENDS if each.supports(args, plan))
    shape = (args.q.shape[0], args.q.shape[1], args.v_dim)
    launch: Launch = backend.prepare(args, plan) if shape[0] else lambda *_: None
    if args.out is None:
        like_q = args.q.shape == shape and args.q.stride() == args.out_strides
        return Prepared(launch, shape, like_q, requires_grad)
    before = byte_span(args.out)
    near = [range(1 - before, byte_span(cache)) for cache in args.caches]
    return Prepared(launch, shape, False, requires_grad, *near)


def _can_replay(given: AttentionArgs, checked: AttentionArgs) -> bool:
    """Whether the checks replaced no tensor, and read no value that a signature leaves out."""
    return (
        checked.q is given.q
        and checked.q_pe is given.q_pe
        and checked.sinks is given.sinks
        and all(isinstance(each, _PLAIN) for each in (given.scale, given.softcap))
        and all(
            isinstance(each, _PLAIN) or (isinstance(each, Tensor) and each.is_cuda)
            for each in (given.k_scale, given.v_scale)
        )
    )


def _refuse_backward(args: AttentionArgs, out: Tensor, lse: Tensor | None) -> None:
    op = "mla_attention" if args.mla else "attention"
    refuse_backward(op, args, [out] if lse is None else [out, lse])


def _call_op(args: AttentionArgs, plan: PlanData) -> Tensor | State:
    """An op takes no records, so this flattens both. The checks are made when the op runs."""
    q, out = args.q, args.out
    if out is None:
        out = q.new_empty(*q.shape[:2], args.v_dim)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if args.return_lse else None
    tensors = [q, args.q_pe, args.k, args.k_pe] if args.mla else [q, args.k, args.v]
    numbers = (args.scale, args.softcap, args.k_scale, args.v_scale)
    held, plain = zip(*map(split_scale, numbers), strict=True)
    with writing(out, lse):
        attention_op(tensors, plan.buffer, plan.numbers, args.sinks, list(held), *plain, out, lse)
    _refuse_backward(args, out, lse)
    return out if lse is None else (out, lse)


@torch.library.custom_op("kvgrove::attention", mutates_args=("out", "lse"))
def attention_op(
    tensors: list[Tensor],  # q and two caches, or MLA's two parts of each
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
    if mla := len(tensors) == 4:
        (q, q_pe, k, k_pe), v = tensors, None
    else:
        (q, k, v), q_pe, k_pe = tensors, None, None
    wanted = lse is not None
    numbers = {"scale": scale, "softcap": softcap, "k_scale": k_scale, "v_scale": v_scale}
    both: dict[str, Any] = dict(zip(numbers, map(join_scale, held, numbers.values()), strict=True))
    args = AttentionArgs(
        q, k, v, **both, sinks=sinks, out=out, return_lse=wanted, mla=mla, q_pe=q_pe, k_pe=k_pe
    )
    _run(args, PlanData.restore(plan_buffer, plan_numbers), lse)


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> State:
    states = (out_a, lse_a, out_b, lse_b)
    merged = merge_op(*[each.detach() for each in states]) if is_compiling() else _merge(*states)
    if needs_grad(*states):
        refuse_backward("merge_states", states, merged)
    return merged[0], merged[1]


def _merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> State:
    check_tensor("out_a", out_a, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    device = out_a.device
    check_tensor("out_b", out_b, out_a.shape, (out_a.dtype,), device)
    check_tensor("lse_a", lse_a, out_a.shape[:2], (torch.float32,), device)
    check_tensor("lse_b", lse_b, out_a.shape[:2], (torch.float32,), device)
    out, lse = _merged_like(out_a, lse_a)
    backend = triton if uses_triton(device) else reference
    backend.merge_states((out_a, lse_a), (out_b, lse_b), (out, lse))
    return out, lse


def _merged_like(out_a: Tensor, lse_a: Tensor, *_: Tensor) -> State:
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


merge_op = torch.library.custom_op("kvgrove::merge_states", _merge, mutates_args=())
merge_op.register_fake(_merged_like)
