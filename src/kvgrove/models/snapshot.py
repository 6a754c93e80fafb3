"""Tells whether a model would compute anything differently from before.

Nothing announces a change: fused optimizers and writes through `.data` leave a tensor's version as
it was, and a hook can read any variable. So a snapshot walks all that the model can reach, through
modules, configs, classes, hooks and their closures, and sums every tensor's bytes.
"""

from collections import deque
from collections.abc import Container, Iterable
from contextvars import ContextVar
from enum import Enum
from functools import partial
from numbers import Number
from sys import modules
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from kvgrove.models.checksum import checksums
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

_MAX_VALUES = 2**19  # a model that reaches more, say through a trainer, always counts as changed
_PLAIN = {type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device, torch.Size}
_TABLES = ("_parameters", "_buffers", "_modules")
# What a module or a config holds that a clone's logits do not depend on.
_IGNORED = {
    *vars(nn.Module()),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_compiled_call_impl"),
    *("generation_config", "use_cache", "rope_deltas", "_output_capturing_hooks_installed"),
}


class Snapshot:
    """`weights` holds the parameters' checksums, and `structure` all else, by its path.

    It keeps no tensor alive. Paths in `skipped` are left out, with all that lies below them.
    """

    def __init__(self, model: nn.Module, skipped: Container[str] = ()) -> None:
        self.skipped = skipped
        self.structure: dict[str, object] = {}
        tensors = self._walk({"model": model, "hooks": global_hooks()})
        parameters = [tensor for _, tensor in tensors if isinstance(tensor, nn.Parameter)]
        others = {path: tensor for path, tensor in tensors if not isinstance(tensor, nn.Parameter)}
        sums = checksums([*parameters, *others.values()])
        self.weights = sums[: len(parameters)]
        for path, checksum in zip(others, sums[len(parameters) :], strict=True):
            self.structure[path] = (self.structure[path], checksum)

    def differences(self, other: "Snapshot") -> set[str]:
        ours, theirs = self.structure, other.structure
        return {path for path in ours | theirs if ours.get(path, ...) != theirs.get(path, ...)}

    def _walk(self, roots: dict[str, object]) -> list[tuple[str, Tensor]]:
        """Fill in `structure`, and return the tensors that have memory."""
        structure, skipped, tensors = self.structure, self.skipped, []
        config_class = require_transformers().PreTrainedConfig
        seen: dict[int, tuple[str, object]] = {}  # the value is held so that its id stays its own
        queue = deque(roots.items())
        while queue:
            path, value = queue.popleft()
            if id(value) in seen:
                structure[path] = seen[id(value)][0]
                continue
            seen[id(value)] = path, value
            if isinstance(value, nn.Module | config_class):
                structure[path], members = None, _fields(value)
            elif isinstance(value, Tensor) and _has_memory(value):
                structure[path] = (value.data_ptr(), value.dtype, value.shape, value.stride())
                members = () if type(value) in (Tensor, nn.Parameter) else vars(value).items()
                tensors.append((path, value))
            else:
                structure[path], members = _take_apart(value)
            for name, member in members:
                if (below := f"{path}.{name}") in skipped:
                    continue
                if type(member) in _PLAIN:
                    structure[below] = member
                else:
                    queue.append((below, member))
            if len(structure) + len(queue) > _MAX_VALUES:
                self.structure = {"too large": object()}
                return []
        return tensors


def _has_memory(tensor: Tensor) -> bool:
    """Quantized tensors, among others, are wrappers, and their attributes have the memory."""
    return tensor.layout is torch.strided and not hasattr(tensor, "__tensor_flatten__")


def _fields(owner: Any) -> Members:
    """Of a module or a config."""
    fields = vars(owner)
    members = [(name, value) for name, value in fields.items() if name not in _IGNORED]
    members.append(("__class__", type(owner)))
    if isinstance(owner, nn.Module):
        for name in _TABLES:
            members += fields[name].items()
        members += [(n, [*hooks.values()]) for n in HOOK_TABLES if (hooks := hooks_in(fields[n]))]
    return members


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
            home = modules.get(value.__module__)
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
