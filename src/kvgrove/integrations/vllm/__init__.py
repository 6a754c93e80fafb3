"""kvgrove as vLLM's attention backend: `vllm serve MODEL --attention-backend CUSTOM`.

vLLM calls `register` in each of its processes, whichever backend is selected. So this file only
names the backend, and the rest is imported when vLLM asks for it.
"""

import warnings
from importlib import import_module
from typing import Any

_SUPPORTED = "0.35"


def register() -> None:
    """Offer the backend as CUSTOM, unless another has taken that name."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        warnings.warn(_wrong_version(), stacklevel=1)
        return
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.KvgroveBackend")


def __getattr__(name: str) -> Any:
    if name != "KvgroveBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not import_module("vllm").__version__.startswith(f"{_SUPPORTED}."):
        raise ImportError(_wrong_version())
    return import_module(f"{__name__}.backend").KvgroveBackend


def _wrong_version() -> str:
    found = import_module("vllm").__version__
    return f"kvgrove's attention backend needs vLLM {_SUPPORTED}, got {found}"
