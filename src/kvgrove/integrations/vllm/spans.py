"""Spans of a prompt whose tokens all see each other, as those of an image do in Gemma 3 and 4.

A query in a span sees what it would in a non-causal row that ended with the span. So these queries
get a second plan, of such rows, and its results replace those of the step's causal plan.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvgrove.runtime.numba_jit import Ints

Spans = Mapping[int, Sequence[tuple[int, int]]]  # for a row: first and last positions


class SpanRows(NamedTuple):
    """A row for each span that has queries in this step."""

    rows: Ints  # of the batch, whose blocks they read
    seq_lens: list[int]
    query_lens: list[int]
    tokens: Ints  # each query's index in the batch
    longest: int  # of the whole spans


def find_span_rows(spans: Spans, seq_lens: Tensor, query_start_loc: Tensor) -> SpanRows | None:
    """The tensors are on the host. Its lengths are exact for prefills, where all spans lie."""
    lengths, starts = seq_lens.tolist(), query_start_loc.tolist()
    found = []
    for row, own in spans.items():
        done = lengths[row] - (starts[row + 1] - starts[row])
        for first, last in own:
            start, stop = max(first, done), min(last + 1, lengths[row])
            if start < stop:
                tokens = np.arange(start, stop) + starts[row] - done
                found.append((row, stop, tokens, last + 1 - first))
    if not found:
        return None
    rows, stops, queries, widths = zip(*found, strict=True)
    counts = [len(each) for each in queries]
    return SpanRows(np.array(rows), list(stops), counts, np.concatenate(queries), max(widths))
