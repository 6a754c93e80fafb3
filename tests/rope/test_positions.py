import pytest
import torch
import transformers

import kvgrove as kg

TEXT, IMAGE, VIDEO = 0, 1, 2
IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}


def test_text_alone():
    positions, delta = kg.mrope_positions([5, 6, 7])
    assert (positions.tolist(), positions.dtype, delta) == ([[0, 1, 2]] * 3, torch.int64, 0)
    assert kg.mrope_positions([])[0].shape == (3, 0)


def test_an_image_between_text():
    positions, delta = kg.mrope_positions([0, 0, 1, 1, 1, 1, 0], **IDS, image_grid_thw=[[1, 4, 4]])
    assert positions.tolist() == [
        [0, 1, 2, 2, 2, 2, 4],
        [0, 1, 2, 2, 3, 3, 4],
        [0, 1, 2, 3, 2, 3, 4],
    ]
    assert delta == -2


def test_text_resumes_after_the_last_frame_of_a_long_video():
    timing = {"second_per_grid_ts": [0.75], "tokens_per_second": 2}
    positions, delta = kg.mrope_positions(
        [2, 2, 2, 2, 0], **IDS, video_grid_thw=[[4, 2, 2]], **timing
    )
    assert positions.tolist() == [[0, 1, 3, 4, 5], [0, 0, 0, 0, 5], [0, 0, 0, 0, 5]]
    assert delta == 1


def test_images_with_nothing_between_them():
    positions, _ = kg.mrope_positions([1] * 3, **IDS, image_grid_thw=[[1, 2, 4], [1, 2, 2]])
    assert positions.tolist() == [[0, 0, 2], [0, 0, 2], [0, 1, 2]]


def empty_model(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    config.text_config.num_hidden_layers = config.vision_config.depth = 0
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


@pytest.mark.parametrize("seconds", [0.3, 1 / 3, 2.5])
def test_a_long_video_with_fractional_seconds_against_transformers(seconds):
    pytest.importorskip("transformers", minversion="5.27")
    model = empty_model("qwen2_5_vl")
    video = {
        "video_grid_thw": torch.tensor([[40, 2, 4]]),
        "second_per_grid_ts": torch.tensor([seconds]),
    }
    ids = torch.tensor([TEXT] * 2 + [VIDEO] * 80 + [TEXT] * 2)
    expected, expected_delta = model.get_rope_index(ids[None], mm_token_type_ids=ids[None], **video)
    rate = model.config.vision_config.tokens_per_second
    positions, delta = kg.mrope_positions(ids, **IDS, **video, tokens_per_second=rate)
    assert positions.tolist() == expected[:, 0].tolist()
    assert delta == expected_delta.item()


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_against_transformers(model_type):
    """Some releases cut the seconds to whole ones, and resume after a video's width and height
    alone. These videos, with whole seconds and more width than time, get the same ids from all."""
    model = empty_model(model_type)
    grids = {
        "image_grid_thw": torch.tensor([[1, 6, 4], [1, 2, 10]]),
        "video_grid_thw": torch.tensor([[3, 4, 40], [2, 12, 2]]),
    }
    runs = [(TEXT, 3), (IMAGE, 6), (TEXT, 2), (VIDEO, 120), (TEXT, 2), (VIDEO, 12), (TEXT, 1)]
    ids = torch.tensor([kind for kind, count in [*runs, (IMAGE, 5)] for _ in range(count)])
    rate = {}
    if model_type == "qwen2_5_vl":
        grids["second_per_grid_ts"] = torch.tensor([2.0, 1.0])
        rate = {"tokens_per_second": model.config.vision_config.tokens_per_second}
    expected, expected_delta = model.get_rope_index(ids[None], mm_token_type_ids=ids[None], **grids)
    positions, delta = kg.mrope_positions(ids, **IDS, **grids, **rate)
    assert positions.tolist() == expected[:, 0].tolist()
    assert delta == expected_delta.item()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [[1, 1]]}, "input_ids must be one prompt"),
        ({"input_ids": [1, 0, 1]}, "the 2 tokens of image 0 in one run"),
        ({"input_ids": [1, 1, 2]}, "the 0 video tokens that video_grid_thw describes, got 1"),
        (
            {"image_grid_thw": [[1, 4, 4]]},
            "the 4 image tokens that image_grid_thw describes, got 2",
        ),
        ({"image_grid_thw": [[1, 3, 4]]}, "spatial_merge_size=2 divides"),
        ({"image_grid_thw": [1, 2, 4]}, r"image_grid_thw must have shape \[items, 3\]"),
        ({"image_token_id": None}, "needs image_token_id"),
        ({"second_per_grid_ts": [1]}, "needs tokens_per_second"),
        ({"second_per_grid_ts": [1], "tokens_per_second": 2}, r"must have shape \[0\]"),
    ],
)
def test_bad_prompts(change, message):
    with pytest.raises(ValueError, match=message):
        kg.mrope_positions(**{"input_ids": [1, 1], "image_grid_thw": [[1, 2, 4]], **IDS} | change)
