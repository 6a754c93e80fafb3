"""A dictionary of RoPE parameters, read so that no key goes unnoticed."""

from collections.abc import Mapping
from typing import Any

from kvgrove.runtime.checks import check_float

_LEGACY_TYPES = {"mrope": "default", "su": "longrope"}
_LEGACY_KEYS = {"interleaved": "mrope_interleaved"}


def modernise(name: str, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of `parameters` in today's spelling, without None values or a default type."""
    if parameters is None:
        return {}
    if not isinstance(parameters, Mapping):
        raise TypeError(f"{name} must be a dict or None, got {type(parameters).__name__}")
    found: dict[str, Any] = {}
    for key, value in parameters.items():
        put(found, _LEGACY_KEYS.get(key, key), list(value) if isinstance(value, tuple) else value)
    kinds = []
    for key in ("type", "rope_type"):
        if (kind := found.pop(key, None)) is None:
            continue
        if not isinstance(kind, str):
            raise TypeError(f"{key} in {name} must be a string, got {kind!r}")
        # The first Phi-3 checkpoints called LongRoPE "yarn".
        phi3 = kind == "yarn" and "short_factor" in found
        kinds.append("longrope" if phi3 else _LEGACY_TYPES.get(kind, kind))
    kinds = [kind for kind in kinds if kind != "default"]
    if len(set(kinds)) > 1 and set(kinds) != {"yarn", "deepseek_yarn"}:
        raise ValueError(f"type and rope_type in {name} must agree, got {kinds[0]} and {kinds[1]}")
    if kinds:
        found["rope_type"] = kinds[-1]
    return found


def merge_parameters(name: str, first: Any, second: Any) -> dict[str, Any]:
    """The keys of both, which must not contradict each other."""
    merged = modernise(name, first)
    for key, value in modernise(name, second).items():
        put(merged, key, value)
    return merged


def put(parameters: dict[str, Any], key: str, value: Any) -> None:
    """Set `key`, unless `value` is None. Two different values for one key are an error."""
    if value is None:
        return
    if (first := parameters.setdefault(key, value)) is not value and first != value:
        raise ValueError(f"{key} is given twice, as {first!r} and as {value!r}")


class Settings:
    """Hands out each key once, and `finish` refuses those that nobody asked for."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._left = dict(parameters)
        self.kind: str = self._left.pop("rope_type", "default")

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.take(key, default)) is None:
            raise ValueError(f"rope_type {self.kind!r} needs {key!r}, which is missing")
        return check_positive(key, value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.take(key, default), bool):
            raise TypeError(f"{key} must be true or false, got {value!r}")
        return value

    def finish(self) -> None:
        if self._left:
            given = ", ".join(f"{key}={value!r:.40}" for key, value in self._left.items())
            raise ValueError(
                f"rope_type {self.kind!r} cannot honour {given}; "
                "remove what does not change the rotation"
            )


def check_positive(name: str, value: Any) -> float:
    if (number := check_float(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {value!r}")
    return number
