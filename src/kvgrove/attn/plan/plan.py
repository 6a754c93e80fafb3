"""`Plan`, which users hold, and `PlanData`, which is inside it."""

import struct
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from kvgrove.attn.plan.spec import HeadShape, PlanOptions, PlanSpec, TileConfig
from kvgrove.attn.plan.tables import (
    HEADER_FAULTS,
    HEADER_STATS,
    HEADER_WIDTH,
    PlanLayout,
)
from kvgrove.runtime import internals
from kvgrove.runtime.replay import LaunchCache

_RECORDS = (HeadShape, PlanOptions, TileConfig, PlanLayout)
_NUMBERS = struct.Struct(f"{sum(len(kind._fields) for kind in _RECORDS)}q")


@dataclass(frozen=True)
class PlanStats:
    """Tokens of KV, for one head of one layer."""

    attended: int  # what each row's queries see, added up: what attention without sharing reads
    distinct: int  # with each shared prefix counted once: the least that can be read
    loaded: int  # what this plan reads


class PlanData:
    """A plan's buffer, and what the host knows of it."""

    def __init__(
        self,
        spec: PlanSpec,
        layout: PlanLayout,
        buffer: torch.Tensor,
        devices: tuple[torch.device, ...],
        stats: PlanStats | None = None,
    ) -> None:
        self.spec = spec
        self.buffer = buffer
        self.devices = devices  # where a call's tensors may be
        self.stream = 0  # that the buffer was allocated on
        if buffer.is_cuda:
            self.stream = internals.current_stream(buffer.get_device())
        self.describe(layout, stats)

    def describe(self, layout: PlanLayout, stats: PlanStats | None) -> None:
        """Say what the buffer now holds. There are no `stats` if only the GPU knows them."""
        self.layout, self.stats = layout, stats
        self.launches: LaunchCache[Any] = LaunchCache()  # which `dispatch` fills
        # As a tensor, these numbers can change without making torch.compile start again.
        heads, options, config = self.spec
        numbers = _NUMBERS.pack(*heads, *options, *config, *layout)
        self.numbers = torch.frombuffer(bytearray(numbers), dtype=torch.int64)

    @classmethod
    def restore(cls, buffer: torch.Tensor, numbers: torch.Tensor) -> "PlanData":
        """The plan that these two tensors came from."""
        values = iter(numbers.tolist())
        heads, options, config, layout = (list(islice(values, len(k._fields))) for k in _RECORDS)
        spec = PlanSpec(HeadShape(*heads), PlanOptions(*options), TileConfig(*config))
        plan = cls(spec, PlanLayout(*layout), buffer, (buffer.device, torch.device("cpu")))
        plan.stream = -1  # unknown
        return plan

    def buffer_for(self, device: torch.device) -> torch.Tensor:
        """The buffer, safe to read on the current stream even if the plan is freed first."""
        buffer = self.buffer.to(device)
        if buffer.is_cuda and internals.current_stream(device.index) != self.stream:
            buffer.record_stream(torch.cuda.current_stream(device))
        return buffer

    def merge_depth(self, tokens: int) -> int:
        """The most partials in one merge. A graph needs a guess: a full tile for every worker."""
        if not self.layout.fixed:
            return self.layout.merge_depth
        return self.layout.workers * self.spec.config.queries_per_tile(self.spec.heads) // tokens


class Plan:
    """How to attend over one batch. `kvgrove.plan` makes it, and every layer can use it.

    It holds a copy of what it needs from the block table, and is never changed by use.
    """

    def __init__(self, data: PlanData) -> None:
        self._data = data

    @property
    def stats(self) -> PlanStats:
        """The tokens attended, distinct and loaded. Waits for the GPU if it did the planning."""
        if self._data.stats is not None:
            return self._data.stats
        header = self._data.buffer[:HEADER_WIDTH].cpu().numpy()
        if faults := header[HEADER_FAULTS]:
            raise ValueError(
                f"the seq_lens or query_lens of {faults} rows were negative, or beyond the row, "
                "the table or the Planner's capacity; KVGROVE_CHECK_INDICES=1 names them"
            )
        return PlanStats(*header.view(np.int64)[HEADER_STATS : HEADER_STATS + 3].tolist())

    def __repr__(self) -> str:
        return f"Plan(on {self._data.devices[0]}, {self._data.stats or 'made there'})"


def unwrap(plan: Plan) -> PlanData:
    """What is inside a plan that a user has passed."""
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from kvgrove.plan, got {type(plan).__name__}")
    return plan._data
