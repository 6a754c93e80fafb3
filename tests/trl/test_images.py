"""A model that takes images, with images and without."""

import numpy as np
import pytest
import transformers
from datasets import Dataset
from PIL import Image

from tests.tiny import IMAGE, byte_tokenizer, tiny
from tests.trl.runs import GAP, dataset, logged, record


class Processor(transformers.Qwen2VLProcessor):
    """Without the part for videos, which needs torchvision."""

    def __init__(self, image_processor, tokenizer):
        self.image_token, self.image_token_id = "<image>", IMAGE
        self.video_token, self.video_token_id = "<video>", IMAGE + 1
        template = tokenizer.chat_template
        transformers.ProcessorMixin.__init__(
            self, image_processor, tokenizer, chat_template=template
        )


@pytest.fixture
def given():
    size = {"shortest_edge": 16, "longest_edge": 64}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size=size)
    return {"model": tiny("qwen2_vl"), "processing_class": Processor(images, byte_tokenizer())}


def test_equal_tokens_with_other_images_are_other_prompts(build, given):
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    chat = [{"role": "user", "content": "What is it?"}]
    rows = Dataset.from_list([{"prompt": chat, "image": Image.fromarray(each)} for each in pixels])
    trainer = build.beside_trl(given=given | {"train_dataset": rows}, max_steps=2)
    assert 0 < max(logged(trainer, GAP)) < 1e-4


def test_text_is_shared_and_no_image_token_is_drawn(build, given):
    likely = {"logit_bias": {IMAGE: 99}}
    trainer = build(
        given=given | {"train_dataset": dataset("GRPO")}, generation_kwargs=likely, max_steps=1
    )
    turns = record(trainer)
    trainer.train()
    assert not any(IMAGE in tokens for tokens in turns[0][1])
    assert logged(trainer, "sharing/tokens_saved")[0] > 0.6
