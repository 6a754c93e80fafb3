"""A second view of a model, which can be rewired while the first is left as it is."""

from copy import deepcopy
from types import MethodType
from typing import Any

from torch import nn


def clone(model: nn.Module, attention: str | None = None) -> Any:
    """A copy of the modules and configs, in eval mode, that shares the model's weights.

    It shares the very tables that hold them, so it also follows a weight that is replaced.
    `attention` names the attention function of the copy.
    """
    configs: dict[int, Any] = {}

    def copy(module: nn.Module) -> nn.Module:
        module = module._modules.get("_orig_mod") or module  # what torch.compile wrapped
        twin = object.__new__(type(module))
        children = {name: m if m is None else copy(m) for name, m in module._modules.items()}
        fields = vars(twin)
        fields.update(vars(module), _modules=children, training=False, _compiled_call_impl=None)
        if "forward" in fields:
            fields["forward"] = _forward_of(module, twin)
        if "config" in fields:
            fields["config"] = deepcopy(fields["config"], configs)
        return twin

    twin: Any = copy(model)
    if attention is not None:
        twin.config._attn_implementation = attention
    return twin


def _forward_of(module: nn.Module, twin: nn.Module) -> Any:
    """A patched `forward`, moved to the twin, without Accelerate's autocast or torch.compile."""
    forward = vars(module).get("_original_forward", module.forward)
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    is_bound = isinstance(forward, MethodType) and forward.__self__ is module
    return MethodType(forward.__func__, twin) if is_bound else forward
