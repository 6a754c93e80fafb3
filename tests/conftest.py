"""Without a GPU, the real kernels run in Triton's interpreter; with one, they run on it."""

import gc
import os
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvgrove.cli import main

# Imports, Numba and the interpreter make millions of objects, so the collector would hardly rest.
gc.set_threshold(50_000)

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# These files start first. The second needs no planner, so only the first has Numba compile it.
SLOWEST = [
    "tests/attn/backends/test_triton.py",
    "tests/cache/test_torch_compile.py",
    "tests/engine/test_real_models.py",
    "tests/test_docs.py",
    "tests/attn/test_features.py",
    "tests/engine/test_following.py",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    if not HAS_GPU and find_spec("triton"):
        from tests import interpreter

        interpreter.speed_up()
    if find_spec("fla"):  # which transformers would use for the reference, rounding it to TF32
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "fla", None)
            for family in ("olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next"):
                import_module(f"transformers.models.{family}.modeling_{family}")


def pytest_collection_modifyitems(items):
    place = {name: index for index, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: place.get(item.nodeid.partition("::")[0], len(place)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["torch", "triton"])
def device(request, monkeypatch):
    """Runs a test on each backend, and gives the device that its tensors belong on."""
    monkeypatch.setenv("KVGROVE_BACKEND", request.param)
    return torch.device("cuda:0" if request.param == "triton" and HAS_GPU else "cpu")


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def kvgrove_command(capsys):
    """Runs the `kvgrove` command in this process."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def llama():
    from tests.tiny import tiny  # transformers takes seconds to import

    return tiny("llama")


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    """`llama` and a tokenizer, as `save_pretrained` leaves them."""
    from tests.tiny import byte_tokenizer

    path = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path
