"""Turns what a backbone returns for the packed row into what it would for the batch."""

from typing import Any, NoReturn

from torch import Tensor

from kvgrove.training.context import TreeContext
from kvgrove.training.fallbacks import CACHE_NAMES

_NO_CACHE = "a pass that shares prefixes keeps no KV cache: for one, call it with use_cache=True"


class _NoCache:
    """In place of None, with which a decoding loop would go on as if nothing came before."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_CACHE)


def check_cache(inputs: dict[str, Any]) -> None:
    if any(isinstance(inputs.get(name), _NoCache) for name in CACHE_NAMES):
        raise ValueError(_NO_CACHE)


def wanted_outputs(backbone: Any, inputs: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the model's own path would return a cache, and whether its outputs by name."""
    config, as_dict = backbone.config, inputs.get("return_dict")
    by_default = getattr(config.get_text_config(), "use_cache", False)
    is_checkpointed = backbone.training and getattr(backbone, "gradient_checkpointing", False)
    has_cache = inputs.get("use_cache") is None and by_default and not is_checkpointed
    return has_cache, config.return_dict if as_dict is None else as_dict


def unpack_outputs(context: TreeContext, output: Any) -> Any:
    """A router's logits come back once for each row too, as the auxiliary loss counts them."""
    found = {name: _unpacked(context, value) for name, value in output.items()}
    if context.wants_cache:
        found[next(name for name in CACHE_NAMES if name in output.__dataclass_fields__)] = (
            _NoCache()
        )
    output = type(output)(**found)
    return output if context.wants_dict else output.to_tuple()


def _unpacked(context: TreeContext, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_unpacked(context, each) for each in value)
    if not isinstance(value, Tensor):
        return value
    if value.shape[-3:-1] == (1, len(context)):
        return context.unpack(value)
    if value.shape[:-1] == (len(context),):
        return context.unpack(value[None]).flatten(0, 1)
    return value
