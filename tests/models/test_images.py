import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import kvgrove as kg
from tests.tiny import (
    IMAGE,
    VISION_START,
    byte_tokenizer,
    logprob_errors,
    random_tokens,
    sampled,
    tiny,
    token_ids,
)

TWO_IMAGES = [*random_tokens(5), VISION_START, IMAGE, 9, VISION_START, IMAGE, *random_tokens(6)]


def patches(seed):
    pixels = torch.randn(8 * 12 + 4 * 4, 24, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 8, 12], [1, 4, 4]])}


def with_images(tokens, images):
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": images}}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_logits_match_and_the_image_is_part_of_the_key(family, place, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = tiny(family).to(place)
    llm = kg.LLM(model, num_blocks=6, max_num_batched_tokens=13)
    params = sampled(n=3, max_tokens=12, logprobs=50, top_k=20, stop_token_ids=[IMAGE])
    for seed, cached in [(0, 0), (0, 32), (1, 0)]:
        text, result = llm.generate([[3], with_images(TWO_IMAGES, patches(seed))], params)
        assert (len(result.prompt_token_ids), result.num_cached_tokens) == (42, cached)
        assert logprob_errors(model, [result], **patches(seed)).max() < 2e-4
        assert logprob_errors(model, [text]).max() < 2e-4
    assert llm.stats.preemptions > 0


def test_a_missing_processor_or_package_is_named(tmp_path, monkeypatch):
    tiny("qwen2_vl").save_pretrained(tmp_path)
    llm, prompt = kg.LLM(tmp_path, device="cpu"), with_images([IMAGE], Image.new("RGB", (8, 8)))
    with pytest.raises(ValueError, match="prompt 0: no image processor"):
        llm.generate(prompt)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ValueError, match=r"prompt 0: an image needs PIL: .*\[models\]"):
        llm.generate(prompt)


def test_images_come_as_objects_paths_or_parts_of_a_message(tmp_path):
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=400)
    for part in (tiny("qwen2_vl"), byte_tokenizer(), processor):
        part.save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype="uint8"))
    image.save(path := tmp_path / "image.png")
    text = "user: <vision><image>What?<end>assistant:"
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    ready = processor(images=[image], return_tensors="pt")
    forms = [{"prompt": text, "multi_modal_data": {"image": x}} for x in (image, [path], ready)]

    llm = kg.LLM(tmp_path, device="cpu", block_size=4)
    results = llm.generate([*forms, [{"role": "user", "content": content}]], sampled())
    results += llm.generate(with_images(results[0].prompt_token_ids, image), sampled())
    assert results[0].prompt_token_ids.count(IMAGE) == 12
    assert token_ids(results) == token_ids(results[:1]) * 5
    assert [result.num_cached_tokens for result in results] == [0, 32, 32, 32, 32]
    for prompt, message in [
        (with_images([1, 2], image), "one image placeholder .* got 0"),
        (with_images([IMAGE], tmp_path / "config.json"), "cannot read the image"),
        (with_images([IMAGE], {}), "image_grid_thw must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"prompt 0: .*{message}"):
            llm.generate(prompt)
