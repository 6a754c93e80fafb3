"""Tells whether a model would compute anything differently from before.

Nothing announces a change: fused optimizers and writes through `.data` leave a tensor's version as
it was, and a hook can read any variable. So a snapshot walks all that the model can reach, through
modules, configs, classes, hooks and their closures, and sums every tensor's bytes.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Set
from contextvars import ContextVar
from enum import Enum
from functools import partial
from numbers import Number
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from kvgrove.models.checksum import start_checksums
from kvgrove.models.loading import require_transformers
from kvgrove.models.patches import (
    HOOK_TABLES,
    closure_of,
    global_hooks,
    globals_read,
    hooks_in,
    is_library,
)

Members = Iterable[tuple[object, object]]
Path = tuple[Any, ...]  # the owner's path, and a name

_MAX_VALUES = 2**18  # a model that reaches more, say through a trainer, always counts as changed
_PLAIN = {type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device, torch.Size}
# What a module or a config holds that a clone's logits do not depend on, or that is read apart.
_IGNORED = {
    *vars(nn.Module()),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_compiled_call_impl"),
    *("generation_config", "use_cache", "rope_deltas", "_output_capturing_hooks_installed"),
}


class Snapshot:
    """`weights` holds the parameters' checksums, and `structure` all else.

    It keeps no tensor alive. Paths in `skipped` are left out, with all that lies below them.
    """

    def __init__(self, model: nn.Module, skipped: Set[Path] = frozenset()) -> None:
        self.skipped = skipped
        self.structure: list[tuple[Path, object, dict[object, object]]] = []  # see `_walk`
        modules = _modules_in(model)
        parameters: list[Any] = [p for each in modules.values() for p in each._parameters.values()]
        weights = start_checksums([each for each in parameters if _has_memory(each)])
        others = self._walk(modules, {id(each) for each in parameters})  # while the GPU sums
        sums = start_checksums([tensor for _, tensor in others])()
        self.structure += [(path, each, {}) for (path, _), each in zip(others, sums, strict=True)]
        self.weights = weights()

    def differences(self, other: "Snapshot") -> set[Path]:
        ours, theirs = self._by_path(), other._by_path()
        return {path for path in ours | theirs if ours.get(path) != theirs.get(path)}

    def _by_path(self) -> dict[Path, list[object]]:
        values = defaultdict(list)
        for path, own, plain in self.structure:
            values[path].append(own)
            for name, value in plain.items():
                values[path, name].append(value)
        return values

    def _walk(self, modules: dict[int, nn.Module], summed: set[int]) -> list[tuple[Path, Tensor]]:
        """List each value's path, what it is, and its plain members. Returns tensors to be summed.

        It runs in every call over thousands of modules, so those take the shortest way.
        """
        structure, skipped = self.structure, self.skipped
        tensors: list[tuple[Path, Tensor]] = []
        members: Members
        config_class = require_transformers().PreTrainedConfig
        seen: dict[int, Path] = {key: (index,) for index, key in enumerate(modules)}
        classes = dict.fromkeys(map(type, modules.values()))
        queue: list[tuple[Path, Any]] = [*zip(seen.values(), modules.values(), strict=True)]
        queue += [(("classes",), [*classes]), (("hooks",), global_hooks())]
        for path, value in queue:  # it grows meanwhile, and holds each value so that ids are unique
            own: object = type(value)
            if (first := seen.setdefault(id(value), path)) is not path:
                own, members = first, ()
            elif isinstance(value, nn.Module):
                own, members = _take_apart_module(value, seen)
            elif own is dict:
                members = value.items()
            elif isinstance(value, config_class):
                members = [pair for pair in vars(value).items() if pair[0] not in _IGNORED]
            elif _has_memory(value):
                own = (own, value.data_ptr(), value.dtype, value.shape, value.stride())
                members = () if type(value) in (Tensor, nn.Parameter) else vars(value).items()
                tensors += () if id(value) in summed else [(path, value)]
            else:
                own, members = _take_apart(value)
            plain: dict[object, object] = {}
            for name, member in members:
                if skipped and (path, name) in skipped:
                    continue
                if type(member) in _PLAIN:
                    plain[name] = member
                else:
                    queue.append(((path, name), member))
            structure.append((path, own, plain))
            if len(queue) > _MAX_VALUES:
                structure[:] = [(("too large",), object(), {})]
                return []
        return tensors


def _modules_in(model: nn.Module) -> dict[int, nn.Module]:
    """By their ids. `modules()` takes several times as long."""
    found, queue = {}, [model]
    for module in queue:
        if id(module) not in found:
            found[id(module)] = module
            queue += [child for child in module._modules.values() if child is not None]
    return found


def _has_memory(value: Any) -> bool:
    """Quantized tensors, among others, are wrappers, and their attributes have the memory."""
    if not isinstance(value, Tensor) or hasattr(value, "__tensor_flatten__"):
        return False
    return value.layout is torch.strided


def _take_apart_module(module: nn.Module, seen: dict[int, Path]) -> tuple[object, Members]:
    fields = vars(module)
    members = [(name, fields[name]) for name in fields.keys() - _IGNORED]
    members += fields["_parameters"].items()
    members += fields["_buffers"].items()
    children = []
    for name, child in fields["_modules"].items():
        children.append((name, place := seen.get(id(child))))
        if place is None:  # of a module outside the model, such as a hook's
            members.append((name, child))
    for name in HOOK_TABLES:
        if fields[name] and (hooks := hooks_in(fields[name])):
            members.append((name, [*hooks.values()]))
    return (type(module), children), members


def _take_apart(value: Any) -> tuple[object, Members]:
    """What to compare of the value itself, and the members to visit."""
    match value:
        case dict():
            return None, value.items()
        case list() | tuple() | set() | frozenset() | deque():
            too_long = len(value) > _MAX_VALUES
            return (object(), ()) if too_long else (len(value), enumerate(value))
        case Number() | Enum() | np.generic() | str():
            return value, ()
        case np.ndarray():
            return (value.shape, value.dtype, hash(value.tobytes())), ()
        case FunctionType():
            defaults = {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
            variables = globals_read(value) | closure_of(value)
            return value.__code__, (
                defaults | {"attributes": vars(value), "variables": variables}
            ).items()
        case MethodType():
            return None, [("function", value.__func__), ("self", value.__self__)]
        case BuiltinMethodType():
            return value.__name__, [("self", value.__self__)]
        case partial():
            return None, enumerate((value.func, value.args, value.keywords))
        case ref():
            return None, [("target", value())]
        case ContextVar():
            return None, [("value", value.get(None))]
        case type():
            home = sys.modules.get(value.__module__)
            functions, members = _code_in(vars(value), is_library(vars(home) if home else {}))
            related = [("bases", value.__bases__), ("home", home if _is_modelling(home) else None)]
            return (value, functions), [*members, *related]
        case ModuleType():
            return _code_in(vars(value), is_library(vars(value)))
        case Tensor() if not hasattr(value, "__tensor_flatten__"):
            return object(), ()
    try:
        state = object.__getstate__(value)  # its __dict__ and its slots
    except TypeError:
        state = getattr(value, "__dict__", None)
    return None if state else id(value), [("__class__", type(value)), ("state", state)]


def _is_modelling(home: ModuleType | None) -> bool:
    """Patches such as Liger's replace the functions of transformers' modelling files."""
    return home is not None and ".modeling_" in home.__name__


def _code_in(namespace: Any, installed: bool) -> tuple[object, Members]:
    """Of a library's class or module, only a function that the caller has put there is entered."""
    functions = {name: f for name, f in namespace.items() if type(f) is FunctionType}
    if installed:
        members = [(name, f) for name, f in functions.items() if not is_library(f.__globals__)]
    else:
        members = [(k, v) for k, v in namespace.items() if k in functions or k[:2] != "__"]
    return functions, members
