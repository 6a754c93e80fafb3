"""A paged KV cache, and attention that reads shared prefixes once.

The names listed here, and `kvgrove.compat`, are the public API. Each is imported on first use, so
that host-side code pays for neither torch nor Triton.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Plan": "kvgrove.attn.plan.plan",
    "Planner": "kvgrove.attn.planner",
    "attention": "kvgrove.attn.ops",
    "merge_states": "kvgrove.attn.ops",
    "mla_attention": "kvgrove.attn.ops",
    "plan": "kvgrove.attn.planner",
    "warmup": "kvgrove.attn.warmup",
    "AllBlocksCleared": "kvgrove.blocks.events",
    "BlockPool": "kvgrove.blocks.pool",
    "BlockRemoved": "kvgrove.blocks.events",
    "BlockStored": "kvgrove.blocks.events",
    "OutOfBlocksError": "kvgrove.blocks.limits",
    "PrefixCache": "kvgrove.blocks.prefix_cache",
    "block_keys": "kvgrove.blocks.keys",
    "cache_ops": "kvgrove.cache_ops",
    "AsyncLLM": "kvgrove.engine.async_llm",
    "BeamSearchParams": "kvgrove.engine.params",
    "LLM": "kvgrove.engine.llm",
    "SamplingParams": "kvgrove.engine.params",
    "StructuredOutputsParams": "kvgrove.engine.params",
    "get_rope": "kvgrove.rope.build",
    "mrope_positions": "kvgrove.rope.positions",
    "rope_and_cache": "kvgrove.rope.fused",
    "rope_from_config": "kvgrove.rope.config",
    "share_prefixes": "kvgrove.training.sharing",
    "PrefixTree": "kvgrove.tree.packing",
    "pack_tree": "kvgrove.tree.packing",
    "tree_attention": "kvgrove.tree.attention",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from kvgrove import cache_ops as cache_ops
    from kvgrove.attn.ops import attention as attention
    from kvgrove.attn.ops import merge_states as merge_states
    from kvgrove.attn.ops import mla_attention as mla_attention
    from kvgrove.attn.plan.plan import Plan as Plan
    from kvgrove.attn.planner import Planner as Planner
    from kvgrove.attn.planner import plan as plan
    from kvgrove.attn.warmup import warmup as warmup
    from kvgrove.blocks.events import AllBlocksCleared as AllBlocksCleared
    from kvgrove.blocks.events import BlockRemoved as BlockRemoved
    from kvgrove.blocks.events import BlockStored as BlockStored
    from kvgrove.blocks.keys import block_keys as block_keys
    from kvgrove.blocks.limits import OutOfBlocksError as OutOfBlocksError
    from kvgrove.blocks.pool import BlockPool as BlockPool
    from kvgrove.blocks.prefix_cache import PrefixCache as PrefixCache
    from kvgrove.engine.async_llm import AsyncLLM as AsyncLLM
    from kvgrove.engine.llm import LLM as LLM
    from kvgrove.engine.params import BeamSearchParams as BeamSearchParams
    from kvgrove.engine.params import SamplingParams as SamplingParams
    from kvgrove.engine.params import StructuredOutputsParams as StructuredOutputsParams
    from kvgrove.rope.build import get_rope as get_rope
    from kvgrove.rope.config import rope_from_config as rope_from_config
    from kvgrove.rope.fused import rope_and_cache as rope_and_cache
    from kvgrove.rope.positions import mrope_positions as mrope_positions
    from kvgrove.training.sharing import share_prefixes as share_prefixes
    from kvgrove.tree.attention import tree_attention as tree_attention
    from kvgrove.tree.packing import PrefixTree as PrefixTree
    from kvgrove.tree.packing import pack_tree as pack_tree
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
