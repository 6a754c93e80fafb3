"""Plans vLLM's batches, once a step for each group of layers. It needs no vLLM."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from kvgrove.attn.planner import Planner
from kvgrove.integrations.vllm.layer import AttentionLayer, PlanMetadata, unsupported


class Batch(Protocol):
    """What is read of vLLM's `CommonAttentionMetadata`. The tensors are on the device."""

    block_table_tensor: Tensor  # [rows, blocks]
    seq_lens: Tensor  # [rows]; 0 in the rows that pad the batch to a graph's size
    query_start_loc: Tensor  # [rows + 1]
    causal: bool | Tensor


class StepPlanner:
    """Plans for layers that have one block table. `options` are those of `kvgrove.Planner`.

    Without its hybrid cache manager, vLLM gives one table to layers with different windows.
    """

    def __init__(self, layers: Iterable[AttentionLayer], **options: Any) -> None:
        shapes = dict.fromkeys(layer.shape for layer in layers)
        self._planners = {shape: Planner(**shape._asdict(), **options) for shape in shapes}

    def plan(self, batch: Batch) -> PlanMetadata:
        """Rewrite the plans in place, which is how captured graphs come to see them."""
        if batch.causal is not True:
            raise unsupported("non-causal attention")
        rows = (batch.block_table_tensor, batch.seq_lens, batch.query_start_loc.diff())
        return PlanMetadata(
            {shape: planner.plan(*rows) for shape, planner in self._planners.items()}
        )
