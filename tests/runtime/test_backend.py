import subprocess
import sys

import pytest
import torch

from kvgrove.runtime.backend import uses_triton


def test_the_device_chooses_the_backend_unless_overridden(monkeypatch):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    monkeypatch.delenv("KVGROVE_BACKEND", raising=False)
    assert (uses_triton(cpu), uses_triton(cuda)) == (False, True)
    monkeypatch.setenv("KVGROVE_BACKEND", "torch")
    assert not uses_triton(cuda)


@pytest.mark.parametrize(
    ("choice", "message"),
    [("cuda", "must be 'auto', 'torch' or"), ("triton", "TRITON_INTERPRET=1")],
)
def test_a_backend_that_cannot_run_is_refused(monkeypatch, choice, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("KVGROVE_BACKEND", choice)
    with pytest.raises(ValueError, match=message):
        uses_triton(torch.device("cpu"))


def test_attention_works_without_triton(pytestconfig):
    program = """
import sys
sys.modules["triton"] = None
import kvgrove as kg
assert "torch" not in sys.modules
import torch
plan = kg.plan([[0]], [2], num_q_heads=1, num_kv_heads=1, head_dim=4, block_size=2, device="cpu")
cache = torch.ones(1, 2, 1, 4)
print(kg.attention(cache[:, 0], cache, cache, plan).sum().item())
"""
    source = pytestconfig.rootpath / "src"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=source, text=True) == "4.0\n"
    )
