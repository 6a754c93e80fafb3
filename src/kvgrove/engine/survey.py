"""What a model's attention layers ask for, learnt by running it on two tokens."""

from typing import Any

import torch
from torch import Tensor

from kvgrove.engine.memory import Layer
from kvgrove.engine.seam import is_latent, keep_latents
from kvgrove.models.clone import clone

_SURVEY = "kvgrove_survey"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def refusal(model: Any, reason: object) -> ValueError:
    return ValueError(f"cannot run {type(model).__name__}: {reason}")


def survey(model: Any) -> list[Layer]:
    """The model's layers, in call order. Refuses a model that needs more than paged attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or not model.can_generate():
        raise refusal(model, "it is not a decoder with a language-model head")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise refusal(model, f"it has layers of type {' and '.join(sorted(others))}")
    if not model.is_backend_compatible():
        raise refusal(model, "transformers does not let its attention be replaced")

    AttentionInterface.register(_SURVEY, _note_layer)
    AttentionMaskInterface.register(_SURVEY, _labelled_mask)
    layers: list[Layer] = []
    probe = clone(model, _SURVEY)
    keep_latents(probe)
    tokens = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
    try:
        embeddings = probe.get_input_embeddings()(tokens)
        probe(inputs_embeds=embeddings, use_cache=False, kvgrove_layers=layers)
    except (TypeError, ValueError, AttributeError) as error:
        raise refusal(model, error) from error
    if len(layers) < config.num_hidden_layers:
        raise refusal(model, f"only {len(layers)} of its {config.num_hidden_layers} layers attend")
    return layers


def _labelled_mask(
    *, q_length: int, kv_length: int, local_size: int | None = None, **options: Any
) -> Tensor:
    """A blank mask that remembers how far back it was meant to reach."""
    mask = torch.zeros(1, 1, q_length, kv_length, device=options.get("device"))
    vars(mask)["reach"] = local_size
    return mask


def _note_layer(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    kvgrove_layers: list[Layer] | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if kvgrove_layers is None:
        raise ValueError("it does not pass extra arguments on to its attention")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise ValueError("its attention is not causal")
    if not hasattr(attention_mask, "reach") or options.get("position_bias") is not None:
        raise ValueError("its attention has a mask or a bias of its own")
    if attention_mask.reach != sliding_window:
        raise ValueError(
            f"its mask has a window of {attention_mask.reach}, "
            f"but its attention is told of {sliding_window}"
        )
    (_, heads, tokens, _), latent = query.shape, is_latent(module)
    layer = Layer(heads, key.shape[1], key.shape[3], value.shape[3], sliding_window, latent)
    kvgrove_layers.append(layer)
    return query.new_zeros(1, tokens, heads, module.v_head_dim if latent else layer.v_dim), None
