"""`share_prefixes`: hooks on a model's backbone pack on the way in, and unpack on the way out.

The head, the loss, DDP and FSDP see the batch as it was given, and so need not know.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from kvgrove.models.adapters import check_adapters
from kvgrove.models.layers import check_config, refusing
from kvgrove.models.loading import unwrap
from kvgrove.training import fallbacks
from kvgrove.training.changes import Watch, describe_code, find_hooks
from kvgrove.training.context import KEYWORD, TreeContext
from kvgrove.training.outputs import check_cache, unpack_outputs, wanted_outputs
from kvgrove.training.routing import route_layers
from kvgrove.training.rows import ROW_MARKERS, BatchRows, CannotShare, count_tokens, read_rows
from kvgrove.training.selfcheck import can_check_now, check_backbone
from kvgrove.tree.layout import POSITIONS, find_layout

_BY_COLUMN = {"attention_mask", "logits_to_keep", *ROW_MARKERS, *fallbacks.TOKEN_TYPES}


@dataclass
class SharingStats:
    """Totals over all forward passes. Neither count includes padding."""

    tokens: int = 0
    computed_tokens: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)  # calls on the model's own path

    def count(self, tokens: int, computed_tokens: int, fallback: str | None = None) -> None:
        self.tokens += tokens
        self.computed_tokens += computed_tokens
        if fallback:
            self.fallbacks[fallback] += 1


def share_prefixes(model: nn.Module) -> "Sharing":
    """From now on, `model`'s forward and backward passes compute each distinct token once.

    `model` is a decoder of transformers, bare or inside the wrappers of peft, DDP and the like.
    Outputs and gradients are those of each row run alone, without its padding.
    """
    base = unwrap(model) if isinstance(model, nn.Module) else None
    if base is None:
        raise TypeError(f"model must be or hold a transformers model, got {type(model).__name__}")
    backbone = getattr(base.base_model, "decoder", base.base_model)
    for hook in backbone._forward_pre_hooks.values():
        if isinstance(earlier := getattr(hook, "__self__", None), Sharing):
            return earlier
    with refusing(base):
        check_adapters(model)
        check_config(base)
        return Sharing(backbone)


class Sharing:
    """What `share_prefixes` did to a model. As a context manager, it undoes that at the end."""

    def __init__(self, backbone: Any) -> None:
        self.stats = SharingStats()
        self._checked: set[tuple[object, ...]] = set()
        self._seen_hooks = set(find_hooks(backbone))
        self._watch: Watch | None = None
        self._passes: weakref.WeakSet[TreeContext] = weakref.WeakSet()
        self._hooks = [
            backbone.register_forward_pre_hook(self._pack, with_kwargs=True),
            backbone.register_forward_hook(self._unpack, with_kwargs=True, prepend=True),
        ]
        self._layer_hooks = route_layers(backbone, [])
        try:
            if can_check_now(backbone):
                self._check(backbone, backbone.device)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        """Give the model its own forward pass back. A backward pass may still follow."""
        for hook in self._hooks:
            hook.remove()
        self._end_watch()
        # Gradient checkpointing keeps a pass alive for as long as it may run the layers again.
        if (waiting := next(iter(self._passes), None)) is not None:
            self._passes.discard(waiting)
            weakref.finalize(waiting, self.remove)
            return
        for hook in self._layer_hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_passes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())

    def _pack(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() and fallbacks.uses_cache(kwargs):
            return None  # `generate` compiles its steps whole
        return _outside_graphs(self._pack_eagerly, backbone, args, kwargs)

    def _pack_eagerly(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if fallbacks.is_traced():
            self.stats.count(0, 0, "it is traced or transformed")
            return None
        inputs = dict(zip(fallbacks.named_arguments(backbone), args, strict=False)) | kwargs
        check_cache(inputs)
        self._end_watch()  # of a call that failed
        tokens, rows = count_tokens(inputs), None
        try:
            fallbacks.check_call(backbone, inputs)
            with refusing(backbone):  # on all ranks, whatever their rows
                self._check(backbone, inputs["input_ids"].device)
            if new := {k: x for k, x in find_hooks(backbone).items() if k not in self._seen_hooks}:
                self._watch = Watch(new)
            rows = read_rows(inputs)
            context = _packed(backbone, inputs, rows)
        except CannotShare as reason:
            self.stats.count(tokens, tokens, str(reason))
            return None if rows is None else ((), fallbacks.own_inputs(backbone, inputs, rows))
        self.stats.count(tokens, len(context))
        self._passes.add(context)
        return (), {k: v for k, v in inputs.items() if k not in _BY_COLUMN} | context.inputs()

    def _unpack(self, backbone: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if self._watch is not None:
            _outside_graphs(self._check_new_hooks, backbone, output[0].device)
        if not isinstance(context := kwargs.get(KEYWORD), TreeContext):
            return None
        return _outside_graphs(unpack_outputs, context, output)

    def _check(self, backbone: Any, device: torch.device) -> None:
        """Once for each device, dtype, attention function and code that the model runs with."""
        if _setting(backbone, device) not in self._checked:
            self._layer_hooks += route_layers(backbone, self._layer_hooks)
            check_backbone(backbone, device)
            self._checked.add(_setting(backbone, device))
            self._seen_hooks = set(find_hooks(backbone))

    def _end_watch(self) -> bool:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()
        return watch is not None and watch.has_changed

    def _check_new_hooks(self, backbone: Any, device: torch.device) -> None:
        if self._end_watch():
            with refusing(backbone):
                check_backbone(backbone, device)
        self._seen_hooks = set(find_hooks(backbone))


def _setting(backbone: Any, device: torch.device) -> tuple[object, ...]:
    return device, backbone.dtype, backbone.config._attn_implementation, describe_code(backbone)


def _packed(backbone: Any, inputs: dict[str, Any], rows: BatchRows) -> TreeContext:
    config = backbone.config.get_text_config()
    fallbacks.check_inputs(backbone, inputs)
    fallbacks.check_modules(backbone)
    fallbacks.check_rotation(config, rows)
    layout = find_layout(rows.keys, rows.offsets)
    if fallbacks.own_path_is_exact(backbone, inputs, rows):
        fallbacks.check_saving(config, rows, layout.links[POSITIONS])
    context = TreeContext(rows, layout, inputs["input_ids"].device)
    context.wants_cache, context.wants_dict = wanted_outputs(backbone, inputs)
    return context


@torch.compiler.disable
def _outside_graphs(function: Any, *args: Any) -> Any:
    return function(*args)
