"""FlashInfer's options: those that kvgrove can ignore, those that it lacks, and its dtypes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvgrove.runtime.checks import FLOAT_DTYPES, check_float, check_int

DType = torch.dtype | str

# These steer FlashInfer's own kernels, or announce what `run` will be given.
_HINTS = {
    *("enable_pdl", "has_sinks", "kv_cache_layout", "max_sequence_kv"),
    *("max_token_per_sequence", "query_layout", "scale_mode", "uniform_q_len", "use_sinks"),
    "use_fp16_softmax",
}
# What kvgrove lacks, each with the value other than None that turns it off.
_LACKING: dict[str, object] = {
    **dict.fromkeys(("block_tables", "cum_seq_lens_q", "kv_len", "max_q_len", "page_table")),
    **dict.fromkeys(("custom_mask", "custom_mask_buf", "packed_custom_mask")),
    **dict.fromkeys(("max_item_len_ptr", "prefix_len_ptr", "token_pos_in_items_ptr")),
    **dict.fromkeys(("bmm1_scale", "bmm2_scale", "ckv_scale_arr", "kv_cache_sf", "o_scale")),
    **dict.fromkeys(
        ("jit_args", "jit_kwargs", "profiler_buffer", "q_scale", "seq_lens", "seq_lens_q")
    ),
    **dict.fromkeys(("skip_softmax", "use_profiler", "use_token_head_sf"), False),
    **dict.fromkeys(("uses_spcompress", "v_sf_swizzled", "variant_owns_mask"), False),
    "output_scale": "none",
    "pos_encoding_mode": "NONE",
    "skip_softmax_threshold_scale_factor": 0,
    "token_pos_in_items_len": 0,
    "window_right": 0,
}


def refuse(others: Mapping[str, object], **named: object) -> None:
    """Raise for any option that would change the result, or that FlashInfer does not have."""
    for name, value in {**named, **others}.items():
        if name in _HINTS:
            continue
        if name not in _LACKING:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if not isinstance(value, str | int | float | None) or value not in (None, _LACKING[name]):
            shown = "a tensor" if isinstance(value, Tensor) else f"{value!r:.60}"
            raise ValueError(f"{name} is not supported by kvgrove, got {shown}")


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def window_of(window_left: int) -> int | None:
    """kvgrove's window counts the query too."""
    return check_int("window_left", window_left, -1) + 1 or None


class Settings(NamedTuple):
    """What `plan` is told, and only `run` uses."""

    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    scale: float
    softcap: float | None

    def check_dtypes(self, q: Tensor, cache: Tensor) -> None:
        for name, tensor, planned in (("q", q, self.q_dtype), ("kv", cache, self.kv_dtype)):
            if isinstance(tensor, Tensor) and tensor.dtype != planned:
                raise ValueError(
                    f"plan() was told {name}_data_type={planned}, but run() got {tensor.dtype}"
                )


def check_settings(
    q_data_type: DType,
    kv_data_type: DType | None,
    head_dim: int,
    sm_scale: float | None,
    logits_soft_cap: float | None = None,
    **output: DType | None,  # by the name that the caller has for it
) -> Settings:
    q_dtype = _dtype("q_data_type", q_data_type, *FLOAT_DTYPES)
    stored = (q_dtype, torch.float8_e4m3fn, torch.float8_e5m2)
    for name, dtype in output.items():
        _dtype(name, dtype or q_dtype, q_dtype)
    usual_scale = check_int("head_dim", head_dim, 1) ** -0.5
    softcap = 0 if logits_soft_cap is None else check_float("logits_soft_cap", logits_soft_cap)
    return Settings(
        q_dtype,
        _dtype("kv_data_type", kv_data_type or q_dtype, *stored),
        check_float("sm_scale", usual_scale if sm_scale is None else sm_scale),
        softcap if softcap > 0 else None,
    )


def _dtype(name: str, given: DType, *allowed: torch.dtype) -> torch.dtype:
    dtype: torch.dtype = vars(torch).get(given, given) if isinstance(given, str) else given
    check_choice(name, dtype, *allowed)
    return dtype
