"""In Gemma 3, the tokens of an image all see each other."""

import re

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tests.tiny import byte_tokenizer
from tests.vllm import stand_ins
from tests.vllm.engines import engine
from tests.vllm.models import SIZES, WINDOWED

MARKS = {"boi_token": "<vision>", "image_token": "<image>", "eoi_token": "<video>"}


def save_gemma3(folder):
    """An image is 16 tokens."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        pad_token="<end>",
        extra_special_tokens=MARKS,
    )
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])  # vLLM looks these up
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=16)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=SIZES | WINDOWED | {"vocab_size": 320, "tie_word_embeddings": True},
        vision_config=vision | {"num_attention_heads": 1, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    weights = load_file(path := folder / "model.safetensors")
    tower = r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model."  # as it is published
    save_file({re.sub(*tower, name): weights[name].clone() for name in weights}, path)
    return model, processor


@torch.no_grad()
def test_gemma_3_with_images_on(tmp_path, monkeypatch):
    stand_ins.for_torchvision(monkeypatch)
    model, processor = save_gemma3(tmp_path)
    first, second = map(
        Image.fromarray, np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    )
    # The cached prefix of the second ends inside its image.
    requests = [
        ("This is a picture of<vision>?", [first]),
        ("This is a picture of<vision>!", [first]),
        ("Text alone", []),
        ("This<vision>or<vision>?", [second, first]),
    ]
    prompts = [{"prompt": text, "multi_modal_data": {"image": own}} for text, own in requests]
    sampling = SamplingParams(max_tokens=3, logprobs=0, seed=0, allowed_token_ids=[*range(256)])
    options = {"skip_tokenizer_init": False, "disable_chunked_mm_input": True}
    with engine(tmp_path, limit_mm_per_prompt={"image": 2}, **options) as llm:
        results = llm.generate(prompts[:1], sampling) + llm.generate(prompts[1:], sampling)
    start = results[1].prompt_token_ids.index(model.config.image_token_index)
    assert start < results[1].num_cached_tokens < start + 15

    for (_, images), result in zip(requests, results, strict=True):
        (output,) = result.outputs
        tokens = torch.tensor([[*result.prompt_token_ids, *output.token_ids]])
        inputs = {"token_type_ids": (tokens == model.config.image_token_index).long()}
        if images:
            inputs["pixel_values"] = processor.image_processor(
                images, return_tensors="pt"
            ).pixel_values
        expected = model(tokens, **inputs).logits[0, -4:-1].log_softmax(1)[range(3), tokens[0, -3:]]
        found = [
            top[token].logprob for top, token in zip(output.logprobs, output.token_ids, strict=True)
        ]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)
