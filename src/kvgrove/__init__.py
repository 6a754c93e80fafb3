"""A paged KV cache, and attention that reads shared prefixes once.

The names listed here, and `kvgrove.compat`, are the public API. Each is imported on first use, so
that host-side code pays for neither torch nor Triton.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES: dict[str, str] = {
    "cache_ops": "kvgrove.cache_ops",
    "get_rope": "kvgrove.rope.build",
    "mrope_positions": "kvgrove.rope.positions",
    "rope_and_cache": "kvgrove.rope.fused",
    "rope_from_config": "kvgrove.rope.config",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from kvgrove import cache_ops as cache_ops
    from kvgrove.rope.build import get_rope as get_rope
    from kvgrove.rope.config import rope_from_config as rope_from_config
    from kvgrove.rope.fused import rope_and_cache as rope_and_cache
    from kvgrove.rope.positions import mrope_positions as mrope_positions
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kvgrove' has no attribute {name!r}")
        home = import_module(_HOMES[name])
        is_module = home.__name__ == f"{__name__}.{name}"
        value = globals()[name] = home if is_module else getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
