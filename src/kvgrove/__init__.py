"""A paged KV cache, and attention that reads shared prefixes once.

The names listed here, and `kvgrove.compat`, are the public API. Each is imported on first use, so
that host-side code pays for neither torch nor Triton.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Plan": "kvgrove.attn.plans",
    "attention": "kvgrove.attn.ops",
    "merge_states": "kvgrove.attn.ops",
    "plan": "kvgrove.attn.planner",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from kvgrove.attn.ops import attention as attention
    from kvgrove.attn.ops import merge_states as merge_states
    from kvgrove.attn.planner import plan as plan
    from kvgrove.attn.plans import Plan as Plan
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kvgrove' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
