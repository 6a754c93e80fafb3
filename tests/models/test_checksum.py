import pytest
import torch

from kvgrove.models.checksum import start_checksums


def checksums(tensors):
    return start_checksums(tensors)()


def test_both_backends_give_the_same_sums(device, monkeypatch):
    torch.manual_seed(0)
    sizes = (0, 1, 7, 8, 4099 * 8, 2**20 + 13)
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    found = checksums([each.to(device) for each in (*tensors, tensors[-1][5:])])
    monkeypatch.setenv("KVGROVE_BACKEND", "torch")
    assert found[:-1] == checksums(tensors)
    assert len(set(found[:-1])) == len(sizes)


def test_every_bit_counts():
    data, sums = torch.zeros(19, dtype=torch.uint8), set()
    for bit in range(8 * len(data)):
        data.zero_()[bit // 8] = 1 << bit % 8
        sums.update(checksums([data]))
    assert len(sums) == 8 * len(data)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_so_do_signs_and_places(dtype):
    sums = set()
    for first in range(40):
        for second in range(first):
            mask = torch.ones(40, dtype=dtype)
            mask[[first, second]] = -1
            sums.update(checksums([mask]))
    assert len(sums) == 40 * 39 // 2
