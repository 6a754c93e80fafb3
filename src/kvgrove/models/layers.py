"""What a model's layers ask for, learnt by running it on a few tokens."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvgrove.models.attention import is_latent, keep_latents
from kvgrove.models.clone import clone
from kvgrove.models.loading import unwrap
from kvgrove.models.mixers import route_mixers
from kvgrove.models.patches import describe_patches

_MIXER_TYPES = {"linear_attention", "conv"}
_LAYER_TYPES = {"full_attention", "sliding_attention", *_MIXER_TYPES}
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
    source: int | None = None  # the earlier attention layer whose K and V it is given, if any
    table: int = 0  # the block table that a cache has put it under


class ConvSpec(NamedTuple):
    """A short convolution. Its state is a row's latest inputs."""

    past: int
    channels: int


class DeltaSpec(NamedTuple):
    """A gated delta rule. Its state is a matrix for each head."""

    heads: int
    k_dim: int
    v_dim: int


StateSpec = ConvSpec | DeltaSpec  # each is the shape of its state
Spec = LayerSpec | StateSpec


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


def inspect_layers(model: nn.Module) -> list[Spec]:
    """What the model asks of a context, in call order. Raises if it needs more than that."""
    base = unwrap(model)
    if not base.can_generate():
        raise ValueError("it is not a decoder with a language-model head")
    check_config(base)
    probe = clone(model, _Inspection.attention_name)
    keep_latents(probe)
    return inspect_forward(probe, probe, base.device)


def check_config(model: Any) -> None:
    """Refuse what shows without running the model."""
    if model.config.is_encoder_decoder:
        raise ValueError("it is not a decoder")
    layer_types = _layer_types(model)
    if others := set(layer_types) - _LAYER_TYPES:
        raise ValueError(f"it has layers of type {' and '.join(sorted(others))}")
    # Hybrids seldom say that their attention can be replaced, so for them the counts decide.
    if not model.is_backend_compatible() and not has_mixers(model):
        raise ValueError("transformers does not let its attention be replaced")


def has_mixers(model: Any) -> bool:
    return not _MIXER_TYPES.isdisjoint(_layer_types(model))


def has_delta_rule(model: Any) -> bool:
    return "linear_attention" in _layer_types(model)


def inspect_forward(
    model: nn.Module, forward: Callable[..., Any], device: torch.device
) -> list[Spec]:
    """`forward` must run `model` with the attention function that its `kvgrove_context` names."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_Inspection.attention_name, _note_layer)
    AttentionMaskInterface.register(_Inspection.attention_name, _labelled_mask)
    route_mixers(model)
    positions, seen = torch.arange(_TOKENS, device=device)[None], _Inspection()
    with seen.following(model), seen:
        forward(
            input_ids=torch.zeros_like(positions),
            position_ids=positions,
            use_cache=False,
            kvgrove_context=seen,
        )
    base = unwrap(model)
    _check_counts(seen, _layer_types(base), base.config.get_text_config().num_hidden_layers)
    return seen.layers


def _layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _check_counts(seen: "_Inspection", layer_types: list[str], num_layers: int) -> None:
    """A layer that mixes tokens in any other way would run one packed row into the next."""
    counts = Counter(map(type, seen.layers))
    linear, conv = layer_types.count("linear_attention"), layer_types.count("conv")
    if counts[DeltaSpec] < linear:
        names = " and ".join(sorted({type(each).__name__ for each in seen.mixers}))
        raise ValueError(
            f"its layers of type linear_attention{names and f' ({names})'} are no gated delta rule"
        )
    if counts[ConvSpec] < conv:
        raise ValueError(
            "its layers of type conv do not pass extra arguments on to their convolution, "
            "which a newer transformers may do"
        )
    if (count := counts[LayerSpec]) < (expected := num_layers - linear - conv):
        raise ValueError(
            f"only {count} of its {expected} layers reach kvgrove's attention: the rest mix tokens "
            f"in another way, or were deleted while config.num_hidden_layers still counts them"
        )


class _Inspection(TorchFunctionMode):
    """Collects the layers, and notes the modules that number their tokens with `arange`.

    A token's index in a packed row is not its position. No short trial would show the difference in
    Llama 4, say, whose queries are scaled from index 8,191 on.
    """

    attention_name = "kvgrove_inspection"

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Spec] = []
        self.mixers: set[nn.Module] = set()
        self.numbering: set[nn.Module] = set()
        self._inputs: list[tuple[Tensor, Tensor, int | None]] = []  # K, V and the window
        self._running: list[nn.Module] = []

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Keeps track of the module that is running."""
        running = self._running = [model]
        with ExitStack() as hooks:
            for module in model.modules():
                for hook in (
                    module.register_forward_pre_hook(lambda module, _: running.append(module)),
                    module.register_forward_hook(lambda module, *_: running.remove(module)),
                ):
                    hooks.enter_context(hook)
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _TOKENS:
            self.numbering.add(self._running[-1])
        if func is Tensor.__getitem__ and hasattr(args[0], "reach") and result.is_set_to(args[0]):
            vars(result)["reach"] = args[0].reach  # a slice of a mask that leaves out nothing
        if func is torch.conv1d:
            self.mixers.add(self._running[-1])
        return result

    def source_of(self, key: Tensor, value: Tensor, window: int | None) -> int | None:
        """Notes the next attention layer's inputs. Returns the first layer that had the same."""
        same = [k is key and v is value and own == window for k, v, own in self._inputs]
        self._inputs.append((key, value, window))
        return same.index(True) if any(same) else None

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.mixers.add(self._running[-1])
        self.layers.append(ConvSpec(weight.shape[1] - 1, x.shape[1]))
        return x

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        if not g.shape == beta.shape == v.shape[:2]:
            raise ValueError("its delta rule has other gates than one for each head")
        self.layers.append(DeltaSpec(v.shape[1], k.shape[2], v.shape[2]))
        return v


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
    kvgrove_context: _Inspection | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if kvgrove_context is None:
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
    if module in kvgrove_context.numbering:
        raise ValueError("its attention takes positions from the tokens' order, not position_ids")
    heads, latent = query.shape[1], is_latent(module)
    source = kvgrove_context.source_of(key, value, sliding_window)
    dims = (key.shape[3], value.shape[3])
    layer = LayerSpec(heads, key.shape[1], *dims, sliding_window, latent, source)
    kvgrove_context.layers.append(layer)
    return query.new_zeros(1, _TOKENS, heads, module.v_head_dim if latent else layer.v_dim), None
