import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import kvgrove as kg

TOKENS = list(range(1, 10))


def test_only_full_blocks_get_keys_and_each_depends_on_all_before_it():
    keys = kg.block_keys(TOKENS, 4)
    assert [len(key) for key in keys] == [32, 32]
    assert kg.block_keys(TOKENS[:7], 4) == keys[:1]
    assert not set(kg.block_keys([0, *TOKENS[1:]], 4)) & set(keys)


def test_no_two_different_requests_share_a_key():
    requests = [
        {},
        {"salt": ""},
        {"salt": "x"},
        {"salt": b"x"},
        {"salt": 1},
        {"salt": "1"},
        {"salt": "\ud800"},
        {"lora": ("x", "")},
        {"lora": ("", "x")},
        {"lora": ("a", 1)},
        {"lora": ("a", 2)},
        {"salt": "ab", "lora": ("c", 1)},
        {"salt": "a", "lora": ("bc", 1)},
        {"salt": "ab", "images": [("c", 0, 1)]},
        {"salt": "a", "images": [("bc", 0, 1)]},
        {"images": [("x", 0, 2)]},
        {"images": [("x", 1, 2)]},
        {"images": [("x", 0, 1), ("x", 1, 1)]},
    ]
    keys = [key for fields in requests for key in kg.block_keys(TOKENS, 4, **fields)]
    assert len(set(keys)) == 2 * len(requests)


def test_keys_are_equal_across_processes():
    call = "kg.block_keys(range(9), 4, salt='s', lora=('a', 1), images=[(b'i', 2, 3)])"
    for seed in ("1", "2"):
        printed = subprocess.check_output(
            [sys.executable, "-c", f"import kvgrove as kg; print({call})"],
            cwd=Path(kg.__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        )
        assert printed.strip() == repr(eval(call))


@pytest.mark.parametrize("form", [tuple, iter, np.array, np.int16, torch.tensor])
def test_the_container_of_the_tokens_does_not_matter(form):
    assert kg.block_keys(form(TOKENS), 4) == kg.block_keys(TOKENS, 4)


def test_the_order_in_which_images_are_listed_does_not_matter():
    images = [("a", 0, 1), ("b", 2, 4)]
    assert kg.block_keys(TOKENS, 4, images=images) == kg.block_keys(TOKENS, 4, images=images[::-1])


@pytest.mark.parametrize(
    ("tokens", "fields", "error", "message"),
    [
        ("hello", {}, TypeError, "tokens"),
        (b"abcd", {}, TypeError, "tokens"),
        (None, {}, TypeError, "tokens"),
        ([1.5], {}, TypeError, "tokens"),
        (np.ones((1, 4), int), {}, TypeError, "flat sequence"),
        ([-1], {}, ValueError, "tokens must lie"),
        ([2**32], {}, ValueError, "tokens must lie"),
        (TOKENS, {"salt": 1.5}, TypeError, "salt"),
        (TOKENS, {"lora": "ab"}, TypeError, "name does not identify weights"),
        (TOKENS, {"lora": ("a", None)}, TypeError, "lora version"),
        (TOKENS, {"images": None}, TypeError, "images"),
        (TOKENS, {"images": ("a", 0, 1)}, TypeError, "images must each be"),
        (TOKENS, {"images": [("a", -1, 1)]}, ValueError, "start"),
        (TOKENS, {"images": [("a", 8, 2)]}, ValueError, "length"),
    ],
)
def test_bad_input(tokens, fields, error, message):
    with pytest.raises(error, match=message):
        kg.block_keys(tokens, 4, **fields)
