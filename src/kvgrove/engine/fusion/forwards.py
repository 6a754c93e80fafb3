"""The fused forwards. Hidden states are [1, T, channels], and weights are read at each call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from kvgrove.engine.context import ForwardContext
from kvgrove.engine.fusion import ops
from kvgrove.rope.fused import rope_and_cache
from kvgrove.rope.module import RotaryEmbedding


class Norm(NamedTuple):
    module: Any
    eps: float
    offset: int = 0  # it scales by this plus its weight

    def scale(self) -> Any:
        return self.module.weight.float() + self.offset if self.offset else self.module.weight


def normalize(
    norm: Norm, hidden_states: Tensor, gate: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    x = hidden_states.contiguous()
    return ops.rms_norm(x, norm.module.weight, norm.eps, norm.offset, residual, gate)


def feed_forward(mlp: Any, swiglu: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    return mlp.down_proj(swiglu(x))


def run_block(
    block: Any,
    mixer: Any,
    norm: Norm,
    swiglu: Callable[[Tensor], Tensor],
    hidden_states: Tensor,
    *_: Any,
    kvgrove_context: ForwardContext,
    **__: Any,
) -> Tensor:
    """One residual is added by the norm, and the other by the last product."""
    mixed = mixer(block.input_layernorm(hidden_states), kvgrove_context=kvgrove_context)
    x: Tensor = mixed[0] if isinstance(mixed, tuple) else mixed
    inner = swiglu(normalize(norm, x, residual=hidden_states))
    x[0].addmm_(inner[0], block.mlp.down_proj.weight.T)
    return x


@dataclass
class Attention:
    """A module's own projections, around `rope_and_cache` and paged attention."""

    own: Any
    qkv: ops.Projections
    norms: list[Norm]  # of the heads of q and k, or none
    rope: RotaryEmbedding
    is_gated: bool

    def __call__(
        self, hidden_states: Tensor, *, kvgrove_context: ForwardContext, **_: Any
    ) -> tuple[Any, None]:
        own, (positions, layers, stored) = self.own, kvgrove_context[:3]
        k_cache, v_cache, slots, _writes, attend = next(layers)
        q, k, v = (x.view(x.shape[1], -1, own.head_dim) for x in self.qkv(hidden_states))
        if self.is_gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        norms: dict[str, Any] = {}
        if self.norms:
            norms = {"q_norm_weight": self.norms[0].scale(), "k_norm_weight": self.norms[1].scale()}
            norms["eps"] = self.norms[0].eps
        rope_and_cache(self.rope, positions, q, k, v, k_cache, v_cache, slots, stored, **norms)
        out = attend(q, k_cache, v_cache, scale=own.scaling)
        if self.is_gated:
            out *= gate.sigmoid()
        return own.o_proj(out.flatten(1)[None]), None


def delta_net(
    own: Any,
    inputs: ops.Projections,
    gates: ops.DeltaGates,
    hidden_states: Tensor,
    *,
    kvgrove_context: ForwardContext,
    **_: Any,
) -> Any:
    """A module's own projections, around the convolution and the delta rule on their states."""
    (qkv, gate), conv, tokens = inputs(hidden_states), own.conv1d, hidden_states.shape[1]
    qkv = kvgrove_context.convolve(qkv[0], conv.weight[:, 0], conv.bias, silu=True)
    q, k, v = qkv.split_with_sizes([own.key_dim, own.key_dim, own.value_dim], 1)
    q, k = (x.view(tokens, -1, own.head_k_dim) for x in (q, k))
    out = kvgrove_context.delta_rule(
        q, k, v.view(tokens, -1, own.head_v_dim), *gates(hidden_states)
    )
    out = own.norm(*(x.reshape(-1, own.head_v_dim) for x in (out, gate)))
    return own.out_proj(out.view(1, tokens, -1))
