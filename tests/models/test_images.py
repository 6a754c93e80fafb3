import base64
import select
import socket
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import kvgrove as kg
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.scheduler import Scheduler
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
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.filterwarnings("ignore:this model waits")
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


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_hybrid_loads_with_its_tower_and_the_image_is_part_of_its_states_key(family, tmp_path):
    (model := tiny(family)).save_pretrained(tmp_path)
    llm = kg.LLM(tmp_path, device="cpu", num_blocks=16, max_num_batched_tokens=29)
    params = sampled(n=2, max_tokens=4, logprobs=50, logit_bias={IMAGE: -99})
    for seed, cached in [(0, 0), (0, 64), (1, 0)]:
        (result,) = llm.generate(with_images(TWO_IMAGES + random_tokens(30), patches(seed)), params)
        assert result.num_cached_tokens == cached
        assert logprob_errors(model, [result], **patches(seed)).max() < 1e-4


def test_the_tower_keeps_no_change_that_lasted_only_while_it_woke():
    llm = kg.LLM(model := tiny("qwen2_vl"), num_blocks=8, max_num_batched_tokens=64)
    llm.sleep()
    with model.model.visual.merger.register_forward_hook(lambda module, args, out: -out):
        llm.wake_up()
    results = llm.generate(with_images(TWO_IMAGES, patches(0)), sampled(max_tokens=1, logprobs=5))
    assert logprob_errors(model, results, **patches(0)).max() < 2e-4


def test_a_step_that_recomputes_one_token_of_an_image_is_no_decode_step(monkeypatch):
    monkeypatch.setattr(DecodeGraphs, "_capture", lambda self, call, size: call)
    model = tiny("qwen2_vl")
    llm = kg.LLM(model, num_blocks=8, max_num_batched_tokens=1)
    llm._engine.runner.graphs = DecodeGraphs(1)
    commit = Scheduler.commit

    def preempt_once(self, work):
        commit(self, work)
        if len(work.samples[0].tokens) == 2 and not self.stats.preemptions:
            self._preempt(work.samples[0])
            self.cache.reset()

    monkeypatch.setattr(Scheduler, "commit", preempt_once)
    params = sampled(max_tokens=5, logprobs=5, logit_bias={IMAGE: -99})
    results = llm.generate(with_images(TWO_IMAGES, patches(0)), params)
    assert llm.stats.preemptions == 1
    assert logprob_errors(model, results, **patches(0)).max() < 2e-4


def test_scores_follow_each_prompts_own_image():
    model = tiny("qwen2_vl")
    llm = kg.LLM(model, block_size=4, num_blocks=40, max_num_batched_tokens=13)
    prompts = [with_images(TWO_IMAGES, patches(seed)) for seed in (0, 1)]
    params = sampled(n=3, max_tokens=5, top_k=3, logprobs=0, logit_bias={IMAGE: -99})
    drawn = llm.generate(prompts, params)
    llm.reset_prefix_cache()
    for scored, result in zip(llm.score(prompts, token_ids(drawn)), drawn, strict=True):
        for score, sample in zip(scored.outputs, result.outputs, strict=True):
            assert score.token_logprobs == pytest.approx(sample.token_logprobs, abs=1e-4)


def test_a_missing_processor_or_package_is_named(tmp_path, monkeypatch):
    tiny("qwen2_vl").save_pretrained(tmp_path)
    llm, prompt = kg.LLM(tmp_path, device="cpu"), with_images([IMAGE], Image.new("RGB", (8, 8)))
    with pytest.raises(ValueError, match="prompt 0: no image processor"):
        llm.generate(prompt)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ValueError, match=r"prompt 0: an image needs PIL: .*\[models\]"):
        llm.generate(prompt)


@pytest.fixture(scope="module")
def processor():
    return transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=400)


@pytest.fixture(scope="module")
def path(processor, tmp_path_factory):
    """Of an image, beside a model."""
    folder = tmp_path_factory.mktemp("qwen2_vl")
    for part in (tiny("qwen2_vl"), byte_tokenizer(), processor):
        part.save_pretrained(folder)
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype="uint8")
    Image.fromarray(pixels).save(folder / "an image.png")
    return folder / "an image.png"


@pytest.fixture(scope="module")
def llm(path):
    return kg.LLM(path.parent, device="cpu", block_size=4)


def asking(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def test_images_come_as_objects_paths_or_parts_of_a_message(llm, processor, path):
    image, text = Image.open(path).convert("RGB"), "user: <vision><image>What?<end>assistant:"
    data = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    given = [image, [path], path.read_bytes(), processor(images=[image], return_tensors="pt")]
    forms = [{"prompt": text, "multi_modal_data": {"image": each}} for each in given]
    parts = [
        {"type": "image_url", "image_url": {"url": u}} for u in (data, path.as_uri(), str(path))
    ]
    parts += [{"type": "image", "image": image}, {"type": "image_pil", "image_pil": image}]
    parts += [{"type": "input_image", "image_url": data}, {"type": "image", "path": path}]
    forms += map(asking, parts)
    forms += [{"messages": asking({"type": "image"}), "multi_modal_data": {"image": image}}]

    llm.reset_prefix_cache()
    results = llm.generate(forms, sampled(max_tokens=4))
    results += llm.generate(with_images(results[0].prompt_token_ids, image), sampled(max_tokens=4))
    assert results[0].prompt_token_ids.count(IMAGE) == 12
    assert token_ids(results) == token_ids(results[:1]) * len(results)
    assert [result.num_cached_tokens for result in results] == [0] + [32] * len(forms)


def test_a_bad_image_is_named(llm, path):
    def at(url):
        return asking({"type": "image_url", "image_url": {"url": url}})

    for prompt, message in [
        (with_images([1, 2], path), "one image placeholder .* got 0"),
        (with_images([IMAGE], path.with_name("config.json")), "cannot read the image"),
        (with_images([IMAGE], {}), "image_grid_thw must be"),
        (with_images([IMAGE], path) | {"mm_processor_kwargs": {"fps": 1}}, "kwargs may hold"),
        (asking({"type": "image"}), "have no image"),
        ("<vision><image>What?", "placeholder .* has no image"),
        (at("data:image/png;base64,A"), "cannot read the image data:"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"prompt 0: .*{message}"):
            llm.generate(prompt)


def test_an_image_is_never_downloaded(llm):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/tree.png"
        with pytest.raises(ValueError, match=r"prompt 0: .* never downloaded"):
            llm.generate(asking({"type": "image_url", "image_url": {"url": url}}))
        assert select.select([server], [], [], 0)[0] == []


def test_an_image_can_be_made_smaller(llm, path):
    chat = asking({"type": "image", "image": path})
    prompts = [chat, {"messages": chat, "mm_processor_kwargs": {"max_pixels": 400}}]
    results = llm.chat(prompts, sampled(max_tokens=1), mm_processor_kwargs={"max_pixels": 48})
    assert [result.prompt_token_ids.count(IMAGE) for result in results] == [2, 12]


def test_a_processors_batch_gives_each_row_its_images(llm):
    rows, pixels = [[1, *[IMAGE] * 24], [2], [3, *[IMAGE] * 4]], patches(0)
    batch = {
        "input_ids": torch.tensor([[0] * (25 - len(row)) + row for row in rows]),
        "attention_mask": torch.tensor([[0] * (25 - len(row)) + [1] * len(row) for row in rows]),
    }
    pairs = zip(pixels["pixel_values"].split(96), pixels["image_grid_thw"].split(1), strict=True)
    first, last = (dict(zip(pixels, pair, strict=True)) for pair in pairs)
    alone = [with_images(rows[0], first), rows[1], with_images(rows[2], last)]
    results = [llm.generate(prompts, sampled(max_tokens=4)) for prompts in (batch | pixels, alone)]
    assert token_ids(results[0]) == token_ids(results[1])
    with pytest.raises(ValueError, match="must hold 24 image placeholders"):
        llm.generate(batch | first)


def test_another_image_gets_other_noise(llm):
    prompts = [with_images(TWO_IMAGES, patches(seed)) for seed in (0, 0, 1)]
    same, again, other = token_ids(llm.generate(prompts, sampled(max_tokens=4, temperature=1e9)))
    assert same == again != other
