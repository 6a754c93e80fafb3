"""Each scaling type's frequencies and amplitude, in float32 as transformers computes them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvgrove.rope.settings import Settings, check_positive
from kvgrove.runtime.checks import check_float

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Spectrum:
    """`table` is the waves, [2, pairs]: frequencies, then amplitudes.

    Where they depend on the sequence's length, `table` serves sequences of up to `switch` tokens,
    and `at_length(length)` gives the waves for a longer one.
    """

    table: Tensor
    at_length: Callable[[int], Tensor] | None = None
    switch: int | None = None
    reach: int = 0  # the length that a constant scaling stretches the context to

    def fixed_at(self, length: int) -> "Spectrum":
        if self.at_length is None or self.switch is None:
            return self
        return Spectrum(self.at_length(length) if length > self.switch else self.table)


@dataclass(frozen=True)
class _Unscaled:
    width: int
    base: float
    max_position: int

    def exponents(self) -> Tensor:
        return torch.arange(0, self.width, 2, dtype=torch.float32, device="cpu") / self.width

    def periods(self) -> Tensor:
        """Positions per radian, for each pair."""
        return torch.pow(self.base, self.exponents())


def build_spectrum(settings: Settings, width: int, max_position: int) -> Spectrum:
    """Take the keys that set the frequencies out of `settings`."""
    if settings.kind not in _TYPES:
        known = ", ".join(map(repr, _TYPES))
        raise ValueError(f"rope_type must be one of {known}, got {settings.kind!r}")
    rope = _Unscaled(width, settings.positive("rope_theta", 10_000.0), max_position)
    spectrum = _TYPES[settings.kind](settings, rope)
    settings.take(_ORIGINAL)  # for the types that have not read it, it only describes the model
    return spectrum


def _waves(frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    return torch.stack([frequencies, torch.full_like(frequencies, amplitude)])


def _default(settings: Settings, rope: _Unscaled) -> Spectrum:
    if (factor := settings.take("factor", 1)) != 1:
        raise ValueError(f"factor={factor!r} needs a rope_type that scales, got 'default'")
    return Spectrum(_waves(1 / rope.periods()))


def _linear(settings: Settings, rope: _Unscaled) -> Spectrum:
    factor = settings.take("factor")
    if factor is None:
        raise ValueError("rope_type 'linear' needs 'factor', which is missing")
    if isinstance(factor, list) and len(factor) == 1:  # vLLM lists one for each LoRA adapter
        (factor,) = factor
    factor = check_positive("factor", factor)
    reach = math.ceil(rope.max_position * factor)
    return Spectrum(_waves(1 / rope.periods() / factor), reach=reach)


def _dynamic(settings: Settings, rope: _Unscaled) -> Spectrum:
    if rope.width == 2:
        raise ValueError("rope_type 'dynamic' needs a rotary_dim of at least 4, got 2")
    power = rope.width / (rope.width - 2)
    if "alpha" in settings:
        for outranked in ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
            settings.take(outranked)  # HunYuan's configs carry these, and its model reads none
        base = rope.base * settings.positive("alpha") ** power
        return Spectrum(_waves(1 / torch.pow(base, rope.exponents())))
    is_fixed = "max_trained_positions" in settings
    trained = settings.positive("max_trained_positions", rope.max_position)
    factor = settings.positive("factor")

    def at_length(length: int) -> Tensor:
        tokens = torch.tensor(length, dtype=torch.float32, device="cpu")
        stretch = (factor * tokens / trained - (factor - 1)).clamp(min=1)
        return _waves(1 / (rope.base * stretch**power) ** rope.exponents())

    spectrum = Spectrum(_waves(1 / rope.periods()), at_length, int(trained))
    return spectrum.fixed_at(rope.max_position) if is_fixed else spectrum


def _llama3(settings: Settings, rope: _Unscaled) -> Spectrum:
    factor, original = settings.positive("factor"), settings.positive(_ORIGINAL, rope.max_position)
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high < low:
        raise ValueError(f"high_freq_factor must be at least low_freq_factor, {low}, got {high}")
    frequencies = 1 / rope.periods()
    turns = original / (math.tau / frequencies)  # within the original context
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > high).float()
    return Spectrum(_waves((1 - kept) * frequencies / factor + kept * frequencies))


def _yarn(settings: Settings, rope: _Unscaled) -> Spectrum:
    original = settings.positive(_ORIGINAL, rope.max_position)
    factor = settings.positive("factor", rope.max_position / original)
    if rope.base == 1:
        raise ValueError(f"rope_type {settings.kind!r} needs a rope_theta other than 1")
    settings.take("finetuned")
    for key in ("attn_factor", "extrapolation_factor"):
        if (value := settings.take(key, 1)) != 1:
            raise ValueError(
                f"{key} must be 1, got {value!r}: some engines apply it and transformers does not. "
                "Remove it; attention_factor sets the amplitude."
            )

    def pair_that_turns(times: float) -> float:
        return rope.width * math.log(original / (times * math.tau)) / (2 * math.log(rope.base))

    first = pair_that_turns(check_positive("beta_fast", settings.take("beta_fast") or 32))
    last = pair_that_turns(check_positive("beta_slow", settings.take("beta_slow") or 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.width - 1)
    pair = torch.arange(rope.width // 2, dtype=torch.float32, device="cpu")
    kept = 1 - ((pair - first) / (last - first or 0.001)).clamp(0, 1)
    periods = rope.periods()
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    waves = _waves(frequencies, _yarn_amplitude(settings, factor))
    return Spectrum(waves, reach=math.ceil(original * factor))


def _yarn_amplitude(settings: Settings, factor: float) -> float:
    deepseek = settings.kind == "deepseek_yarn"
    above = check_float("mscale", settings.take("mscale", 1 if deepseek else 0))
    below = check_float("mscale_all_dim", settings.take("mscale_all_dim", 0))
    if not deepseek and not (above and below):
        above, below = 1, 0
    growth = 0.1 * math.log(max(factor, 1))
    return settings.positive("attention_factor", (1 + growth * above) / (1 + growth * below))


def _longrope(settings: Settings, rope: _Unscaled) -> Spectrum:
    original = settings.positive(_ORIGINAL, rope.max_position)
    factor = settings.positive("factor", rope.max_position / original)
    usual = math.sqrt(1 + math.log(factor) / math.log(original)) if min(factor, original) > 1 else 1
    amplitude = settings.positive("attention_factor", usual)
    tables = []
    for reach in ("short", "long"):
        name, pairs = f"{reach}_factor", rope.width // 2
        factors = settings.take(name)
        if not isinstance(factors, Sequence) or len(factors) != pairs:
            raise ValueError(f"{name} must be a list of {pairs} numbers, got {factors!r:.60}")
        periods = rope.periods()
        periods *= periods.new_tensor([check_positive(name, number) for number in factors])
        tables.append(_waves(1 / periods, settings.positive(f"{reach}_mscale", amplitude)))
    return Spectrum(tables[0], lambda length: tables[1], int(original))


_TYPES: dict[str, Callable[[Settings, _Unscaled], Spectrum]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "deepseek_yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
