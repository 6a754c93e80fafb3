import pytest
import torch

from kvgrove.compat import flashinfer
from kvgrove.compat.flashinfer import page
from tests.cache.layouts import assert_same_bits, random


def ints(device, *lists):
    return [torch.tensor(values, dtype=torch.int32, device=device) for values in lists]


def ragged_batch(device, page_size):
    """Four requests append to shuffled pages. Returns the call's indices, and each row's slot."""
    lengths, appended = [page_size + 3, 2, 2 * page_size, 5], [4, 0, 2, 5]
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(16, generator=torch.Generator().manual_seed(0))[: sum(counts)].tolist()
    starts = [sum(counts[:i]) for i in range(5)]
    last = [(length - 1) % page_size + 1 for length in lengths]
    slots = [
        pages[start + position // page_size] * page_size + position % page_size
        for start, length, new in zip(starts, lengths, appended, strict=False)
        for position in range(length - new, length)
    ]
    *table, row_starts = ints(device, pages, starts, last, [0, 4, 4, 6, 11])
    seq_lens = flashinfer.get_seq_lens(*table[1:], page_size)
    assert (seq_lens.tolist(), seq_lens.dtype) == (lengths, torch.int32)
    return flashinfer.get_batch_indices_positions(row_starts, seq_lens, 13), table, slots


@pytest.mark.parametrize(
    ("page_size", "kv_layout", "form"),
    [
        (16, "NHD", "stacked"),
        (64, "HND", "stacked"),
        (128, "HND", "pair"),
        (3, "NHD", "pair"),
        (1, "NHD", "stacked, no page axis"),
        (1, "HND", "pair, no page axis"),
    ],
)
def test_paged_append_changes_only_its_slots(device, page_size, kv_layout, form):
    at, table, slots = ragged_batch(device, page_size)
    rows = random(2, 13, 2, 64, device=device)
    expected = random(2, 16, page_size, 2, 64, device=device, seed=1)

    def lay_out(dense):
        cache = dense.transpose(0, 1) if kv_layout == "NHD" else dense.permute(1, 0, 3, 2, 4)
        cache = cache.clone(memory_format=torch.contiguous_format)
        return cache.view(16, 2, 2, 64) if "no page axis" in form else cache

    cache = lay_out(expected)
    given = cache.unbind(1) if "pair" in form else cache
    flashinfer.append_paged_kv_cache(*rows, *at, given, *table, kv_layout)
    expected.view(2, -1, 2, 64)[:, slots] = rows[:, :11]
    assert_same_bits([cache], [lay_out(expected)])


@pytest.mark.parametrize(
    ("page_size", "widths", "joined"),
    [
        (1, (512, 64), False),
        (16, (512, 64), True),
        (64, (256, 64), False),
        (128, (96, 10), True),
        (4, (512, 0), False),
    ],
)
def test_mla_append_changes_only_its_slots(device, page_size, widths, joined):
    at, table, slots = ragged_batch(device, page_size)
    rows = random(13, sum(widths), device=device)
    expected = random(16, page_size, sum(widths), device=device, seed=1)
    caches = [part if joined else part.clone() for part in expected.clone().split(widths, 2)]
    flashinfer.append_paged_mla_kv_cache(*rows.split(widths, 1), *at, *caches, *table)
    expected.view(-1, sum(widths))[slots] = rows[:11]
    assert_same_bits(caches, expected.split(widths, 2))


def append_ones(memory, requests, positions, pages, starts=(0, 2, 4)):
    """Appends to pages 1 to 4 of `memory`, which are 4 slots each."""
    rows = memory.new_ones(len(requests), 1)
    at = ints(memory.device, requests, positions)
    table = ints(memory.device, pages, starts, [4, 4])
    flashinfer.append_paged_mla_kv_cache(rows, rows, *at, *memory[1:5].split(1, 2), *table)


STRAYS = {
    "positions must lie within the 8 slots of request 0, got 8": ([0], [8], [2, 0, 1, 3]),
    "positions must lie within the 8 slots of request 1, got -1": ([1], [-1], [2, 0, 1, 3]),
    "batch_indices must stay below the batch size 2, got 2": ([2], [0], [2, 0, 1, 3]),
    "kv_indices must name pages 0 to 3, got 4": ([1], [0], [2, 0, 4, 3]),
    "kv_indices must name pages 0 to 3, got -1": ([1], [0], [2, 0, -1, 3]),
    "kv_indptr must rise from 0 to at most 3": ([1], [4], [2, 0, 1]),
}


@pytest.mark.parametrize("message", STRAYS)
def test_stray_indices_are_an_error_on_the_host(message):
    memory = torch.zeros(6, 4, 2)
    with pytest.raises(ValueError, match=message):
        append_ones(memory, *STRAYS[message])
    assert not memory.any()


@pytest.mark.parametrize("message", STRAYS)
def test_stray_indices_are_skipped_on_the_device(device, monkeypatch, message):
    monkeypatch.setattr(page, "_check_owned", lambda table, cache: None)
    memory = torch.zeros(6, 4, 2, device=device)
    requests, positions, pages = STRAYS[message]
    append_ones(memory, [*requests, 0, 0, 0], [*positions, 3, 4, 5], pages)
    assert memory[1:].flatten(0, 1)[:, 0].nonzero().flatten().tolist() == [0, 1, 11]
    assert memory.sum() == 6


@pytest.mark.parametrize("batch", [0, 1, 300])
def test_batch_indices_and_positions(device, batch):
    counts = [request % 4 for request in range(3, batch + 3)]
    rows = [(i, 10 + i - count + j) for i, count in enumerate(counts) for j in range(count)]
    starts, lengths = ints(
        device, [sum(counts[:i]) for i in range(batch + 1)], range(10, 10 + batch)
    )
    buffers = torch.full((len(rows) + 2, 2), 7, dtype=torch.int32, device=device)
    given = buffers.unbind(1)
    returned = flashinfer.get_batch_indices_positions(starts, lengths, len(buffers), *given)
    assert all(one is other for one, other in zip(returned, given, strict=True))
    assert list(map(tuple, buffers.tolist())) == [*rows, (-1, 7), (-1, 7)]
    fresh = flashinfer.get_batch_indices_positions(starts, lengths, len(rows) + 1)
    assert list(map(tuple, torch.stack(fresh, 1).tolist())) == [*rows, (-1, 0)]


def test_a_request_with_no_pages_has_its_last_page_length():
    assert flashinfer.get_seq_lens(*ints("cpu", [0, 0, 3], [0, 16]), 16).tolist() == [0, 48]


def test_too_few_rows_for_the_batch():
    with pytest.raises(ValueError, match="nnz must be at least 3, got 2"):
        flashinfer.get_batch_indices_positions(*ints("cpu", [0, 3], [5]), 2)


@pytest.mark.parametrize(
    ("cache", "kv_layout", "error", "message"),
    [
        (torch.zeros(1, 2, 4, 1, 8), "DHN", ValueError, "kv_layout must be 'NHD' or 'HND'"),
        (torch.zeros(1, 3, 4, 1, 8), "NHD", ValueError, "K and V along axis 1"),
        (torch.zeros(1, 2, 4, 1, 8), "HND", ValueError, r"append_key must have shape \[tokens, 4"),
        (torch.zeros(1, 2, 4, 1, 8).half(), "NHD", TypeError, "append_key must have dtype"),
        ((torch.zeros(4, 8),) * 2, "NHD", ValueError, "must have 3 or 4 axes"),
        (None, "NHD", TypeError, "must be a tensor or a pair"),
    ],
)
def test_bad_caches(cache, kv_layout, error, message):
    at, table = ints("cpu", [0], [0]), ints("cpu", [0], [0, 1], [1])
    with pytest.raises(error, match=message):
        flashinfer.append_paged_kv_cache(*torch.ones(2, 1, 1, 8), *at, cache, *table, kv_layout)


def test_the_page_module_has_the_same_four_functions():
    assert len(page.__all__) == 4
    assert all(getattr(page, name) is getattr(flashinfer, name) for name in page.__all__)
