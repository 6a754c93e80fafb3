"""The ops that move single tokens in and out of a paged cache.

Slot s is offset s % block_size of block s // block_size. A negative slot is skipped. Keys and
values may have any strides, and more rows than there are slots; the extra rows are left alone.
"""

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_compiling
from torch.library import custom_op

from kvgrove.cache import layouts
from kvgrove.cache.fp8 import Fp8Scale, choose_encoding, join_scale, split_scale
from kvgrove.cache.indices import Slots, check_slots
from kvgrove.cache.layouts import CACHE_DTYPES, Cache, Names
from kvgrove.cache.transfer import check_tokens, gather, write
from kvgrove.runtime.autograd import refuse_backward
from kvgrove.runtime.checks import check_tensor, check_writable
from kvgrove.runtime.compiled import writing
from kvgrove.runtime.replay import Launch, Replayable

_KEY_VALUE = ("key", "value")


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Slots,
    kv_cache_dtype: str = "auto",
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
) -> None:
    """Write `key` and `value`, each [tokens, heads, dim], into an x-packed cache.

    `key_cache` is [blocks, heads, dim / x, block_size, x] and `value_cache` is
    [blocks, heads, dim, block_size]. The other arguments are as in `reshape_and_cache_flash`.
    """
    tensors = (key, value, key_cache, value_cache)
    if is_compiling():
        scales = (*split_scale(k_scale), *split_scale(v_scale))
        with writing(key_cache, value_cache):
            _write_op(*tensors, *scales, slot_mapping, kv_cache_dtype, packed=True)
    else:
        _write(*tensors, k_scale, v_scale, slot_mapping, kv_cache_dtype, layouts.packed_cache)
    refuse_backward("reshape_and_cache", (key, value, k_scale, v_scale), tensors[2:])


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Slots,
    kv_cache_dtype: str = "auto",
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
) -> None:
    """Write `key` and `value`, each [tokens, heads, dim], at the slots in `slot_mapping`.

    The caches are shaped [blocks, block_size, heads, dim], with NHD, HND or fused strides.
    `kv_cache_dtype="auto"` copies bits. "fp8", "fp8_e4m3" and "fp8_e5m2" store value / scale,
    saturating; a scale is a number, or a float32 tensor with one element or one for each head.
    """
    tensors = (key, value, key_cache, value_cache)
    if is_compiling():
        scales = (*split_scale(k_scale), *split_scale(v_scale))
        with writing(key_cache, value_cache):
            _write_op(*tensors, *scales, slot_mapping, kv_cache_dtype, packed=False)
    else:
        _write(*tensors, k_scale, v_scale, slot_mapping, kv_cache_dtype, layouts.nhd_cache)
    refuse_backward("reshape_and_cache_flash", (key, value, k_scale, v_scale), tensors[2:])


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Slots,
    kv_cache_dtype: str = "auto",
    scale: Fp8Scale = None,
) -> None:
    """Write `kv_c` [tokens, latent_dim] and `k_pe` [tokens, rotary_dim] side by side.

    `kv_cache` is [blocks, block_size, latent_dim + rotary_dim]. One scale serves both parts.
    """
    if is_compiling():
        with writing(kv_cache):
            _write_mla_op(kv_c, k_pe, kv_cache, *split_scale(scale), slot_mapping, kv_cache_dtype)
    else:
        _write_mla(kv_c, k_pe, kv_cache, kv_cache, scale, scale, slot_mapping, kv_cache_dtype)
    refuse_backward("concat_and_cache_mla", (kv_c, k_pe, scale), (kv_cache,))


def gather_cached_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Slots,
    kv_cache_dtype: str = "auto",
    k_scale: Fp8Scale = None,
    v_scale: Fp8Scale = None,
) -> None:
    """Read the slots in `slot_mapping` into `key` and `value`, undoing any FP8 scale.

    The caches are as any of the writes takes them, and their rank tells the layout. For MLA, `key`
    gets the latent and `value` the rotary part. Pass the two parts of the cache, or pass it whole
    with `value_cache=None`; `k_scale` then serves both unless `v_scale` is given.
    """
    if joined := value_cache is None:
        v_scale = k_scale if v_scale is None else v_scale
    tensors = (key, value, key_cache, key_cache if value_cache is None else value_cache)
    if is_compiling():
        scales = (*split_scale(k_scale), *split_scale(v_scale))
        with writing(key, value):
            _gather_op(*tensors, *scales, slot_mapping, kv_cache_dtype, joined)
    else:
        _gather(*tensors, k_scale, v_scale, slot_mapping, kv_cache_dtype, joined)
    refuse_backward("gather_cached_kv", (key_cache, value_cache, k_scale, v_scale), (key, value))


@Replayable
def _write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Fp8Scale,
    v_scale: Fp8Scale,
    slot_mapping: Slots,
    kv_cache_dtype: str,
    describe: Callable[[Tensor, Tensor], Cache],
) -> Launch | None:
    cache = describe(key_cache, value_cache)
    slots = check_slots(slot_mapping, cache)
    check_tokens(_KEY_VALUE, key, value, cache, slots.numel())
    encoding = choose_encoding("key", key.dtype, cache, kv_cache_dtype, k_scale, v_scale)
    return write(key, value, cache, slots, encoding)


@Replayable
def _write_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    _same_cache: Tensor,
    scale: Fp8Scale,
    _same_scale: Fp8Scale,
    slot_mapping: Slots,
    kv_cache_dtype: str,
) -> Launch | None:
    names = ("kv_c", "k_pe")
    cache = layouts.joined_mla_cache("kv_cache", kv_cache, *_mla_widths(names, kv_c, k_pe))
    slots = check_slots(slot_mapping, cache)
    check_tokens(names, kv_c, k_pe, cache, slots.numel())
    encoding = choose_encoding("kv_c", kv_c.dtype, cache, kv_cache_dtype, scale, scale, "scale")
    return write(kv_c, k_pe, cache, slots, encoding)


@Replayable
def _gather(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scale: Fp8Scale,
    v_scale: Fp8Scale,
    slot_mapping: Slots,
    kv_cache_dtype: str,
    joined: bool,
) -> Launch | None:
    if joined:
        widths = _mla_widths(_KEY_VALUE, key, value)
        cache = layouts.joined_mla_cache("key_cache", key_cache, *widths)
    elif isinstance(key_cache, Tensor) and key_cache.ndim == 3:
        cache = layouts.split_mla_cache(key_cache, value_cache)
    else:
        cache = layouts.headed_cache(key_cache, value_cache)
    slots = check_slots(slot_mapping, cache)
    check_tokens(_KEY_VALUE, key, value, cache, slots.numel())
    check_writable("key", key)
    check_writable("value", value)
    encoding = choose_encoding("key", key.dtype, cache, kv_cache_dtype, k_scale, v_scale)
    return gather(key, value, cache, slots, encoding)


@custom_op("kvgrove::write_kv", mutates_args=("key_cache", "value_cache"))
def _write_op(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scales: Tensor | None,
    k_scale: float | None,
    v_scales: Tensor | None,
    v_scale: float | None,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    packed: bool,
) -> None:
    scales = (join_scale(k_scales, k_scale), join_scale(v_scales, v_scale))
    describe = layouts.packed_cache if packed else layouts.nhd_cache
    _write(key, value, key_cache, value_cache, *scales, slot_mapping, kv_cache_dtype, describe)


@custom_op("kvgrove::write_mla", mutates_args=("kv_cache",))
def _write_mla_op(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    scales: Tensor | None,
    scale: float | None,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
) -> None:
    either = join_scale(scales, scale)
    _write_mla(kv_c, k_pe, kv_cache, kv_cache, either, either, slot_mapping, kv_cache_dtype)


@custom_op("kvgrove::gather_kv", mutates_args=("key", "value"))
def _gather_op(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    k_scales: Tensor | None,
    k_scale: float | None,
    v_scales: Tensor | None,
    v_scale: float | None,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    joined: bool,
) -> None:
    scales = (join_scale(k_scales, k_scale), join_scale(v_scales, v_scale))
    _gather(key, value, key_cache, value_cache, *scales, slot_mapping, kv_cache_dtype, joined)


def _mla_widths(names: Names, latent: Tensor, rotary: Tensor) -> tuple[int, int]:
    for name, part in zip(names, (latent, rotary), strict=True):
        if not isinstance(part, Tensor) or part.ndim not in (2, 3):  # 3: with an axis of one head
            check_tensor(name, part, ("tokens", "width"), CACHE_DTYPES)
    return latent.shape[-1], rotary.shape[-1]
