"""When a call takes the model's own path: sharing would not be exact, or would not pay."""

from inspect import Parameter, signature
from typing import Any

import numpy as np
import torch
from torch import nn

from kvgrove.blocks.arrays import Ids
from kvgrove.models.layers import has_mixers
from kvgrove.runtime import internals
from kvgrove.training.rows import BatchRows, CannotShare

CACHE_NAMES = ("cache", "past_key_values")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")

_PACKED = {"input_ids", "attention_mask", "position_ids"}
_FOR_THE_HEAD = {"labels", "logits_to_keep"}
_UNPACKED = {"return_dict", "output_hidden_states", "output_router_logits"}
_DROPOUTS = ("attention_dropout", "attn_dropout", "dropout")

_LEAST_SHARED, _LEAST_SAVED = 0.01, 0.05  # of the tokens; of the tokens and the padding
_KEYS_PER_CHANNEL = 5  # attention to 5 x hidden_size keys takes the FLOPs of the rest of a layer
_TREE_ATTENTION_COST = 1.5  # allowed for, against the model's own kernel


def uses_cache(inputs: dict[str, Any]) -> bool:
    return bool(inputs.get("use_cache")) or any(inputs.get(x) is not None for x in CACHE_NAMES)


def is_traced() -> bool:
    """If so, the token ids cannot be read, or would become constants of the trace."""
    jit: Any = torch.jit  # which is untyped
    is_recorded = jit.is_tracing() or torch.compiler.is_exporting()
    return is_recorded or internals.is_transformed()


def named_arguments(backbone: nn.Module) -> list[str]:
    parameters = [*signature(type(backbone).forward).parameters.values()][1:]
    return [each.name for each in parameters if each.kind is not Parameter.VAR_KEYWORD]


def check_call(backbone: Any, inputs: dict[str, Any]) -> None:
    if uses_cache(inputs):
        raise CannotShare("it uses a KV cache")
    if inputs.get("input_ids") is None:
        raise CannotShare("it has no input_ids")
    if getattr(backbone, "_is_replica", False):  # which has no parameters to be checked by
        raise CannotShare("it runs under DataParallel")


def check_inputs(backbone: Any, inputs: dict[str, Any]) -> None:
    """Keywords that the backbone does not name, such as a trainer's, are only passing through."""
    others = {*named_arguments(backbone)} - _PACKED - _FOR_THE_HEAD
    config = backbone.config
    defaults = {name: getattr(config, name, None) for name in ("output_attentions", "is_causal")}
    for name, value in (defaults | inputs).items():
        if value is not None and _needs_the_batch(config, name, value, others):
            raise CannotShare(f"it has {name}")


def _needs_the_batch(config: Any, name: str, value: Any, other_arguments: set[str]) -> bool:
    if name in TOKEN_TYPES:  # where there may be images, 0 is text; elsewhere it adds a vector
        return not hasattr(config, "vision_config") or bool(value.any())
    if name.startswith(("output_", "return_")):
        return bool(value) and name not in _UNPACKED
    if name == "is_causal":
        return not value
    return name in other_arguments and not _is_setting(value)


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return isinstance(value, str | int | float | None)


def check_modules(backbone: Any) -> None:
    """For what differs between rows, though their tokens are equal."""
    for module in backbone.modules():
        if module.training and "Attention" in type(module).__name__ and _drops(module):
            raise CannotShare("attention has dropout")
        if module.training and "neftune_noise_alpha" in vars(module):
            raise CannotShare("NEFTune's noise depends on the batch's width")
        for hook in module._forward_pre_hooks.values():
            if {"adapter_names", "alora_offsets"}.intersection(getattr(hook, "keywords", ())):
                raise CannotShare("adapters are chosen by row")


def _drops(module: nn.Module) -> bool:
    found = (getattr(module, name, 0) for name in _DROPOUTS)
    return any(getattr(each, "p", each) for each in found)


def check_rotation(config: Any, rows: BatchRows) -> None:
    if _frequencies_differ(config, rows.ends):
        raise CannotShare("RoPE's frequencies differ between rows")


def _frequencies_differ(config: Any, ends: Ids) -> bool:
    """Two kinds of RoPE choose their frequencies by the longest row of a call."""
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (each for each in (settings, *settings.values()) if isinstance(each, dict)):
        if rope.get("rope_type") == "longrope":
            differ = ends.min() <= rope["original_max_position_embeddings"] < ends.max()
        else:
            is_dynamic = rope.get("rope_type") == "dynamic"
            differ = is_dynamic and ends.max() > max(ends.min(), config.max_position_embeddings)
        if differ:
            return True
    return False


def own_path_is_exact(backbone: Any, inputs: dict[str, Any], rows: BatchRows) -> bool:
    """Whether it too gives the result of each row alone. If not, a batch is packed at any cost."""
    config, given = backbone.config.get_text_config(), inputs.get("position_ids")
    if rows.is_padding_free:
        return "flash" in config._attn_implementation and not has_mixers(backbone)
    end_of_padding = rows.is_token.shape[1] if given is None else int(given.max()) + 1
    if _frequencies_differ(config, np.append(rows.ends, end_of_padding)):
        return False
    if has_mixers(backbone):  # a convolution's bias makes something of padding
        return not rows.has_late_tokens
    return not rows.has_gaps and not _misplaces_tokens(config, inputs, rows)


def _misplaces_tokens(config: Any, inputs: dict[str, Any], rows: BatchRows) -> bool:
    """Without `position_ids` a model numbers the columns. RoPE does not mind a shift of a row."""
    is_relative = bool(getattr(config, "rope_parameters", None))
    is_moved = rows.has_gaps if is_relative else rows.has_late_tokens
    return is_moved and inputs.get("position_ids") is None


def own_inputs(backbone: Any, inputs: dict[str, Any], rows: BatchRows) -> dict[str, Any]:
    """For the model's own path, so that it finds the rows and positions that a packed call does."""
    if rows.is_padding_free:  # transformers keeps such rows apart only if it makes no cache
        return inputs | {"use_cache": False}
    config = backbone.config
    if not hasattr(config, "vision_config") and _misplaces_tokens(config, inputs, rows):
        counts = inputs["attention_mask"].long().cumsum(1)
        return inputs | {"position_ids": (counts - 1).clamp(min=0)}
    return inputs


def check_saving(config: Any, rows: BatchRows, depths: Ids) -> None:
    """`depths` are those of the packed tokens. The model's own path computes its padding too."""
    lengths, layer = np.diff(rows.offsets), _KEYS_PER_CHANNEL * config.hidden_size
    own = layer * rows.is_token.size + (lengths**2).sum() / 2
    packed = layer * len(depths) + _TREE_ATTENTION_COST * depths.sum(dtype=np.int64)
    most = min((1 - _LEAST_SHARED) * len(rows.tokens), (1 - _LEAST_SAVED) * rows.is_token.size)
    if len(depths) > most or packed > own:
        raise CannotShare("it shares too little")
