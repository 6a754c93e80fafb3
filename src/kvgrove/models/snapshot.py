"""Tells whether a model would compute anything differently from before.

Nothing announces a change: fused optimizers and writes through `.data` leave a tensor's version as
it was, and a hook can read any variable. So a snapshot walks all that the model can reach, through
modules, configs, classes, hooks and their closures, and sums every tensor's bytes.
"""

import sys
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Set
from contextvars import ContextVar
from ctypes import Array, _SimpleCData
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import chain
from logging import Logger
from numbers import Number
from operator import is_, methodcaller
from threading import local
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, TypeGuard
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from kvgrove.models.checksum import start_checksums
from kvgrove.models.loading import require_transformers, unwrap
from kvgrove.models.patches import (
    HOOK_TABLES,
    closure_of,
    global_hooks,
    globals_read,
    hooks_in,
    is_framework,
    is_library,
    registered_attention,
)

Members = Iterable[tuple[object, object]]
Path = tuple[Any, ...]  # the owner's path, and a name
Values = dict[Path, list[object]]

_MAX_VALUES = 2**18  # a model that reaches more, say through a trainer, always counts as changed
_PLAIN = {type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device, torch.Size}
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_PLAIN_CONTAINERS = {list, tuple, set, frozenset, deque}
_ADDRESS, _EMPTY = "data_ptr()", "empty"
_TABLES = ("_parameters", "_buffers", "_modules", *HOOK_TABLES)
# What a module or a config holds that a clone's logits do not depend on, or that is read apart.
_IGNORED = {
    *vars(nn.Module()),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_compiled_call_impl"),
    *("generation_config", "use_cache", "rope_deltas", "_output_capturing_hooks_installed"),
}


class Snapshot:
    """`weights` holds the parameters' checksums, and `structure` all else.

    Paths in `skipped` are left out, with all that lies below them. One made `after` another skips
    the same, and is much quicker if no module's attributes have been replaced since.
    """

    def __init__(
        self, model: nn.Module, skipped: Set[Path] = frozenset(), after: "Snapshot | None" = None
    ) -> None:
        self.skipped: Set[Path] = after.skipped if after else skipped
        tree = after._tree if after else _ModuleTree(model, self.skipped)
        weights = tree.start_checksums()  # the GPU sums while the host does the rest
        if after and not tree.is_intact():
            tree = _ModuleTree(model, self.skipped)
            weights = tree.start_checksums()
        self._tree: _ModuleTree = tree
        walk = _Walk(self.skipped, dict(tree.walk.seen), list(tree.walk.entries))
        everywhere = [(("hooks",), global_hooks()), (("functional",), nn.functional)]
        attention = ("attention",), registered_attention(unwrap(model))
        walk.run([*tree.leaves, *everywhere, attention])
        summed = set(map(id, tree.parameters))
        others = [(path, tensor) for path, tensor in walk.tensors if id(tensor) not in summed]
        grads = [((path, "grad"), tensor.grad) for path, tensor in others if tensor.is_leaf]
        others += [(path, grad) for path, grad in grads if _has_memory(grad)]
        self._tensors = [tensor for _, tensor in others]  # so that a new one has a new address
        sums = start_checksums(self._tensors)()
        self.structure = walk.entries
        self.structure += [(path, each, {}) for (path, _), each in zip(others, sums, strict=True)]
        self.weights = weights()

    def differences(self, other: "Snapshot") -> set[Path]:
        ours, theirs = self._by_path(), other._by_path()
        return {path for path in ours | theirs if ours.get(path) != theirs.get(path)}

    def values(self) -> Values:
        """Without addresses and empty lists. Unlike the snapshot, this keeps no tensor alive."""
        listed = self._by_path().items()
        return {path: each for path, each in listed if path[-1] != _ADDRESS and each != [_EMPTY]}

    def _by_path(self) -> Values:
        values = defaultdict(list)
        for path, own, plain in self.structure:
            values[path].append(own)
            for name, value in plain.items():
                values[path, name].append(value)
        return values


class _ModuleTree:
    """A model's modules and their dicts: thousands, with adapters, and so walked only once.

    They are as they were for as long as each dict holds the very same objects.
    """

    def __init__(self, model: nn.Module, skipped: Set[Path]) -> None:
        modules = _modules_in(model)
        self.parameters: list[Any] = [p for each in modules for p in each._parameters.values()]
        self.walk = _Walk(skipped, {id(each): (index,) for index, each in enumerate(modules)}, [])
        queue: list[tuple[Path, Any]] = [*zip(self.walk.seen.values(), modules, strict=True)]
        self.leaves = self.walk.run(queue, only=(nn.Module, dict))
        self.leaves.append((("classes",), [*dict.fromkeys(map(type, modules))]))
        self._modules = [value for _, value in queue if isinstance(value, nn.Module)]
        dicts = [value for _, value in queue if isinstance(value, dict)]
        dicts += [vars(each)[name] for each in self._modules for name in _TABLES]
        self._empty, self._filled = [d for d in dicts if not d], [d for d in dicts if d]
        self._shape, objects = self._read()
        self._objects = [*objects]

    def start_checksums(self) -> Callable[[], list[int]]:
        return start_checksums([each for each in self.parameters if _has_memory(each)])

    def is_intact(self) -> bool:
        if self.walk.gave_up or any(self._empty):
            return False
        shape, objects = self._read()
        return shape == self._shape and all(map(is_, objects, self._objects))

    def _read(self) -> tuple[list[object], Iterable[object]]:
        """The values come lazily: thousands of live views would start the garbage collector."""
        dicts = [*map(vars, self._modules), *self._filled]
        shape = [*map(type, self._modules), *map(len, dicts), *chain.from_iterable(dicts)]
        return shape, chain.from_iterable(map(methodcaller("values"), dicts))


@dataclass
class _Walk:
    skipped: Set[Path]
    seen: dict[int, Path]  # by a value's id, the first path to it
    entries: list[tuple[Path, object, dict[object, object]]]  # what a value is; its plain members
    tensors: list[tuple[Path, Tensor]] = field(default_factory=list)
    gave_up: bool = False

    def run(
        self, queue: list[tuple[Path, Any]], only: type | tuple[type, ...] = object
    ) -> list[tuple[Path, Any]]:
        """Visit all that `queue` leads to. Returns the values left out for not being `only`.

        The queue grows meanwhile, and holds each value so that ids are unique.
        """
        config_class, left = require_transformers().PreTrainedConfig, []
        members: Members
        for path, value in queue:
            own: object = type(value)
            if not isinstance(value, only):
                left.append((path, value))
                continue
            if (first := self.seen.setdefault(id(value), path)) is not path:
                own, members = first, ()
            elif _has_memory(value):
                own = (own, value.dtype, value.shape, value.stride())
                notes = () if type(value) is nn.Parameter else vars(value).items()
                members = [(_ADDRESS, value.data_ptr()), *notes]
                self.tensors.append((path, value))
            elif isinstance(value, nn.Module):
                own, members = _take_apart_module(value, self.seen)
            elif isinstance(value, config_class):
                members = [pair for pair in vars(value).items() if pair[0] not in _IGNORED]
            else:
                own, members = _take_apart(value)
            plain: dict[object, object] = {}
            for name, member in members:
                if self.skipped and (path, name) in self.skipped:
                    continue
                if type(member) in _PLAIN:
                    plain[name] = member
                else:
                    queue.append(((path, name), member))
            if len(plain) > 1 and isinstance(value, dict):
                own = own, hash(tuple(plain))  # two dicts are equal in any order
            self.entries.append((path, own, plain))
            if len(queue) > _MAX_VALUES:
                self.entries, self.tensors = [(("too large",), object(), {})], []
                self.gave_up = True
                return []
        return left


def _modules_in(model: nn.Module) -> list[nn.Module]:
    """`modules()` takes several times as long."""
    found, queue = {}, [model]
    for module in queue:
        if id(module) not in found:
            found[id(module)] = module
            queue += [child for child in module._modules.values() if child is not None]
    return [*found.values()]


def _has_memory(value: Any) -> TypeGuard[Tensor]:
    """Quantized tensors, among others, are wrappers, and their attributes have the memory."""
    is_plain = type(value) in _PLAIN_TENSORS
    is_own = is_plain or (isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"))
    return is_own and value.layout is torch.strided


def _take_apart_module(module: nn.Module, seen: dict[int, Path]) -> tuple[object, Members]:
    fields = vars(module)
    members = [(name, fields[name]) for name in fields.keys() - _IGNORED]
    if len(seen[id(module)]) > 1:  # outside the model, so that no clone has it in eval mode
        members.append(("training", module.training))
    members += fields["_parameters"].items()
    members += fields["_buffers"].items()
    children = []
    for name, child in fields["_modules"].items():
        children.append((name, place := seen.get(id(child))))
        if place is None:  # of a module outside the model, such as a hook's
            members.append((name, child))
    for name in HOOK_TABLES:
        if fields[name] and (hooks := hooks_in(fields[name])):
            members.append((name, hooks))  # by its handle: an equal one may write elsewhere
    return (type(module), children, id(fields.get("forward"))), members


def _take_apart(value: Any) -> tuple[object, Members]:
    """What to compare of the value itself, and the members to visit."""
    match value:
        case dict() | MappingProxyType():
            return None, value.items() if type(value) is dict else _subclassed(value, value.items())
        case list() | tuple() | set() | frozenset() | deque():
            if len(value) > _MAX_VALUES:
                return object(), ()
            items, is_plain = enumerate(value), type(value) in _PLAIN_CONTAINERS
            return len(value) or _EMPTY, items if is_plain else _subclassed(value, items)
        case Number() | Enum() | np.generic() | str() | Logger():  # one logger leads to all others
            return value, ()
        case np.ndarray() if value.dtype.hasobject:
            return value.shape, [("items", value.tolist())]
        case np.ndarray():
            return (value.shape, value.dtype, hash(value.tobytes())), ()
        case bytearray() | array() | _SimpleCData() | Array():
            return hash(bytes(value)), ()
        case property():
            return None, [("function", value.fget)]
        case staticmethod() | classmethod():
            return None, [("function", value.__func__)]
        case local():
            return None, vars(value).items()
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
            # The first `torch.compile` in a process replaces the constructors of `nn.Module`.
            own = dict(vars(value))
            if value is nn.Module:
                del own["__init__"], own["__setstate__"]
            functions, members = _code_in(own, vars(home) if home else {})
            related = [("bases", value.__bases__), ("home", home if _is_modelling(home) else None)]
            return (value, functions), [*members, *related]
        case ModuleType():
            return _code_in(vars(value), vars(value))
        case Tensor() if not hasattr(value, "__tensor_flatten__"):
            return object(), ()
    try:
        state = object.__getstate__(value)  # its __dict__ and its slots
    except TypeError:
        state = getattr(value, "__dict__", None)
    return None if state else id(value), [("__class__", type(value)), ("state", state)]


def _subclassed(container: object, items: Members) -> Members:
    return [*items, (type, (type(container), getattr(container, "__dict__", None)))]


def _is_modelling(home: ModuleType | None) -> bool:
    """Patches such as Liger's replace the functions of transformers' modelling files."""
    return home is not None and ".modeling_" in home.__name__


def _code_in(namespace: Any, home: dict[str, Any]) -> tuple[object, Members]:
    """Of a library's class or module, only a function that the caller has put there is entered.

    A package of hooks, or a modelling file, may have settings there too.
    """
    functions = {name: f for name, f in namespace.items() if type(f) is FunctionType}
    if is_library(home):
        members = [(name, f) for name, f in functions.items() if not is_library(f.__globals__)]
        if not is_framework(home) or ".modeling_" in home["__name__"]:
            members += [(k, v) for k, v in namespace.items() if type(v) in _PLAIN and k[0] != "_"]
    else:
        members = [(k, v) for k, v in namespace.items() if k in functions or k[:2] != "__"]
    return functions, members
