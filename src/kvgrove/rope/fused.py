"""Everything between a QKV projection and attention, in one launch."""

from torch import Tensor
from torch.compiler import is_compiling
from torch.library import custom_op

from kvgrove.cache.fp8 import Fp8Scale, choose_encoding, join_scale, split_scale
from kvgrove.cache.indices import Slots, check_slots
from kvgrove.cache.layouts import headed_cache
from kvgrove.cache.transfer import check_rows, write_torch
from kvgrove.rope.checks import check_in_place, check_inputs, is_batched
from kvgrove.rope.module import RotaryEmbedding
from kvgrove.rope.rotation import Norm, Pairing, rotate_in_place_torch
from kvgrove.runtime.autograd import refuse_backward
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import FLOAT_DTYPES, check_float, check_tensor
from kvgrove.runtime.compiled import writing
from kvgrove.runtime.replay import Launch, Replayable


def rope_and_cache(
    rope: RotaryEmbedding,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Slots,
    kv_cache_dtype: str = "auto",
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
    *,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Normalise and rotate `query` and `key` in place, then write `key` and `value` to the cache.

    `positions` is [tokens], or [3, tokens] for M-RoPE. The tensors are [tokens, heads, dim] or
    [tokens, heads * dim]. A norm weight, [head_size], turns on an RMSNorm over each head. The
    cache arguments are those of `reshape_and_cache_flash` or `reshape_and_cache`. Tokens with no
    slot are rotated but not cached. Returns `query` and `key`.
    """
    if not isinstance(rope, RotaryEmbedding):
        raise TypeError(f"rope must come from get_rope or rope_from_config, got {type(rope)}")
    rotation = (positions, rope._waves(positions), query, key, q_norm_weight, k_norm_weight)
    write = (value, key_cache, value_cache, slot_mapping)
    written = (query, key, key_cache, value_cache)
    if is_compiling():
        scales = (*split_scale(k_scale), *split_scale(v_scale))
        with writing(*written):
            _fused_op(*rotation, *write, *scales, rope._pairing.numbers(), eps, kv_cache_dtype)
    else:
        _rotate_and_write(*rotation, *write, k_scale, v_scale, rope._pairing, eps, kv_cache_dtype)
    read = (value, q_norm_weight, k_norm_weight, k_scale, v_scale)
    refuse_backward("rope_and_cache", read, written)
    return query, key


@Replayable
def _rotate_and_write(
    positions: Tensor,
    waves: Tensor,
    query: Tensor,
    key: Tensor,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Slots,
    k_scale: Fp8Scale,
    v_scale: Fp8Scale,
    pairing: Pairing,
    eps: float,
    kv_cache_dtype: str,
) -> Launch | None:
    if is_batched(positions, pairing):
        raise ValueError(f"positions must have shape [tokens], got {list(positions.shape)}")
    check_inputs(pairing, positions, query, key)
    check_in_place(query, key)
    cache = headed_cache(key_cache, value_cache)
    device, size = cache.device, pairing.head_size
    if cache.k_layout.dim != size:
        raise ValueError(f"key_cache must hold heads of size {size}, got {cache.k_layout.dim}")
    slots = check_slots(slot_mapping, cache)
    count = slots.numel()
    check_rows("key", key, cache.k_layout, FLOAT_DTYPES, device, count)
    check_rows("value", value, cache.v_layout, (key.dtype,), device, count)
    if value.numel() and value.data_ptr() in (query.data_ptr(), key.data_ptr()):
        raise ValueError("value must not be the same memory as query or key, which are rotated")
    encoding = choose_encoding("key", key.dtype, cache, kv_cache_dtype, k_scale, v_scale)
    if q_norm_weight is not None:
        check_tensor("q_norm_weight", q_norm_weight, (size,), FLOAT_DTYPES, device)
        q_norm_weight = q_norm_weight.contiguous()
    if k_norm_weight is not None:
        check_tensor("k_norm_weight", k_norm_weight, (size,), FLOAT_DTYPES, device)
        k_norm_weight = k_norm_weight.contiguous()
    if isinstance(eps, Tensor):  # a replay would not see its value change
        raise TypeError("eps must be a number, got a tensor")
    if (eps := check_float("eps", eps)) < 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")

    norm = Norm(q_norm_weight, k_norm_weight, eps)
    rotation = (positions, waves, pairing, query, key, norm)
    if uses_triton(device):
        from kvgrove.rope import kernels

        return kernels.rotate(*rotation, (value, cache, slots), encoding)
    rotate_in_place_torch(*rotation)
    write_torch(key, value, cache, slots, encoding)
    return None


@custom_op("kvgrove::rope_and_cache", mutates_args=("query", "key", "key_cache", "value_cache"))
def _fused_op(
    positions: Tensor,
    waves: Tensor,
    query: Tensor,
    key: Tensor,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scales: Tensor | None,
    k_scale: float | None,
    v_scales: Tensor | None,
    v_scale: float | None,
    fields: list[int],
    eps: float,
    kv_cache_dtype: str,
) -> None:
    rotation = (positions, waves, query, key, q_norm_weight, k_norm_weight)
    write = (value, key_cache, value_cache, slot_mapping)
    scales = (join_scale(k_scales, k_scale), join_scale(v_scales, v_scale))
    _rotate_and_write(*rotation, *write, *scales, Pairing.from_numbers(fields), eps, kv_cache_dtype)
