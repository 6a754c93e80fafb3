"""vLLM's real engine on the CPU, with its own kernels in Triton's interpreter: `make test-vllm`."""

import os
import tempfile

_home = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off for want of a driver
    "TORCH_COMPILE_DISABLE": "1",  # or some helpers of vLLM would compile C++ for a minute
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CACHE_ROOT": _home.name,
    "VLLM_CONFIG_ROOT": _home.name,
}
