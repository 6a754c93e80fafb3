"""kvgrove as vLLM's attention backend: `vllm serve MODEL --attention-backend KVGROVE`.

vLLM calls `register` in each of its processes, whichever backend is selected. So this file only
names the backends, and the rest is imported when vLLM asks for one.

backend.py   the classes that vLLM asks of KVGROVE; mla.py has those of KVGROVE_MLA
support.py   what both declare, and the limits that both plan for
refusals.py  for what neither can do, the flag that gets round it
planning.py  a step's plans; spans.py adds those for images
layer.py     a layer's write and attention
savings.py   the line in the log

The last five need no vLLM.
"""

import re
import warnings
from functools import partial
from importlib import import_module
from typing import Any

_OLDEST, _NEWEST = (0, 35), (0, 36)  # that are tested
_NAMES = {"KVGROVE": "KvgroveBackend", "KVGROVE_MLA": "KvgroveMLABackend"}
_MODULES = {"KvgroveBackend": "backend", "KvgroveMLABackend": "mla"}


def register() -> None:
    """Add the two names, and offer KVGROVE as CUSTOM too, unless another has taken that."""
    try:
        _check_version()
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        for name in _NAMES:
            _member(name)
        if not AttentionBackendEnum.CUSTOM.is_overridden():
            register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.KvgroveBackend")
    except (ImportError, AttributeError) as error:  # vLLM's own backends must still start
        warnings.warn(_cannot_run(error), stacklevel=1)


def _member(name: str) -> Any:
    """A name's member of vLLM's enum, which is added if it is not there."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if name not in AttentionBackendEnum.__members__:
        register_backend(name, f"{__name__}.{_NAMES[name]}")
        # A spawned process unpickles its config before it loads plug-ins.
        AttentionBackendEnum[name].__reduce_ex__ = partial(_reduce, name)
    return AttentionBackendEnum[name]


def _reduce(name: str, protocol: int) -> tuple[Any, ...]:
    return _member, (name,)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        tested = _check_version()
        backend = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        _member(backend.get_name())
    except (ImportError, AttributeError) as error:
        raise ImportError(_cannot_run(error)) from error
    if not tested:
        import_module(f"{__name__}.support").logger.warning_once(
            "kvgrove is tested with vLLM %s, and this is %s.", _tested(), _version()
        )
    return backend


def _check_version() -> bool:
    """Refuse a release that is known to be too old. Returns whether this one is tested."""
    numbers = re.match(r"(\d+)\.(\d+)", _version())
    if not numbers or ".dev" in _version():  # a build from source may have any number
        return False
    if (release := (int(numbers[1]), int(numbers[2]))) < _OLDEST:
        raise ImportError("it is too old")
    return release <= _NEWEST


def _cannot_run(error: Exception) -> str:
    return f"kvgrove is tested with vLLM {_tested()}, and cannot run in {_version()}: {error}"


def _tested() -> str:
    return "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)


def _version() -> str:
    return str(import_module("vllm").__version__)
