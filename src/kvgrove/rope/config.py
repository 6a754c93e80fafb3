"""`rope_from_config`: every key that changes the rotation is honoured or refused."""

from collections.abc import Mapping
from typing import Any

from kvgrove.rope import families
from kvgrove.rope.build import get_rope
from kvgrove.rope.checkpoint import family, is_about_rope, language_model, size
from kvgrove.rope.module import RotaryEmbedding
from kvgrove.rope.settings import merge_parameters, modernise, put
from kvgrove.runtime.checks import check_int

_PARAMETERS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_UNDERSTOOD = {
    *_PARAMETERS,
    *("rope_parameters", "rope_scaling", "rope_local_base_freq", "rope_interleave"),
    *("rotary_dim", "qk_rope_head_dim", "ignore_keys_at_rope_validation"),
    *("no_rope_layers", "no_rope_layer_interval"),  # which layers call the module, not what it does
}
_UNSTATED_LENGTH = 2048  # sets only the rows of cos_sin_cache


def rope_from_config(
    config: object,
    *,
    layer_type: str | None = None,
    is_neox_style: bool | None = None,
    max_model_len: int | None = None,
) -> RotaryEmbedding:
    """Build a model's rotary embedding from a transformers config, a dict, or a path to one.

    `layer_type`, such as "sliding_attention", chooses among layers that rotate differently.
    `is_neox_style` overrides the pairing that the model type implies. `max_model_len` is as in
    `get_rope`. For latent attention, the module takes only the rotary part of each head.
    """
    text = language_model(config)
    _refuse_the_unknown(text)
    parameters = rope_parameters(text, layer_type)
    max_position = size(text, "max_position_embeddings")
    if max_position is None and _needs_max_position(parameters):
        raise ValueError(f"config needs max_position_embeddings for {parameters['rope_type']!r}")
    return get_rope(
        head_size(text),
        rotary_dim=text.get("rotary_dim"),
        max_position=_UNSTATED_LENGTH if max_position is None else max_position,
        is_neox_style=_is_neox(text) if is_neox_style is None else is_neox_style,
        rope_parameters=parameters,
        max_model_len=max_model_len,
    )


def head_size(text: Mapping[str, Any]) -> int:
    for key in ("qk_rope_head_dim", "head_dim"):
        if (found := size(text, key)) is not None:
            return check_int(key, found, 2)
    hidden, heads = size(text, "hidden_size"), size(text, "num_attention_heads")
    if hidden is None or heads is None:
        raise ValueError("config needs head_dim, or hidden_size and num_attention_heads")
    return check_int("hidden_size", hidden, 1) // check_int("num_attention_heads", heads, 1)


def rope_parameters(text: Mapping[str, Any], layer_type: str | None) -> dict[str, Any]:
    """All that the config says about one type of layer, in transformers 5's spelling."""
    by_layer = _by_layer(text)
    if layer_type in by_layer:
        chosen = by_layer[layer_type]
    else:
        chosen, *others = by_layer.values()
        if any(other != chosen for other in others) or (layer_type and None not in by_layer):
            known = ", ".join(map(repr, by_layer))
            raise ValueError(f"layer_type must be one of {known} here, got {layer_type!r}")
    if chosen is None:
        raise ValueError(f"layers of layer_type {layer_type!r} have no rotary embedding")

    # transformers 5 always saves the base. If it is gone, an override has replaced the whole dict.
    erased = "rope_theta" not in chosen and bool(text.get("rope_parameters"))
    defaults = families.DEFAULTS.get(family(text), {} if family(text) else {"rope_theta": 10_000.0})
    parameters = {key: defaults[key] for key in _PARAMETERS if key in defaults} | chosen
    if erased or "rope_theta" not in parameters:
        raise ValueError(
            "config needs rope_theta, which is missing. To change rope_parameters, "
            "update the dict rather than replace it."
        )
    return parameters


def _by_layer(text: Mapping[str, Any]) -> dict[str | None, dict[str, Any] | None]:
    """The parameters of each layer type, or under None those of all layers."""
    shared = {key: text[key] for key in _PARAMETERS if key in text}
    newer, older = text.get("rope_parameters", {}), text.get("rope_scaling")
    if isinstance(newer, Mapping) and any(isinstance(each, Mapping) for each in newer.values()):
        layers: dict[str | None, dict[str, Any] | None] = {}
        for name, own in newer.items():
            scaling = older if name == "full_attention" or len(newer) == 1 else None
            layers[name] = None if own is None else shared | merge_parameters(name, own, scaling)
        if older and "full_attention" not in newer and len(newer) > 1:
            raise ValueError("rope_scaling names no layer type: put it inside rope_parameters")
        return layers

    parameters = merge_parameters("rope_parameters", newer, modernise("rope_scaling", older))
    for key, value in shared.items():
        put(parameters, key, value)
    if "original_max_position_embeddings" in text:  # Phi-3 keeps it outside, and that one counts
        parameters["original_max_position_embeddings"] = text["original_max_position_embeddings"]
    local_theta = size(text, "rope_local_base_freq")
    if local_theta is None and family(text) not in families.SLIDING_UNSCALED:
        return {None: parameters}
    sliding = {key: parameters[key] for key in _PARAMETERS if key in parameters}
    sliding |= {} if local_theta is None else {"rope_theta": local_theta}
    return {"full_attention": parameters, "sliding_attention": sliding}


def _needs_max_position(parameters: Mapping[str, Any]) -> bool:
    kind = parameters.get("rope_type")
    spelled_out = {"factor", "original_max_position_embeddings"} <= parameters.keys()
    return kind == "dynamic" or not (kind in (None, "linear") or spelled_out)


def _is_neox(text: Mapping[str, Any]) -> bool:
    if "rope_interleave" in text:
        if not isinstance(interleave := text["rope_interleave"], bool):
            raise TypeError(f"rope_interleave must be true or false, got {interleave!r}")
        return not interleave
    if size(text, "qk_rope_head_dim") is not None:
        return family(text) in families.LATENT_NEOX
    return family(text) not in families.NEIGHBOUR_PAIRS


def _refuse_the_unknown(text: Mapping[str, Any]) -> None:
    if family(text) in families.UNSUPPORTED:
        raise ValueError(f"model_type {text['model_type']!r} has a rotation that is not supported")
    unknown = [key for key in text if is_about_rope(key) and key not in _UNDERSTOOD]
    unknown += [key for key in ("alibi", "mla_use_nope", "use_dynamic_ntk") if text.get(key)]
    if not is_about_rope(text.get("position_embedding_type", "rope")):
        unknown.append("position_embedding_type")
    if any(word in str(text.get("per_layer_config")) for word in ("head_dim", "rope", "rotary")):
        unknown.append("per_layer_config")
    if unknown:
        given = ", ".join(f"{key}={text[key]!r:.40}" for key in unknown)
        raise ValueError(f"config has {given}, which may change the rotation and is not supported")
