import os

import pytest
import torch

import kvgrove as kg
from kvgrove.runtime import gpu


def described(outcome):
    assert outcome.code == 0
    return dict(line.split(maxsplit=1) for line in outcome.out.splitlines())


def test_versions_device_and_backend(kvgrove_command, device):
    lines = described(kvgrove_command("info", "--device", device))
    assert lines["kvgrove"] == kg.__version__
    assert torch.__version__.startswith(lines["torch"])
    assert lines["device"].startswith(f"{device}, ")
    triton = "Triton" if device.type == "cuda" else "Triton's interpreter"
    choice = os.environ["KVGROVE_BACKEND"]
    backend = "PyTorch" if choice == "torch" else triton
    assert lines["backend"] == f"{backend} (KVGROVE_BACKEND={choice})"


@pytest.mark.parametrize(("hopper", "name"), [(True, "Hopper's"), (False, "portable")])
def test_the_attention_kernel_is_named(kvgrove_command, monkeypatch, hopper, name):
    monkeypatch.setattr(gpu, "describe_gpu", lambda _: gpu.H100._replace(hopper=hopper))
    monkeypatch.setenv("KVGROVE_BACKEND", "triton")
    assert described(kvgrove_command("info"))["attention"] == f"{name} kernel"


def test_a_bad_setting_is_named_after_the_versions(kvgrove_command, monkeypatch):
    monkeypatch.setenv("KVGROVE_BACKEND", "cuda")
    outcome = kvgrove_command("info")
    assert outcome.code == 1
    assert kg.__version__ in outcome.out
    assert "KVGROVE_BACKEND must be" in outcome.err


@pytest.mark.gpu
def test_the_gpu_is_the_default(kvgrove_command):
    lines = described(kvgrove_command("info"))
    assert torch.cuda.get_device_name() in lines["device"]
    assert lines["backend"] == "Triton"
