"""How much memory there is to take."""

from pathlib import Path

import psutil
import torch

# A container's limit, and what is held against it: cgroup v2, then v1.
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    for limit_file, usage_file, field in _CGROUPS:
        path = _CGROUP_ROOT / limit_file
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            usage = (_CGROUP_ROOT / usage_file).read_text().split()
            free = min(free, int(limit) - int(usage[usage.index(field) + 1]))
    return max(free, 0)
