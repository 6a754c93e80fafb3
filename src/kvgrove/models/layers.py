"""What a model's attention layers ask for, learnt by running it on a few tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvgrove.models.attention import is_latent, keep_latents
from kvgrove.models.clone import clone
from kvgrove.models.loading import unwrap
from kvgrove.models.patches import describe_patches

_NAME = "kvgrove_inspection"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}  # among an attention's options
_TOKENS = 11  # a length that nothing else in a model is likely to have


class LayerSpec(NamedTuple):
    """An attention layer. If it is latent, K is the latent and V the rotary part of the key."""

    q_heads: int
    kv_heads: int
    k_dim: int
    v_dim: int
    window: int | None
    latent: bool


@contextmanager
def refusing(model: nn.Module) -> Iterator[None]:
    """Turns whatever goes wrong in a trial of the model into a refusal that names the model."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        message = f"cannot run {type(unwrap(model)).__name__}: {error}"
        if patches := describe_patches(model):
            more = f" and {len(patches) - 3} more" if len(patches) > 3 else ""
            message += f". It is hooked or wrapped by {', '.join(patches[:3])}{more}"
        raise ValueError(message) from error


def inspect_layers(model: nn.Module) -> list[LayerSpec]:
    """The model's layers, in call order. Raises if they need more than packed attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    base = unwrap(model)
    config = base.config.get_text_config()
    if base.config.is_encoder_decoder or not base.can_generate():
        raise ValueError("it is not a decoder with a language-model head")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ValueError(f"it has layers of type {' and '.join(sorted(others))}")
    if not base.is_backend_compatible():
        raise ValueError("transformers does not let its attention be replaced")

    AttentionInterface.register(_NAME, _note_layer)
    AttentionMaskInterface.register(_NAME, _labelled_mask)
    probe = clone(model, _NAME)
    keep_latents(probe)
    positions = torch.arange(_TOKENS, device=base.device)[None]
    seen = _Inspection(probe)
    with seen:
        probe(
            input_ids=torch.zeros_like(positions),
            position_ids=positions,
            use_cache=False,
            kvgrove_inspection=seen,
        )
    if (count := len(seen.layers)) < config.num_hidden_layers:
        raise ValueError(
            f"only {count} of its {config.num_hidden_layers} layers reach kvgrove's attention"
        )
    return seen.layers


class _Inspection(TorchFunctionMode):
    """Collects the layers, and notes the modules that number their tokens with `arange`.

    A token's index in a packed row is not its position. No short trial would show the difference in
    Llama 4, say, whose queries are scaled from index 8,191 on.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.layers: list[LayerSpec] = []
        self.numbering: set[nn.Module] = set()
        running = self._running = [model]
        for module in model.modules():
            module.register_forward_pre_hook(lambda module, args: running.append(module))
            module.register_forward_hook(lambda module, args, output: running.remove(module))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _TOKENS:
            self.numbering.add(self._running[-1])
        return result


def _labelled_mask(
    *, q_length: int, kv_length: int, local_size: int | None = None, **options: Any
) -> Tensor:
    """A blank mask that remembers how far back it was meant to reach."""
    mask = torch.zeros(1, 1, q_length, kv_length, device=options.get("device"))
    vars(mask)["reach"] = local_size
    return mask


def _note_layer(
    module: Any,
    query: Tensor,  # [1, heads, tokens, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    kvgrove_inspection: _Inspection | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if kvgrove_inspection is None:
        raise ValueError("it does not pass extra arguments on to its attention")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise ValueError("its attention is not causal")
    if not hasattr(attention_mask, "reach"):
        raise ValueError("its attention has a mask or a bias of its own")
    if unknown := {k for k, v in options.items() if isinstance(v, Tensor)} - _KNOWN_TENSORS:
        raise ValueError(f"its attention takes {' and '.join(sorted(unknown))}")
    if attention_mask.reach != sliding_window:
        raise ValueError(
            f"its mask has a window of {attention_mask.reach}, "
            f"but its attention is told of {sliding_window}"
        )
    if {query.shape[2], key.shape[2]} != {_TOKENS}:
        raise ValueError("its attention has other queries or keys than one for each token")
    if module in kvgrove_inspection.numbering:
        raise ValueError("its attention takes positions from the tokens' order, not position_ids")
    heads, latent = query.shape[1], is_latent(module)
    layer = LayerSpec(heads, key.shape[1], key.shape[3], value.shape[3], sliding_window, latent)
    kvgrove_inspection.layers.append(layer)
    return query.new_zeros(1, _TOKENS, heads, module.v_head_dim if latent else layer.v_dim), None
