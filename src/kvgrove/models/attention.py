"""The attention function that a clone calls in place of its own.

The model sees one long row of packed tokens, with no cache and no mask. The context, an extra
keyword that the model hands down to each layer, knows which tokens belong together.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kvgrove.models.clone import clone
from kvgrove.models.patches import is_stock

_NAME = "kvgrove"


class Context(Protocol):
    def attend(
        self, module: nn.Module, q: tuple[Tensor, ...], k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        """Attention for one layer, with every tensor [tokens, heads, dim].

        `q` holds the queries. In a latent layer it holds their latent and their rotary part, `k` is
        the latent, and `v` the keys' rotary part. `options` are `scale`, `softcap` and `sinks`.
        """


def packed_clone(model: nn.Module) -> Any:
    """A clone of `model` whose forward pass takes a `Context` as `kvgrove_context`."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attention_hook)
    packed = clone(model, _NAME)
    keep_latents(packed)
    return packed


def keep_latents(model: nn.Module) -> None:
    """Stop latent attention from expanding its keys and values, where a matrix alone does that."""
    for module in model.modules():
        expansion = getattr(module, "kv_b_proj", None)
        is_matrix = type(expansion) is nn.Linear and expansion.bias is None and is_stock(expansion)
        if is_matrix and hasattr(type(module), "expand_kv"):
            vars(module).setdefault("expand_kv", _as_they_are)


def is_latent(module: nn.Module) -> bool:
    return vars(module).get("expand_kv") is _as_they_are


def _as_they_are(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rotary


def _attention_hook(
    module: Any,
    query: Tensor,  # [1, heads, T, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    kvgrove_context: Context,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if not is_latent(module):
        return kvgrove_context.attend(module, (q,), k, v, **options)[None], None

    # The expansion is linear, so its key half moves onto the query and its value half to the end.
    expansion = module.kv_b_proj.weight.view(q.shape[1], -1, k.shape[2])
    plain = q.shape[2] - v.shape[2]
    q_latent = torch.einsum("thd,hdl->thl", q[..., :plain], expansion[:, :plain])
    mixed = kvgrove_context.attend(module, (q_latent, q[..., plain:]), k, v, **options)
    return torch.einsum("thl,hdl->thd", mixed, expansion[:, plain:])[None], None
