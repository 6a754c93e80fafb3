"""`get_rope`, in both of vLLM's spellings."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kvgrove.rope.module import RotaryEmbedding
from kvgrove.rope.rotation import Pairing
from kvgrove.rope.scaling import build_spectrum
from kvgrove.rope.settings import Settings, check_positive, merge_parameters, modernise, put
from kvgrove.runtime.checks import FLOAT_DTYPES, check_int

_OLDER_ORDER = (
    "rotary_dim",
    "max_position",
    "base",
    "is_neox_style",
    "rope_scaling",
    "dtype",
    "partial_rotary_factor",
    "dual_chunk_attention_config",
)
_NEWER_ORDER = (
    "max_position",
    "is_neox_style",
    "rope_parameters",
    "dtype",
    "mrope_positions_factor",
)


def get_rope(
    head_size: int,
    *positional: Any,
    rotary_dim: int | None = None,
    max_position: int | None = None,
    base: float | None = None,
    is_neox_style: bool | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    rope_parameters: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    partial_rotary_factor: float | None = None,
    dual_chunk_attention_config: None = None,
    mrope_positions_factor: int | None = None,
    max_model_len: int | None = None,
) -> RotaryEmbedding:
    """Build a rotary embedding. Both of vLLM's signatures work, by keyword or by position:

        get_rope(head_size, rotary_dim, max_position, base, is_neox_style, rope_scaling, dtype)
        get_rope(head_size, max_position, is_neox_style, rope_parameters, dtype)

    By default the whole head turns, in NeoX pairs, with base 10,000. `max_position` feeds the
    scaling formulas and is no limit. `dtype` and `mrope_positions_factor` affect only the module's
    `cos_sin_cache`. Dynamic and LongRoPE scaling depend on a sequence's length, for which
    `max_model_len` stands. Without it they serve short sequences, and refuse later positions.
    """
    given: dict[str, Any] = {
        "rotary_dim": rotary_dim,
        "max_position": max_position,
        "base": base,
        "is_neox_style": is_neox_style,
        "rope_scaling": rope_scaling,
        "rope_parameters": rope_parameters,
        "dtype": dtype,
        "partial_rotary_factor": partial_rotary_factor,
        "dual_chunk_attention_config": dual_chunk_attention_config,
        "mrope_positions_factor": mrope_positions_factor,
    }
    _name_positional(positional, given)
    head_size = check_int("head_size", head_size, 2)
    neox = True if given["is_neox_style"] is None else given["is_neox_style"]
    if not isinstance(neox, bool):
        raise TypeError(f"is_neox_style must be True or False, got {neox!r}")
    if given["dtype"] not in (None, *FLOAT_DTYPES):
        raise TypeError(f"dtype must be float16, bfloat16 or float32, got {given['dtype']!r}")
    if chunks := given["dual_chunk_attention_config"]:
        raise ValueError(f"dual_chunk_attention_config is not supported, got {chunks!r:.60}")
    max_position = check_int("max_position", given["max_position"], 1)

    scaling = modernise("rope_scaling", given["rope_scaling"])
    parameters = merge_parameters("rope_parameters", given["rope_parameters"], scaling)
    if given["base"] is not None:
        put(parameters, "rope_theta", check_positive("base", given["base"]))
    settings = Settings(parameters)
    width = _rotary_width(settings, head_size, given["rotary_dim"], given["partial_rotary_factor"])
    sections = _sections(settings.take("mrope_section"), width // 2)
    interleaved = settings.flag("mrope_interleaved", False)
    if interleaved and sections is None:
        raise ValueError("mrope_interleaved needs mrope_section, which is missing")
    spectrum = build_spectrum(settings, width, max_position)
    settings.finish()
    rows = max(max_position, spectrum.reach)
    if max_model_len is not None:
        spectrum = spectrum.fixed_at(length := check_int("max_model_len", max_model_len, 1))
        rows = max(rows, length)
    if sections:  # a video's time ids outrun its tokens
        spare = given["mrope_positions_factor"]
        rows *= 4 if spare is None else check_int("mrope_positions_factor", spare, 1)
    rows = min(rows, spectrum.switch or rows)
    _, on_height, on_width = sections or (0, 0, 0)
    pairing = Pairing(head_size, width // 2, neox, bool(sections), on_height, on_width, interleaved)
    return RotaryEmbedding(pairing, spectrum.table, spectrum.switch, sections, rows, given["dtype"])


def _name_positional(positional: Sequence[Any], given: dict[str, Any]) -> None:
    if len(positional) > 1:
        newer = isinstance(positional[1], bool)
    else:
        newer = given["max_position"] is None and given["base"] is None
    order = _NEWER_ORDER if newer else _OLDER_ORDER
    if len(positional) > len(order):
        raise TypeError(
            f"get_rope takes at most {len(order) + 1} positional arguments in this order, "
            f"got {len(positional) + 1}"
        )
    for name, value in zip(order, positional, strict=False):
        if given[name] is not None:
            raise TypeError(f"get_rope got {name} both by position and by keyword")
        given[name] = value


def _rotary_width(
    settings: Settings, head_size: int, rotary_dim: int | None, fraction: float | None
) -> int:
    """The channels that turn. All that say it is less than the whole head must agree."""
    width = head_size if rotary_dim is None else check_int("rotary_dim", rotary_dim, 2, head_size)
    widths = {width if fraction is None else _part_of(width, fraction)}
    widths.add(_part_of(head_size, settings.take("partial_rotary_factor", 1)))
    widths.add(check_int("rope_dim", settings.take("rope_dim", head_size), 2, head_size))
    if len(narrower := sorted(widths - {head_size})) > 1:
        raise ValueError(
            f"rotary_dim, rope_dim and partial_rotary_factor must agree, got widths {narrower}"
        )
    if (width := min(widths)) < 2 or width % 2:
        raise ValueError(f"rotary_dim must be a positive even number, got {width}")
    return width


def _part_of(width: int, fraction: float) -> int:
    if check_positive("partial_rotary_factor", fraction) > 1:
        raise ValueError(f"partial_rotary_factor must be at most 1, got {fraction}")
    return int(width * fraction)


def _sections(sections: object, pairs: int) -> list[int] | None:
    if sections is None:
        return None
    if not isinstance(sections, Sequence) or len(sections) != 3:
        raise ValueError(f"mrope_section must list time, height and width, got {sections!r}")
    counts = [check_int("mrope_section", count, 0) for count in sections]
    if sum(counts) != pairs:
        raise ValueError(
            f"mrope_section must sum to rotary_dim / 2, which is {pairs}, got {counts}"
        )
    return counts
