"""TRL's trainers report their use unless told not to, and ranks must meet on this host alone."""

import gc
import os

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_NO_USAGE_STATS="1", TRL_EXPERIMENTAL_SILENCE="1")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.trl.runs import save_tiny

    gc.freeze()  # the engine collects garbage at each sleep, and would walk all that is imported
    yield save_tiny(tmp_path_factory.mktemp("policy"))
    gc.unfreeze()


@pytest.fixture
def build(checkpoint, tmp_path):
    """Makes trainers of `checkpoint`, as `runs.Builder` does."""
    from tests.trl.runs import Builder

    return Builder(checkpoint, tmp_path)
