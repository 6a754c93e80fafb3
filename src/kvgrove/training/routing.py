"""Sends a layer's attention to the tree in a packed pass, and leaves it alone in any other.

A module of transformers looks its attention function up in its config. So for the length of a call
that carries a context, hooks give the module a copy of its config that names ours.
"""

from copy import copy
from inspect import getfullargspec, unwrap
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kvgrove.models.mixers import route_mixers
from kvgrove.training.context import KEYWORD, TreeContext

_OWN = "kvgrove_own_config"


def route_layers(backbone: nn.Module, earlier: list[RemovableHandle]) -> list[RemovableHandle]:
    """Hooks for the modules that have none of the `earlier` ones."""
    from transformers import AttentionInterface, PreTrainedConfig

    AttentionInterface.register(TreeContext.attention_name, _attention)
    route_mixers(backbone)
    hooks, routed = [], {hook.id for hook in earlier}
    for module in (x for x in backbone.modules() if routed.isdisjoint(x._forward_pre_hooks)):
        has_config = isinstance(vars(module).get("config"), PreTrainedConfig)
        if has_config and getfullargspec(unwrap(type(module).forward)).varkw:
            hooks.append(module.register_forward_pre_hook(_enter, with_kwargs=True))
            hooks.append(module.register_forward_hook(_leave, always_call=True))
    return hooks


def is_routed(module: nn.Module) -> bool:
    return _enter in module._forward_pre_hooks.values()


def run_unhooked(backbone: Any, **inputs: Any) -> Any:
    """The backbone's forward pass without the hooks on it, one of which may be the caller."""
    try:
        _enter(backbone, (), inputs)
        return backbone.forward(**inputs)
    finally:
        _leave(backbone)


def _enter(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    _leave(module)  # which Ctrl-C would have skipped
    if (context := kwargs.get(KEYWORD)) is not None:
        module.config = _routed(module.config, context.attention_name)


def _routed(own: Any, name: str) -> Any:
    config = copy(own)
    vars(config).update({"_attn_implementation_internal": name, _OWN: own})
    if "text_config" in vars(own):  # by which a model that takes images makes its masks
        vars(config)["text_config"] = _routed(own.text_config, name)
    return config


def _leave(module: Any, *_: Any) -> None:
    if _OWN in vars(module.config):
        module.config = vars(module.config)[_OWN]


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, T, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    kvgrove_context: TreeContext,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if dropout or attention_mask is not None:
        raise ValueError(f"{type(module).__name__} has dropout or a mask that rows cannot share")
    if vars(module.config)[_OWN]._attn_implementation == "sdpa":
        softcap = None  # as on the model's own path
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    options = {"scale": scaling, "window": sliding_window, "softcap": softcap, "sinks": s_aux}
    return kvgrove_context.attend(q, k, v, **options)[None], None
