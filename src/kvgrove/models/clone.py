"""A second view of a model, which can be rewired while the first is left as it is."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from kvgrove.models.loading import require_transformers, unwrap
from kvgrove.models.patches import (
    HOOK_TABLES,
    closure_of,
    globals_read,
    home_of,
    hooks_in,
    is_framework,
)

# Wrappers that set a forward's precision or compile it. A clone calls what they wrap.
_SEEN_THROUGH = ("torch.amp.", "torch._dynamo.", "accelerate.utils.operations")
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


def clone(model: nn.Module, attention: str | None = None) -> Any:
    """A copy of the modules and configs, in eval mode, that shares the weights and the hooks.

    `attention` names the attention function of the copy.
    """
    config_class = require_transformers().PreTrainedConfig
    copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in model.modules()}
    modal = [model, unwrap(model), *filter(_goes_by_mode, model.modules())]
    for module in model.modules():
        fields = vars(copies[id(module)])
        for name, value in vars(module).items():
            if name in HOOK_TABLES:
                fields[name] = OrderedDict()
                for key, hook in hooks_in(value).items():
                    others = [] if is_framework(home_of(hook)) else modal
                    fields[name][key] = partial(_call_hook, hook, module, others)
            elif isinstance(value, config_class):
                fields[name] = deepcopy(value, copies)
            else:
                fields[name] = _rebind(value, copies)
        fields.update(training=False, _compiled_call_impl=None, _buffers=dict(module._buffers))
        if "_orig_mod" in module._modules:  # what torch.compile made of a module
            fields["forward"] = fields["_modules"]["_orig_mod"]

    config = unwrap(copies[id(model)]).config
    for each in (config, config.get_text_config()):
        for name in _EXTRA_OUTPUTS:
            if getattr(each, name, False):
                setattr(each, name, False)
    if attention is not None:
        kinds = type(config), type(config.get_text_config())
        for each in [*copies.values()]:  # peft gives the layers that it copies their own configs
            if isinstance(each, kinds):
                each._attn_implementation = attention
    return copies[id(model)]


def _goes_by_mode(module: nn.Module) -> bool:
    kinds = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase
    return isinstance(module, kinds) or not is_framework(home_of(type(module).forward))


def _call_hook(
    hook: Callable[..., Any], module: nn.Module, modal: list[nn.Module], copied: Any, *args: Any
) -> Any:
    """A hook is given its own module. What it sets there, the copy gets.

    Meanwhile that module is in eval mode, as are the `modal` ones, which the hook may call.
    """
    training = [vars(each) for each in (module, *modal) if each.training]
    try:
        for fields in training:
            fields["training"] = False
        before = dict(vars(module))
        result = hook(module, *args)
        vars(copied).update((k, v) for k, v in vars(module).items() if before.get(k) is not v)
    finally:
        for fields in training:
            fields["training"] = True
    return result


def _rebind(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, or if it leads to modules that are in `copies`, a copy that leads to theirs.

    A wrapped `forward` has the old one in its closure, its globals or its attributes. That one is
    bound to the caller's module, and would leave the clone out.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor | nn.Module | type | ModuleType | str | int | float | None):
        return value
    copies[id(value)] = value  # ends a cycle
    copies[id(value)] = rebound = _rebound(value, copies)
    return rebound


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, MethodType):
        function, owner = _rebind(value.__func__, copies), _rebind(value.__self__, copies)
        same = function is value.__func__ and owner is value.__self__
        return value if same else MethodType(function, owner)
    if isinstance(value, partial):
        parts = (value.func, value.args, value.keywords)
        function, args, keywords = rebound = [_rebind(part, copies) for part in parts]
        same = all(new is old for new, old in zip(rebound, parts, strict=True))
        return value if same else partial(function, *args, **keywords)
    if type(value) in (list, tuple):
        changes = _changes(dict(enumerate(value)), copies)
        return type(value)(changes.get(*pair) for pair in enumerate(value)) if changes else value
    if isinstance(value, dict):
        return value | changes if (changes := _changes(value, copies)) else value

    is_function = isinstance(value, FunctionType)
    home = value.__globals__.get("__name__", "") if is_function else type(value).__module__
    if home.startswith(_SEEN_THROUGH) and hasattr(value, "__wrapped__"):
        return _rebind(value.__wrapped__, copies)
    if is_function:
        return _rebound_function(value, copies)
    if changes := _changes(getattr(value, "__dict__", {}), copies):
        value = copy(value)
        vars(value).update(changes)
    return value


def _rebound_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    captured, named = (
        _changes(variables, copies, only_callables=False)
        for variables in (closure_of(function), globals_read(function))
    )
    defaults = _rebind(function.__defaults__, copies)
    keywords = _rebind(function.__kwdefaults__, copies)
    same = defaults is function.__defaults__ and keywords is function.__kwdefaults__
    if same and not captured and not named:
        return function
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(captured[name]) if name in captured else cell for name, cell in cells)
    namespace = function.__globals__ | named if named else function.__globals__
    rebound = FunctionType(code, namespace, None, defaults, closure)
    rebound.__kwdefaults__ = keywords
    update_wrapper(rebound, function)
    return rebound


def _changes(
    members: Mapping[Any, Any], copies: dict[int, Any], only_callables: bool = True
) -> dict[Any, Any]:
    """The members that rebinding replaces. Data is not searched beyond its first level."""
    return {
        key: rebound
        for key, member in members.items()
        if (callable(member) or not only_callables)
        and (rebound := _rebind(member, copies)) is not member
    }
