"""A model and its tokenizer, from a name, a folder or the caller's own objects."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from kvgrove.models.adapters import adapter_weights, apply_adapter, saved_adapter
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.checks import FLOAT_DTYPES
from kvgrove.runtime.extras import require

DType = torch.dtype | str
Device = torch.device | str | int | None

IMAGE_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


class ModelUnavailableError(OSError):
    """The model's files could not be found or downloaded."""


def require_transformers() -> Any:
    """Imported late, so that `kvgrove.LLM` can be named without the `models` extra."""
    require("transformers", "generation")
    import transformers

    return transformers


class Loaded(NamedTuple):
    model: Any  # a transformers model, or peft's wrapper of one
    tokenizer: Any  # or None
    is_shared: bool  # with the caller, who may change it


def load(model: Any, dtype: DType, device: Device, tokenizer: Any) -> Loaded:
    """A model that is loaded already is never moved or cast, since its owner may be training it."""
    transformers, wanted = require_transformers(), _read_dtype(dtype)
    if not isinstance(tokenizer, str | os.PathLike | transformers.PreTrainedTokenizerBase | None):
        raise TypeError(
            f"tokenizer must be a name, a folder or a transformers tokenizer, "
            f"got {type(tokenizer).__name__}"
        )
    sources = []
    if is_shared := not isinstance(model, str | os.PathLike):
        _check_loaded(model, wanted, device)
    else:
        sources, target = [os.fspath(model)], resolve_device(device)
        usual = torch.float32 if target.type == "cpu" else "auto"
        model = _from_pretrained(sources[0], wanted or usual).to(target)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _saved_tokenizer(os.fspath(tokenizer))
    elif tokenizer is None:
        tokenizer = _own_tokenizer([*sources, unwrap(model).name_or_path], not is_shared)
    return Loaded(model, tokenizer, is_shared)


def unwrap(model: nn.Module) -> Any:
    """The transformers model itself, from inside peft's wrapper."""
    kind = require_transformers().PreTrainedModel
    return next((module for module in model.modules() if isinstance(module, kind)), None)


def check_weights(model: nn.Module) -> None:
    weights = list(model.parameters())
    if len(places := {str(weight.device) for weight in weights}) > 1:
        raise ValueError(f"model must be on one device, got {' and '.join(sorted(places))}")
    if any(hasattr(weight, "placements") or hasattr(weight, "ds_id") for weight in weights):
        raise ValueError("model must hold its weights whole, got shards: gather them for the call")
    base = unwrap(model)
    resolve_device(base.device)
    if base.dtype not in FLOAT_DTYPES:
        raise ValueError(f"model must be in float16, bfloat16 or float32, got {base.dtype}")


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    base = unwrap(model)
    sources = (base.generation_config, base.config.get_text_config(), tokenizer)
    found = [getattr(source, "eos_token_id", None) for source in sources]
    lists = [ids if isinstance(ids, list | tuple) else [ids] for ids in found if ids is not None]
    return frozenset().union(*lists)


def auto_class(config: Any, with_tower: bool) -> Any:
    """The class of transformers that builds this decoder, with its vision tower if that can run."""
    transformers = require_transformers()
    with_tower = with_tower and config.model_type in IMAGE_MODELS
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not with_tower:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise ValueError(f"{config.model_type} is not a decoder")


def _read_dtype(dtype: DType) -> torch.dtype | None:
    if dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be 'auto', 'float16', 'bfloat16' or 'float32', got {dtype!r}")
    return found


def _is_model(module: object) -> bool:
    if isinstance(module, require_transformers().PreTrainedModel):
        return True
    is_peft = any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
    return is_peft and isinstance(module, nn.Module) and unwrap(module) is not None


def _check_loaded(model: Any, dtype: torch.dtype | None, device: Device) -> None:
    if not _is_model(model):
        parts = model.named_modules() if isinstance(model, nn.Module) else ()
        inner = next((name for name, part in parts if _is_model(part)), None)
        raise TypeError(
            f"model must be a name, a folder, a transformers model or a peft model, "
            f"got {type(model).__name__}" + (f": pass its .{inner}" if inner else "")
        )
    check_weights(model)
    base = unwrap(model)
    target = resolve_device(base.device if device is None else device)
    if (target, dtype or base.dtype) != (base.device, base.dtype):
        raise ValueError(
            f"a loaded model is used as it is, in {base.dtype} on {base.device}: "
            f"call its .to() first, or leave out dtype and device"
        )


def _from_pretrained(
    source: str, dtype: DType, revision: str | None = None, with_tower: bool = True
) -> Any:
    """Qwen3.5 can be loaded with its vision tower or without, and an adapter fits only one."""
    transformers = require_transformers()
    options = {"revision": revision or "main", "trust_remote_code": False}
    with _fetching(f"the model {source}"):
        if (adapter := saved_adapter(source)) is not None:
            weights, name = adapter_weights(source), adapter.base_model_name_or_path
            with_tower = any(".language_model." in each or ".visual." in each for each in weights)
            base = _from_pretrained(name, dtype, adapter.revision, with_tower)
            return apply_adapter(base, source, weights)
        config = transformers.AutoConfig.from_pretrained(source, **options)
        model, report = auto_class(config, with_tower).from_pretrained(
            source, dtype=dtype, output_loading_info=True, **options
        )
        if missing := report["missing_keys"]:  # transformers fills them with random numbers
            raise ValueError(f"it lacks {len(missing)} of its weights, such as {min(missing)}")
    return model


def _own_tokenizer(sources: list[str], must_download: bool) -> Any:
    """The one that was saved with the adapter, or else with the model."""
    *adapters, source = dict.fromkeys(sources)
    source = next((each for each in adapters if _has_tokenizer(each)), source)
    if not source or (Path(source).is_dir() and not _has_tokenizer(source)):
        return None
    try:
        return _saved_tokenizer(source)
    except (OSError, ValueError) as error:
        if must_download and isinstance(error, ModelUnavailableError):
            raise
        warnings.warn(f"only token ids will work, with no tokenizer: {error}", stacklevel=4)
        return None


def _has_tokenizer(source: str) -> bool:
    if (folder := Path(source)).is_dir():
        return bool([*folder.glob("tokenizer*"), *folder.glob("vocab*")])
    with _fetching(f"the tokenizer {source}"):
        return bool(require_transformers().utils.has_file(source, "tokenizer_config.json"))


def _saved_tokenizer(source: str) -> Any:
    with _fetching(f"the tokenizer {source}"):
        return require_transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    """Each library under transformers has errors of its own for a damaged file."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        if isinstance(error, OSError):
            raise ModelUnavailableError(f"cannot get {what}: {reason}") from error
        raise ValueError(f"cannot load {what}: {reason}") from error
