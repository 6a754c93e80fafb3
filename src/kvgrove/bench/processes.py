"""Runs engines in processes of their own, which talk only to this machine."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

T = TypeVar("T")

LOCAL_ONLY = {  # environment variables: no usage statistics, and no socket but on loopback
    **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("MASTER_ADDR", "VLLM_HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Only the end of its process makes an engine give back all of the GPU."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
