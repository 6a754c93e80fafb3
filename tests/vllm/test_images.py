"""The tokens of an image see each other: in all layers of Gemma 3, and Gemma 4's sliding ones."""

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
from tests.vllm.models import FEATURES, SIZES, WINDOWED

MARKS = {"boi_token": "<vision>", "image_token": "<image>", "eoi_token": "<video>"}
PIXELS = ("pixel_values", "image_position_ids")


def marked_tokenizer(**more):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        pad_token="<end>",
        extra_special_tokens=MARKS | more,
    )


def save_gemma3(folder):
    """An image is 16 tokens."""
    tokenizer = marked_tokenizer()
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


def save_gemma4(folder):
    """A token for each 4 by 4 pixels of an image."""
    tokenizer = marked_tokenizer(audio_token="<audio>", boa_token="<boa>", eoa_token="<eoa>")
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    pixels = transformers.Gemma4ImageProcessorPil(**patches, max_soft_tokens=70, do_resize=False)
    sound = transformers.Gemma4AudioFeatureExtractor()
    processor = transformers.Gemma4Processor(sound, pixels, tokenizer, video_processor=None)
    text = {
        "vocab_size": 320,
        "vocab_size_per_layer_input": 320,
        "use_bidirectional_attention": "vision",
        "head_dim": 256,  # with smaller heads, vLLM's sliding blocks would outgrow the prompts
        "num_kv_shared_layers": 0,  # or nothing would read what a full layer made of an image
    }
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 160}
    config = transformers.Gemma4Config(
        text_config=SIZES | FEATURES["shared-kv"][1] | text,
        vision_config=vision | patches | {"default_output_length": 70},
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        image_token_id=tokenizer.image_token_id,
        video_token_id=processor.video_token_id,
        audio_token_id=tokenizer.audio_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor.to_json_file(folder / "processor_config.json")  # save_pretrained needs every part
    return model, processor


def random_images(*sides):
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in sides]


@torch.no_grad()
def assert_images_as_in_transformers(folder, model, processor, images, mark, types, **options):
    """The first image is 16 tokens. `mark` places one in a prompt; the model's `types` finds it."""
    first, second = images
    # The cached prefix of the second ends inside its image.
    requests = [
        (f"This is a picture of{mark}?", [first]),
        (f"This is a picture of{mark}!", [first]),
        ("Text alone", []),
        (f"This{mark}or{mark}?", [second, first]),
    ]
    prompts = [{"prompt": text, "multi_modal_data": {"image": own}} for text, own in requests]
    sampling = SamplingParams(max_tokens=3, logprobs=0, seed=0, allowed_token_ids=[*range(256)])
    options |= {"skip_tokenizer_init": False, "disable_chunked_mm_input": True}
    with engine(folder, limit_mm_per_prompt={"image": 2, "video": 0}, **options) as llm:
        results = llm.generate(prompts[:1], sampling) + llm.generate(prompts[1:], sampling)
    start = results[1].prompt_token_ids.index(model.config.image_token_id)
    assert start < results[1].num_cached_tokens < start + 15

    for (_, own), result in zip(requests, results, strict=True):
        (output,) = result.outputs
        tokens = torch.tensor([[*result.prompt_token_ids, *output.token_ids]])
        inputs = {types: (tokens == model.config.image_token_id).long()}
        if own:
            pixels = processor.image_processor(own, return_tensors="pt")
            inputs |= {name: pixels[name] for name in PIXELS if name in pixels}
        expected = model(tokens, **inputs).logits[0, -4:-1].log_softmax(1)[range(3), tokens[0, -3:]]
        found = [
            top[token].logprob for top, token in zip(output.logprobs, output.token_ids, strict=True)
        ]
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


def test_gemma_3_with_images_on(tmp_path, monkeypatch):
    stand_ins.for_torchvision(monkeypatch)
    saved, images = save_gemma3(tmp_path), random_images(16, 16)
    assert_images_as_in_transformers(tmp_path, *saved, images, "<vision>", "token_type_ids")


def test_gemma_4_with_images_on(tmp_path, monkeypatch):
    """The second image is 36 tokens, so the window of 24 cuts what its last ones see."""
    stand_ins.for_gemma4_processor(monkeypatch)
    saved, images = save_gemma4(tmp_path), random_images(16, 24)
    assert_images_as_in_transformers(
        tmp_path, *saved, images, "<image>", "mm_token_type_ids", max_num_batched_tokens=128
    )
