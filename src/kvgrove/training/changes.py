"""Notices what has been done to a backbone since it was checked."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from kvgrove.models.patches import HOOK_TABLES, hooks_in
from kvgrove.training.routing import is_routed


def describe_code(backbone: nn.Module) -> int:
    """A number that changes when a module or its `forward` is added or replaced."""
    modules = backbone.modules()
    return hash(tuple((getattr(x.forward, "__code__", None), is_routed(x)) for x in modules))


def find_hooks(backbone: nn.Module) -> dict[int, nn.Module]:
    """The id of each hook inside it, and its module."""
    tables = ((x, vars(x)[name]) for x in [*backbone.modules()][1:] for name in HOOK_TABLES)
    return {key: module for module, table in tables if table for key in hooks_in(table)}


class Watch(ExitStack):
    """Finds out, during a call, whether some hooks change a tensor or only look at it.

    A check would feed made-up tokens to those that look, and they may be on only one rank.
    """

    def __init__(self, hooks: dict[int, nn.Module]) -> None:
        super().__init__()
        self.has_changed = False
        self._before: list[Tensor] = []
        for key, module in hooks.items():
            self._surround(module, key)

    def _surround(self, module: Any, key: int) -> None:
        if key in module._forward_hooks:
            table, register = module._forward_hooks, module.register_forward_hook
        else:
            table, register = module._forward_pre_hooks, module.register_forward_pre_hook
        order = [*table]
        first, last = (register(each, with_kwargs=True) for each in (self._keep, self._compare))
        self.push(first)
        self.push(last)
        for each in (key, last.id, *order[order.index(key) + 1 :]):
            table.move_to_end(each)

    @torch.compiler.disable
    def _keep(self, module: nn.Module, *values: Any) -> None:
        self._before = [each.detach().clone() for each in _tensors(values)]

    @torch.compiler.disable
    def _compare(self, module: nn.Module, *values: Any) -> None:
        before, after, self._before = self._before, _tensors(values), []
        self.has_changed |= len(before) != len(after) or not all(map(_is_same, before, after))


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.allclose(other.to(one), 0, 0, equal_nan=True)
