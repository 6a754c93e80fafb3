"""From a ragged batch's row offsets to each row's request and position."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.runtime.launch import Launcher

_ROWS = 256


@triton.jit(do_not_specialize=["num_rows", "num_requests"])
def find_requests(
    starts: tl.tensor,  # [requests + 1], rising
    lengths: tl.tensor,  # [requests], with the new rows counted
    requests: tl.tensor,  # [rows], written
    positions: tl.tensor,  # [rows], written
    num_rows: tl.int32,
    num_requests: tl.int32,
    request_stride: tl.tensor,
    position_stride: tl.tensor,
    ROWS: tl.constexpr,
    ZERO_SPARE: tl.constexpr,  # whether the rows of no request get position 0
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    # A binary search for the last request that starts at or before the row.
    request = tl.zeros([ROWS], tl.int32)
    candidates = num_requests + 1
    while candidates > 1:
        half = candidates // 2
        request += tl.where(tl.load(starts + request + half) <= row, half, 0)
        candidates -= half

    owned = (request < num_requests) & (row >= tl.load(starts))
    position = row + tl.load(lengths + request, owned) - tl.load(starts + request + 1, owned)
    tl.store(requests + row * request_stride, tl.where(owned, request, -1), row < num_rows)
    written = (row < num_rows) & (owned | ZERO_SPARE)
    tl.store(positions + row * position_stride, tl.where(owned, position, 0), written)


_launch = Launcher(find_requests)


def number_rows(
    starts: Tensor, lengths: Tensor, requests: Tensor, positions: Tensor, zero_spare: bool
) -> None:
    count = requests.numel()
    _launch(
        starts.device,
        (-(-count // _ROWS), 1, 1),
        (starts, lengths, requests, positions),
        (count, lengths.numel()),
        (requests.stride(0), positions.stride(0), _ROWS, zero_spare),
    )
