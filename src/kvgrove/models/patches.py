"""The code that a caller has put on a model: hooks, and forwards set on an instance."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")

_FRAMEWORKS = {"torch", "transformers", "peft", "accelerate", "kvgrove", *sys.stdlib_module_names}


def hooks_in(table: dict[int, Callable[..., Any]]) -> dict[int, Callable[..., Any]]:
    """Without those of `share_prefixes`, and those with which transformers finds hidden states."""
    return {
        key: hook
        for key, hook in table.items()
        if _name(hook) != "output_capturing_hook"
        and not (getattr(hook, "__module__", None) or "").startswith("kvgrove.training.")
    }


def global_hooks() -> list[Callable[..., Any]]:
    tables = [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]
    return [hook for table in tables for hook in table.values()]


def registered_attention(model: Any) -> object:
    """The function that its config names. Eager attention is in its modelling file instead."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get(model.config.get_text_config()._attn_implementation)


def patches_on(module: nn.Module) -> list[Callable[..., Any]]:
    fields = vars(module)
    hooks = [hook for name in HOOK_TABLES for hook in hooks_in(fields[name]).values()]
    return [*hooks, *([fields["forward"]] if "forward" in fields else [])]


def is_stock(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward`, as torch or transformers wrote it, alone."""
    if patches_on(module) or global_hooks():
        return False
    forward: Any = type(module).forward
    while is_library(home := getattr(forward, "__globals__", {})):
        if not hasattr(forward, "__wrapped__"):  # transformers has decorators of its own
            return bool(home["__name__"].startswith(("torch.", "transformers.")))
        forward = forward.__wrapped__
    return False


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it runs only installed code, which keeps no hold on what it returns."""
    homes = (sys.modules.get(type(each).__module__) for each in module.modules())
    is_installed = all(home and is_library(vars(home)) for home in homes)
    return is_installed and not any(map(patches_on, module.modules()))


def added_code(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of its hooks and forwards that come from outside torch, transformers and peft."""
    modules = [*model.modules()]
    forwards = {type(module).forward for module in modules}
    patches = [patch for module in modules for patch in patches_on(module)]
    homes = map(home_of, [*forwards, *patches, *global_hooks()])
    return [home for home in homes if not is_framework(home)]


def describe_patches(model: nn.Module) -> list[str]:
    return [
        f"{_name(patch)} on {name or 'the model'}"
        for name, module in model.named_modules()
        for patch in patches_on(module)
    ]


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether the Python module with these globals is installed code, and not the caller's own."""
    return is_framework(namespace) or _is_installed(namespace)


def is_framework(namespace: dict[str, Any]) -> bool:
    """Whether it is of the few libraries that models are made of.

    `kernels` wraps functions of transformers, but is also a likely name for the caller's own.
    """
    package = namespace.get("__name__", "").partition(".")[0]
    return package in _FRAMEWORKS or (package == "kernels" and _is_installed(namespace))


def home_of(function: Any) -> dict[str, Any]:
    """The globals of its outermost layer that is no framework's, such as under `torch.no_grad`."""
    while isinstance(function, partial):
        function = function.func
    owner = sys.modules.get(type(function).__module__)
    home = getattr(function, "__globals__", None) or (vars(owner) if owner else {})
    inner = getattr(function, "__wrapped__", None)
    return home_of(inner) if inner and is_framework(home) else home


def globals_read(function: FunctionType) -> dict[str, Any]:
    """The globals that a function names. Of an installed one, only data; of a framework's, none."""
    namespace = function.__globals__
    if is_framework(namespace):
        return {}
    named = {name: namespace[name] for name in _names_in(function.__code__) if name in namespace}
    if is_library(namespace):
        return {k: v for k, v in named.items() if not (callable(v) or isinstance(v, ModuleType))}
    return named


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables that it has captured, of those that have a value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def _is_installed(namespace: dict[str, Any]) -> bool:
    return "-packages" in (namespace.get("__file__") or "")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
