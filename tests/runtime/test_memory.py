import pytest

from kvgrove.runtime import memory
from kvgrove.runtime.backend import CPU


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 2000\nfile 2500\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "rss 1\ntotal_rss 2000\n"},
    ],
)
def test_a_containers_limit_caps_the_free_memory(files, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.free_bytes(CPU) > 2**20
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert memory.free_bytes(CPU) == 3000
