"""peft's adapters: loading one that was saved, and refusing those that packed rows would break."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvgrove.runtime.extras import require

_VOCABULARY = re.compile(r"\.(embed_tokens|wte|lm_head)(\.base_layer)?\.weight$")
_ROW_BOUND = {  # methods in which a token's result depends on its row as a whole
    "ADAPTION_PROMPT": "attends to a prompt of its own",
    "LILY": "weighs its experts by all tokens of a batch",
    "POLY": "needs a task for each row",
    "SHADOW": "runs a decoder of its own",
    "XLORA": "runs the model twice",
}


def saved_adapter(source: str) -> Any:
    """The config of the adapter at `source`, or None if that is a whole model."""
    from transformers.utils import find_adapter_config_file

    if find_adapter_config_file(source) is None:
        return None
    require("peft", "an adapter")
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(source)
    _check_config(config)
    if [*Path(source).glob("model*.safetensors"), *Path(source).glob("pytorch_model*.bin")]:
        return None  # transformers loads the two together
    if not config.base_model_name_or_path:
        raise ValueError("its adapter_config.json has no base_model_name_or_path")
    return config


def adapter_weights(source: str) -> dict[str, Tensor]:
    from peft import load_peft_weights

    return dict(load_peft_weights(source, device="cpu"))


def apply_adapter(base: Any, source: str, weights: dict[str, Tensor]) -> Any:
    from peft import PeftModel

    with torch.random.fork_rng(devices=()):  # new layers start out random
        for rows in {len(weight) for name, weight in weights.items() if _VOCABULARY.search(name)}:
            base.resize_token_embeddings(rows, mean_resizing=False)
        model = PeftModel.from_pretrained(base, source, torch_device="cpu")
    report = model.load_adapter(source, "default", torch_device="cpu")  # only this call reports
    if misfits := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(f"it and its base differ in {len(misfits)} weights, such as {misfits[0]}")
    return model


def check_adapters(model: nn.Module) -> None:
    for module in model.modules():
        fields = vars(module)
        for config in (fields.get("peft_config") or fields.get("_peft_config") or {}).values():
            _check_config(config)


def _check_config(config: Any) -> None:
    kind = config.peft_type.value
    method, reason = kind.replace("_", " ").lower(), _ROW_BOUND.get(kind)
    if config.is_prompt_learning:
        reason = "puts virtual tokens before the prompt"
    elif getattr(config, "alora_invocation_tokens", None):
        method, reason = "activated LoRA", "starts at a place in each row"
    if reason:
        raise ValueError(f"its adapter uses {method} ({type(config).__name__}), which {reason}")
