"""`share_prefixes`: hooks on a model's backbone pack on the way in, and unpack on the way out.

The head, the loss, DDP and FSDP see the batch as it was given, and so need not know.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from kvgrove.models.adapters import check_adapters
from kvgrove.models.layers import inspect_layers, refusing
from kvgrove.models.loading import unwrap
from kvgrove.training import fallbacks
from kvgrove.training.context import KEYWORD, TreeContext
from kvgrove.training.outputs import check_cache, unpack_outputs, wanted_outputs
from kvgrove.training.routing import route_layers
from kvgrove.training.rows import ROW_MARKERS, CannotShare, count_tokens, read_rows
from kvgrove.training.selfcheck import check_hidden_states
from kvgrove.tree.layout import POSITIONS, find_layout


@dataclass
class SharingStats:
    """Totals over all forward passes. Neither count includes padding."""

    tokens: int = 0
    computed_tokens: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)  # calls on the model's own path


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
        if _holds_its_weights(base) and base.can_generate():
            inspect_layers(base)
        return Sharing(backbone)


class Sharing:
    """What `share_prefixes` did to a model. As a context manager, it undoes that at the end."""

    def __init__(self, backbone: Any) -> None:
        self.stats = SharingStats()
        self._checked: set[tuple[object, ...]] = set()
        self._passes: weakref.WeakSet[TreeContext] = weakref.WeakSet()
        self._hooks = [
            backbone.register_forward_pre_hook(self._pack, with_kwargs=True),
            backbone.register_forward_hook(self._unpack, with_kwargs=True, prepend=True),
        ]
        self._layer_hooks = route_layers(backbone)
        if _can_run_now(backbone):
            try:
                self._check(backbone, backbone.device)
            except BaseException:
                self.remove()
                raise

    def remove(self) -> None:
        """Give the model its own forward pass back. A backward pass may still follow."""
        for hook in self._hooks:
            hook.remove()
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
        inputs = dict(zip(fallbacks.named_arguments(backbone), args, strict=False)) | kwargs
        check_cache(inputs)
        tokens = count_tokens(inputs)
        try:
            context = self._context(backbone, inputs)
        except CannotShare as reason:
            self.stats.fallbacks[str(reason)] += 1
            context = None
        self.stats.tokens += tokens
        self.stats.computed_tokens += tokens if context is None else len(context)
        if context is None:
            return None
        self._passes.add(context)
        per_token = {"attention_mask", *ROW_MARKERS, *fallbacks.TOKEN_TYPES}
        return (), {k: v for k, v in inputs.items() if k not in per_token} | context.inputs()

    def _context(self, backbone: Any, inputs: dict[str, Any]) -> TreeContext:
        if fallbacks.uses_cache(inputs):
            raise CannotShare("it uses a KV cache")
        # Before anything that depends on the batch, so that all ranks gather weights alike.
        given = (each for each in inputs.values() if isinstance(each, Tensor))
        with refusing(backbone):
            self._check(backbone, next(given, backbone).device)
        fallbacks.check_inputs(backbone, inputs)
        fallbacks.check_modules(backbone)
        rows, config = read_rows(inputs), backbone.config.get_text_config()
        fallbacks.check_rotation(config, rows)
        layout = find_layout(rows.keys, rows.offsets)
        if fallbacks.own_path_is_exact(config, inputs, rows):
            fallbacks.check_saving(config, rows, layout.links[POSITIONS])
        context = TreeContext(rows, layout, inputs["input_ids"].device)
        context.wants_cache, context.wants_dict = wanted_outputs(backbone, inputs)
        return context

    def _unpack(self, backbone: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not isinstance(context := kwargs.get(KEYWORD), TreeContext):
            return None
        return _outside_graphs(unpack_outputs, context, output)

    def _check(self, backbone: Any, device: torch.device) -> None:
        """Once for each device, dtype and attention function that the model runs with."""
        setting = device, backbone.dtype, backbone.config._attn_implementation
        if setting not in self._checked:
            check_hidden_states(backbone, device)
            self._checked.add(setting)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graphs(function: Any, *args: Any) -> Any:
    return function(*args)


def _holds_its_weights(model: nn.Module) -> bool:
    shard_marks = ("placements", "ds_id", "_fsdp_flattened", "_is_flat_param")
    return not any(
        weight.is_meta or any(hasattr(weight, mark) for mark in shard_marks)
        for weight in model.parameters()
    )


def _can_run_now(backbone: Any) -> bool:
    """If not, the check waits for the first call. Of several ranks, some may lack the weights."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    needs_gpu = (backbone.config._attn_implementation or "eager") not in ("eager", "sdpa")
    return _holds_its_weights(backbone) and (backbone.device.type == "cuda" or not needs_gpu)
