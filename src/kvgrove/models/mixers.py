"""Hands a mixer's short convolution and its gated delta rule to the forward pass's context.

Mixers have no registry, as attention has. They call functions of their own modelling file, with the
forward pass's extra keywords. So those functions are wrapped, and a call that has no context among
its keywords goes straight through.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

from torch import Tensor, nn


class MixerContext(Protocol):
    """For T packed tokens. Only the context knows which of them come before which."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A causal convolution of each channel, [T, channels] -> [T, channels].

        `weight` is [channels, width], and its last column meets the token itself.
        """

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """The outputs of `recurrence.gated_delta_rule`, whose arguments these are."""


def route_mixers(model: nn.Module) -> None:
    """From now on, the model's mixers call the `kvgrove_context` of a forward pass that has one."""
    homes = {kind.__module__ for each in model.modules() for kind in type(each).__mro__}
    for home in homes:
        namespace = vars(sys.modules[home]) if home.startswith("transformers.models.") else {}
        for name, ours in _ROUTES.items():
            if name in namespace and not hasattr(namespace[name], "kvgrove_route"):
                namespace[name] = _routed(namespace[name], ours)


def _routed(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs, updated=())  # it may be a module, whose attributes are no function's
    def route(*args: Any, kvgrove_context: MixerContext | None = None, **options: Any) -> Any:
        if kvgrove_context is None:
            return theirs(*args, **options)
        return ours(kvgrove_context, *args, **options)

    vars(route)["kvgrove_route"] = True
    return route


def _convolve(
    context: MixerContext,
    hidden_states: Tensor,  # [1, channels, T]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    from transformers.activations import ACT2FN

    if dilation != 1:
        raise ValueError("its convolution is dilated")
    out = context.convolve(hidden_states[0].T, weight, bias)
    if activation is not None:
        out = ACT2FN[activation](out)
    return out.T[None]


def _delta_rule(
    context: MixerContext,
    query: Tensor,  # [1, T, heads, dim], as are key and value
    key: Tensor,
    value: Tensor,
    g: Tensor,  # [1, T, heads], as is beta
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if initial_state is not None:
        raise ValueError("its delta rule starts from a state of its own")
    if not use_qk_l2norm_in_kernel:
        raise ValueError("its delta rule does not normalise its queries and keys")
    return context.delta_rule(query[0], key[0], value[0], g[0], beta[0])[None], None


_ROUTES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
}
