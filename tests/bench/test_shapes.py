import pytest
import torch
from transformers import AutoModelForCausalLM

from kvgrove.bench.shapes import SHAPES
from kvgrove.cli import random_model

BILLIONS = {"llama-3.1-8b": 8.03, "qwen2.5-1.5b": 1.54, "qwen3.5-4b": 4.21}


@pytest.mark.parametrize("name", random_model.Shape)
def test_a_shape_has_as_many_weights_as_the_real_model(name):
    shape = SHAPES[name]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape.config(shape.sizes))
    assert round(model.num_parameters() / 1e9, 2) == BILLIONS[name]
