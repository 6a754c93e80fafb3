"""A model and its tokenizer, from a name, a folder or the caller's own objects."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.checks import FLOAT_DTYPES
from kvgrove.runtime.extras import require

DType = torch.dtype | str
Device = torch.device | str | int | None


class ModelUnavailableError(OSError):
    """The model's files could not be found or downloaded."""


def require_transformers() -> Any:
    """Imported late, so that `kvgrove.LLM` can be named without the `models` extra."""
    require("transformers", "generation")
    import transformers

    return transformers


def load_model(model: Any, dtype: DType, device: Device) -> Any:
    """A model that is loaded already is never moved or cast, since its owner may be training it."""
    transformers, wanted = require_transformers(), _read_dtype(dtype)
    if isinstance(model, str | os.PathLike):
        target = resolve_device(device)
        usual = torch.float32 if target.type == "cpu" else "auto"
        return _from_pretrained(os.fspath(model), wanted or usual).to(target)
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a name, a folder or a transformers model, got {type(model).__name__}"
        )
    if len(places := {str(weight.device) for weight in model.parameters()}) > 1:
        raise ValueError(f"model must be on one device, got {' and '.join(sorted(places))}")
    if model.dtype not in FLOAT_DTYPES:
        raise ValueError(f"model must be in float16, bfloat16 or float32, got {model.dtype}")
    target = resolve_device(model.device if device is None else device)
    if (target, wanted or model.dtype) != (model.device, model.dtype):
        raise ValueError(
            f"a loaded model is used as it is, in {model.dtype} on {model.device}: "
            f"call its .to() first, or leave out dtype and device"
        )
    return model


def load_tokenizer(tokenizer: Any, model: Any) -> Any:
    """By default the one that was saved with the model, or None if there is none."""
    load = require_transformers().AutoTokenizer.from_pretrained
    if isinstance(tokenizer, str | os.PathLike):
        return load(tokenizer, trust_remote_code=False)
    if tokenizer is not None or not (source := model.name_or_path):
        return tokenizer
    folder = Path(source)
    if folder.is_dir() and not [*folder.glob("tokenizer*"), *folder.glob("vocab*")]:
        return None
    try:
        return load(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        warnings.warn(f"only token ids will work, with no tokenizer: {error}", stacklevel=3)
        return None


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    sources = (model.generation_config, model.config.get_text_config(), tokenizer)
    found = [getattr(source, "eos_token_id", None) for source in sources]
    lists = [ids if isinstance(ids, list | tuple) else [ids] for ids in found if ids is not None]
    return frozenset().union(*lists)


def _read_dtype(dtype: DType) -> torch.dtype | None:
    if dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be 'auto', 'float16', 'bfloat16' or 'float32', got {dtype!r}")
    return found


def _from_pretrained(source: str, dtype: DType) -> Any:
    transformers = require_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForCausalLM
        elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        else:
            raise ValueError(f"cannot run {source}: {config.model_type} is not a decoder")
        return loader.from_pretrained(source, dtype=dtype, trust_remote_code=False)
    except OSError as error:
        reason = " ".join(str(error).split())
        raise ModelUnavailableError(f"cannot get the model {source}: {reason}") from error
