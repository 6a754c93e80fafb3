"""How far a model's own results move by rounding alone, which is the yardstick for a rewired one.

To learn that, the model is run again with its embeddings moved by one rounding. What follows then
rounds differently too, as it does in other kernels.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from kvgrove.models.layers import has_delta_rule
from kvgrove.models.patches import home_of, is_framework, registered_attention

NOISE_FACTOR = 4  # an error of up to so many times that is rounding too
ATTEMPTS = 3  # rounding may send a token to another expert, but not in each of them

_LEAST_ROUNDING = 2**-20  # the kernels' own, in float32
_TF32_ROUNDING = 2**-10


def own_attention(model: Any) -> list[str | None]:
    """Eager attention defines a model, as SDPA leaves out soft caps, but it can overflow."""
    functions = (registered_attention(model), torch.nn.functional.scaled_dot_product_attention)
    if not all(is_framework(home_of(each)) for each in functions):
        return [None]  # the caller's own function
    return ["eager", "sdpa"] if model._supports_sdpa else ["eager"]


def nudge_embeddings(model: Any, own_mixers: bool = True) -> RemovableHandle:
    """From now on, `model` moves each of its embeddings by up to one rounding.

    If it runs its `own_mixers`, a delta rule may be flash-linear-attention's, which rounds to TF32.
    """
    random = torch.Generator().manual_seed(0)
    least = _TF32_ROUNDING if own_mixers and has_delta_rule(model) and find_spec("fla") else 0

    def nudge(module: Any, args: Any, out: Tensor) -> Tensor:
        noise = 2 * torch.rand(out.shape, generator=random, device="cpu") - 1
        factors = 1 + max(_rounding(out.device, out.dtype), least if out.is_cuda else 0) * noise
        return (out * factors.to(out.device)).to(out.dtype)

    hook: RemovableHandle = model.get_input_embeddings().register_forward_hook(nudge)
    return hook


def _rounding(device: torch.device, dtype: torch.dtype) -> float:
    """Measured on a product, since PyTorch may have been allowed TF32."""
    x = torch.rand(64, 64, generator=torch.Generator().manual_seed(0), device="cpu") - 0.5
    x = x.to(device, dtype)
    exact = x.double() @ x.double()
    measured = float((x @ x - exact).norm() / exact.norm())
    return max(2 * measured, torch.finfo(dtype).eps, _LEAST_ROUNDING)
