"""What a backend is given, and what it provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvgrove.attn.plan.plan import PlanData
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, TileConfig
from kvgrove.attn.plan.tables import partial_width
from kvgrove.runtime import internals
from kvgrove.runtime.gpu import Gpu


class AttentionArgs(NamedTuple):
    """A call of `attention` or `mla_attention`. The comments say what checked ones hold."""

    q: Tensor  # [tokens, q_heads, head_dim], or MLA's q_nope
    k: Tensor  # [blocks, block_size, kv_heads, head_dim], or MLA's [blocks, block_size, latent]
    v: Any  # a tensor like K; None for MLA, whose keys are its values
    scale: Any  # a positive float
    softcap: Any  # a float: 0 for none
    sinks: Tensor | None  # dense
    k_scale: Any  # of an FP8 cache: a float, or a tensor with one for all KV heads or for each
    v_scale: Any
    out: Tensor | None
    return_lse: bool
    mla: bool = False
    q_pe: Any = None  # MLA's rotary parts, unless they are empty
    k_pe: Any = None

    @property
    def caches(self) -> list[Tensor]:
        """K and V, or MLA's parts, each as [blocks, block_size, kv_heads, dim]."""
        if self.mla:
            return [each.unsqueeze(2) for each in (self.k, self.k_pe) if each is not None]
        return [self.k, self.v]

    @property
    def v_dim(self) -> int:
        return (self.q if self.mla else self.v).shape[-1]

    @property
    def out_strides(self) -> tuple[int, ...]:
        if self.out is None:
            return self.q.shape[1] * self.v_dim, self.v_dim, 1
        return self.out.stride()


State = tuple[Tensor, Tensor]  # an output and its LSE

# Fills `out` and any `lse`, for this layer and for later ones like it. It takes only tensors from
# the arguments that it is called with: their shapes, strides and numbers are as when it was made.
Launch = Callable[[AttentionArgs, PlanData, Tensor, Tensor | None], None]


class Backend(Protocol):
    """A module with these functions, listed in `backends.BACKENDS`."""

    def tile_configs(
        self, heads: HeadShape, options: PlanOptions, gpu: Gpu | None
    ) -> tuple[TileConfig, ...]:
        """A wide config, which suits any batch, and perhaps a narrow one. Or none, to decline."""

    def supports(self, args: AttentionArgs, plan: PlanData) -> bool:
        """Whether it can take this call. The plan may have another backend's tile config."""

    def prepare(self, args: AttentionArgs, plan: PlanData) -> Launch:
        """The plan keeps the result, which must therefore hold neither it nor any tensor."""


class KernelLaunch(ABC):
    """For a `Launch` that hands addresses to kernels: the device, the stream and the partials."""

    def __init__(self, args: AttentionArgs, plan: PlanData) -> None:
        self.device, self._index = args.q.device, args.q.device.index
        self.partial_bytes = 4 * plan.layout.partials * partial_width(args.q.shape[1], args.v_dim)

    def run(self, args: AttentionArgs, plan: PlanData, out: Tensor, lse: Tensor | None) -> None:
        if internals.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(args, plan, out, lse)
        stream, size = internals.current_stream(self._index), self.partial_bytes
        buffer = plan.buffer if stream == plan.stream else plan.buffer_for(self.device)
        if stream:  # the default one cannot be captured
            keep_if_capturing(args, plan)
        partials = internals.allocate(size, stream) if size else 0
        try:
            lse_at = 0 if lse is None else lse.data_ptr()
            self.start(args, buffer.data_ptr(), out.data_ptr(), lse_at, partials, stream)
        finally:
            if size:
                internals.free(partials)

    @abstractmethod
    def start(
        self, args: AttentionArgs, plan: int, out: int, lse: int, partials: int, stream: int
    ) -> None:
        """Queue the kernels. The four addresses are 0 where there is no such thing."""


def keep_if_capturing(args: AttentionArgs, plan: PlanData) -> None:
    """A graph holds only the plan's address. It needs the cache too, so let that own the plan."""
    if torch.cuda.is_current_stream_capturing():
        vars(args.k.untyped_storage()).setdefault("kvgrove_plans", set()).add(plan.buffer)


def stride_and_number(scale: Tensor | float) -> tuple[int, float]:
    """An FP8 scale as kernels take it: the stride from head to head, or -1 and a number."""
    if isinstance(scale, Tensor):
        return scale.stride(0) if scale.numel() > 1 else 0, 1.0
    return -1, scale
