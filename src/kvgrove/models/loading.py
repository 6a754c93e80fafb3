"""A model and its tokenizer, from a name, a folder or the caller's own objects."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
        parts = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        inner = [name for name, part in parts if isinstance(part, transformers.PreTrainedModel)]
        raise TypeError(
            f"model must be a name, a folder or a transformers model, got {type(model).__name__}"
            + (f": pass its .{inner[0]}" if inner else "")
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


def load_tokenizer(tokenizer: Any, model: Any, must_download: bool) -> Any:
    """By default the one that was saved with the model, or None if there is none."""
    transformers = require_transformers()
    if isinstance(tokenizer, str | os.PathLike):
        return _saved_tokenizer(os.fspath(tokenizer))
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase | None):
        raise TypeError(
            f"tokenizer must be a name, a folder or a transformers tokenizer, "
            f"got {type(tokenizer).__name__}"
        )
    if tokenizer is not None or not (source := model.name_or_path):
        return tokenizer
    folder = Path(source)
    if folder.is_dir() and not [*folder.glob("tokenizer*"), *folder.glob("vocab*")]:
        return None
    try:
        return _saved_tokenizer(source)
    except (OSError, ValueError) as error:
        if must_download and isinstance(error, ModelUnavailableError):
            raise
        warnings.warn(f"only token ids will work, with no tokenizer: {error}", stacklevel=4)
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
    with _fetching(f"the model {source}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForCausalLM
        elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
        else:
            raise ValueError(f"{config.model_type} is not a decoder")
        model, report = loader.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        if missing := report["missing_keys"]:  # transformers fills them with random numbers
            raise ValueError(f"it lacks {len(missing)} of its weights, such as {min(missing)}")
    return model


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
