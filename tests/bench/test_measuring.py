import pytest
import torch

from kvgrove.bench import reference
from kvgrove.runtime import timing


@pytest.mark.parametrize("elements", [1, 600, 2**25])
def test_rows_taken_together_give_what_they_give_alone(monkeypatch, elements):
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", elements)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(shape, generator=generator).half()
        for shape in ((7, 6, 8), (9, 4, 2, 8), (9, 4, 2, 5))
    )
    rows = torch.randint(9, (7, 5), generator=generator).numpy(), [3, 20, 0, 8, 1, 17, 8]
    alone, _ = reference.exact_attention(q, k, v, *rows)
    torch.testing.assert_close(reference.exact_decode(q, k, v, *rows), alone, rtol=0, atol=1e-13)


def test_host_time_leaves_out_waiting_for_the_gpu(monkeypatch):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: spend(1))
    assert timing.host_time(torch.device("cuda"), lambda: spend(20e-6)) == pytest.approx(20)
