"""DDP and FSDP, in two processes. ranks.py has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def outputs(checkpoint, tmp_path_factory):
    """What each rank printed. They run all the checks in turn, since they are slow to start."""
    folder, ranks = tmp_path_factory.mktemp("ranks"), []
    command = [sys.executable, "-m", "tests.trl.ranks", checkpoint, folder]
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    try:
        for rank in "01":
            own = {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""}
            with (folder / rank).open("w") as log:
                streams = {"stdout": log, "stderr": log}
                ranks.append(
                    subprocess.Popen(command, cwd=ROOT, env=os.environ | world | own, **streams)
                )
        for process in ranks:
            process.wait(timeout=400)
    finally:
        for process in ranks:
            process.kill()
    return [(folder / rank).read_text() for rank in "01"]


@pytest.mark.parametrize("check", ["replicated", "one_prompt_on_both_ranks", "sharded"])
def test_two_ranks(outputs, check):
    if not all(f"passed: {check}" in output for output in outputs):
        pytest.fail("\n\n".join(output[-4000:] for output in outputs), pytrace=False)
