"""What PAT compiles: its fast planner, and the attention call."""

from typing import Any

import torch

import kvgrove as kg
from kvgrove.attn.planning.inputs import Indices, check_batch
from kvgrove.compat.prefix_attn._items import Tiles, recover_batch
from kvgrove.compat.prefix_attn.data_class import Device, KernelInfo
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.checks import FLOAT_DTYPES, check_int, check_tensor

_USUAL_HEAD_DIM = 128


class PrefixTreeCPP:
    """A batch and its `kvgrove.Plan`.

    PAT never tells the tree the head size. So `to_gpu` plans for the usual one, and the first
    attention call plans again if its tensors have any other shape.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = check_int("block_size", block_size, 1)
        self._batch: tuple[Indices, Indices] | None = None
        self._heads = (8, 8)
        self._plans: dict[tuple[int, int, int, torch.device], kg.Plan] = {}

    def build_radix_tree(self, seq_lens: Indices, block_table: Indices) -> None:
        """Take a copy of a batch, in place of any earlier one."""
        table, lengths = check_batch(block_table, seq_lens, self.block_size)
        self._batch, self._plans = (table.copy(), lengths), {}

    def pack_schedule(
        self,
        MNWs: Tiles | None = None,
        HRatio: int = 1,
        kvHead: int = 8,
        use_compute_model: bool = False,
    ) -> None:
        """Note the head counts. kvgrove chooses its own tiles, so the rest changes nothing."""
        self._heads = check_int("HRatio", HRatio, 1) * check_int("kvHead", kvHead, 1), kvHead

    @property
    def kernel_info(self) -> "_Uploader":
        return _Uploader(self)

    def _plan(self, q_heads: int, kv_heads: int, head_dim: int, device: torch.device) -> kg.Plan:
        if self._batch is None:
            raise ValueError("the tree is empty: call build_radix_tree first")
        if (key := (q_heads, kv_heads, head_dim, device)) not in self._plans:
            self._plans[key] = kg.plan(
                *self._batch,
                num_q_heads=q_heads,
                num_kv_heads=kv_heads,
                head_dim=head_dim,
                block_size=self.block_size,
                device=device,
            )
        return self._plans[key]


class _Uploader:
    def __init__(self, tree: PrefixTreeCPP) -> None:
        self._tree = tree

    def to_gpu(self, device: Device) -> None:
        self._tree._plan(*self._tree._heads, _USUAL_HEAD_DIM, resolve_device(device))


def prefix_attn_with_kvcache(
    q: torch.Tensor,
    k_cache_paged: torch.Tensor,
    v_cache_paged: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Fill `out` with decode attention. q and `out` are [batch, 1, q_heads, head_dim].

    After the caches come `tree, softmax_scale, out`. The tree is a `PrefixTreeCPP`, a `KernelInfo`,
    or that class's fields one by one. Only a `PrefixTreeCPP` keeps its plan between calls.
    """
    bind = _bind_tree if len(args) + len(kwargs) <= 4 else _bind_fields
    try:
        tree, scale, out = bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(str(error).replace(bind.__name__, "prefix_attn_with_kvcache")) from None
    check_tensor("q", q, ("batch", 1, "q_heads", "head_dim"), FLOAT_DTYPES)
    check_tensor("out", out, q.shape, (q.dtype,))
    check_tensor("k_cache_paged", k_cache_paged, ("blocks", "size", "heads", "dim"), (q.dtype,))
    rows, _, q_heads, head_dim = q.shape
    _, block_size, kv_heads, _ = k_cache_paged.shape

    if isinstance(tree, KernelInfo):
        table, lengths = recover_batch(tree, rows, block_size)
        tree = PrefixTreeCPP(block_size)
        tree.build_radix_tree(lengths, table)
    if not isinstance(tree, PrefixTreeCPP):
        raise TypeError(f"tree must be a PrefixTreeCPP or a KernelInfo, got {type(tree).__name__}")
    plan = tree._plan(q_heads, kv_heads, head_dim, q.device)
    kg.attention(q[:, 0], k_cache_paged, v_cache_paged, plan, scale, out=out[:, 0])


def _bind_tree(
    tree: object, softmax_scale: float, out: torch.Tensor, timing_: object = None
) -> tuple[object, float, torch.Tensor]:
    return tree, softmax_scale, out


def _bind_fields(
    num_split_per_seq: Any,
    query_tables: list[Any],
    block_tables: list[Any],
    num_seqs_per_CTAs: list[Any],
    CTA_ranks: list[Any],
    kv_in_CTAs: list[Any],
    MNW: list[list[int]],
    max_split_per_seq: int,
    max_seqs_in_CTA: int,
    max_blocks_in_CTA: int,
    softmax_scale: float,
    out: torch.Tensor,
    timing_: object = None,
) -> tuple[object, float, torch.Tensor]:
    items = (query_tables, block_tables, num_seqs_per_CTAs, CTA_ranks, kv_in_CTAs)
    return KernelInfo(*items, MNW, num_split_per_seq), softmax_scale, out
