"""The `vllm serve` commands of docs/vllm.md."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.vllm.engines import ON_A_CPU

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "vllm.md").read_text("utf-8").replace("\\\n", "")
ALONE, *TWO_MACHINES = map(shlex.split, re.findall("^vllm (serve .*)", PAGE, re.MULTILINE))


@contextmanager
def server(arguments, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments]
    for name, value in (ON_A_CPU | {"host": "127.0.0.1", "port": port}).items():
        command += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=ROOT, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_one_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "0.05")
    model, log = ALONE[1], tmp_path / "log"
    prompt = "Eight planets go round the Sun, and they differ a great deal in size. The largest are"
    with server(ALONE, log) as url:
        request = {"model": model, "prompt": prompt, "max_tokens": 5, "temperature": 0}
        reply = requests.post(f"{url}/v1/completions", json=request, timeout=300).json()
        requests.post(f"{url}/v1/completions", json=request | {"prompt": [prompt] * 2}, timeout=300)
    saved = re.findall(r"KV reads saved by shared prefixes: ([\d.]+)%", log.read_text())
    assert float(saved[0]) == 0 < max(map(float, saved)) < 50
    assert "Using kvgrove" in log.read_text()

    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tokens = reference.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=5)
    assert prompt + reply["choices"][0]["text"] == tokenizer.decode(tokens[0])


def test_the_commands_for_two_machines_parse():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    found = [parser.parse_args(arguments) for arguments in TWO_MACHINES]
    assert [(a.attention_backend, a.node_rank, a.headless) for a in found] == [
        ("KVGROVE", 0, False),
        ("KVGROVE", 1, True),
    ]
