"""Queues a step on the device. Nothing here waits for it, until the step's tokens are read."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.memory import KVCache
from kvgrove.engine.model import TOKENS, PagedModel
from kvgrove.engine.outputs import Stats
from kvgrove.engine.planning import Planning
from kvgrove.engine.processors import process
from kvgrove.engine.requests import Request, Sample
from kvgrove.engine.sampling import Draw, Scored, draw_tokens, drawn_from, score_tokens
from kvgrove.engine.scheduler import Work
from kvgrove.models.images import Vision
from kvgrove.runtime.uploads import upload_array

_READ_AT_ONCE = 256  # rows of logits in float32


class Flight:
    """A step's tokens and scores, on their way to the host."""

    def __init__(self, work: Work, drawn: Sequence[Tensor], read: Sequence[Tensor]) -> None:
        self.work = work
        self._drawn, self._read = (
            [each.to("cpu", non_blocking=True) for each in columns] for columns in (drawn, read)
        )
        on_gpu = any(each.is_cuda for each in (*drawn, *read))
        self._arrival = torch.cuda.current_stream().record_event() if on_gpu else None

    def draws(self) -> Iterator[tuple[Sample, int, Scored | None]]:
        columns = self._landed(self._drawn)
        for (_, sample), token, *scores in zip(self.work.draws, *columns, strict=True):
            yield sample, token, tuple(scores) or None

    def reads(self) -> Iterator[tuple[Request, slice, list[Scored], list[bool]]]:
        """Entries of a request's readings, their scores, and whether each is the likeliest."""
        rows = zip(*self._landed(self._read), strict=True)
        for row, _, entries in self.work.reads:
            own = list(islice(rows, entries.stop - entries.start))
            request = self.work.samples[row].request
            yield request, entries, [each[1:] for each in own], [each[0] for each in own]

    def _landed(self, columns: list[Tensor]) -> list[list[Any]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [each.tolist() for each in columns]


class Runner:
    def __init__(
        self,
        model: PagedModel,
        cache: KVCache,
        planning: Planning,
        graphs: DecodeGraphs | None,
        stats: Stats,
        processed_logprobs: bool,
    ) -> None:
        self.model, self.cache, self.planning, self.graphs = model, cache, planning, graphs
        self.vision = Vision(model.source) if model.has_mrope else None
        self._stats, self._processed_logprobs = stats, processed_logprobs
        self._drawn = torch.empty(0)  # the last step's tokens

    @torch.inference_mode(False)  # buffers made here outlive the caller's mode
    @torch.no_grad()
    def forward(self, work: Work) -> Tensor:
        """The logits of each row's last token, if any draws, and then of those that are read."""
        self.cache.run(work.transfers)
        with torch.autocast(self.model.device.type, enabled=False):
            return self._forward(work)

    @torch.inference_mode(False)
    @torch.no_grad()
    def draw(self, work: Work, logits: Tensor) -> Flight:
        ends = len(work.samples) if work.draws and work.reads else None
        drawn = self._draw(work, logits[:ends]) if work.draws else ()
        return Flight(work, drawn, _read(work, logits[ends:]) if work.reads else ())

    def _draw(self, work: Work, raw: Tensor) -> tuple[Tensor, ...]:
        draws = [Draw(row, s.request.params, s.stream, s.num_drawn) for row, s in work.draws]
        logits = raw
        processors = [None if each.finished else each.processor for _, each in work.draws]
        if any(processors):
            logits = _rows_that_draw(work, raw).float()
            process(logits, processors)
            draws = [draw._replace(row=row) for row, draw in enumerate(draws)]
        self._drawn = tokens = draw_tokens(logits, draws)
        for index, (_, sample) in enumerate(work.draws):
            sample.num_drawn += 1
            sample.last_draw = index
        if not (wanted := [d.params.logprobs for d in draws if d.params.logprobs is not None]):
            return (tokens,)
        if self._processed_logprobs:
            logits = drawn_from(logits, draws, tokens)
        else:
            logits = _rows_that_draw(work, raw)
        return tokens, *score_tokens(logits, tokens, max(wanted))

    def _forward(self, work: Work) -> Tensor:
        batch, rows, model = work.batch, len(work.samples), self.model
        inputs = model.pack(batch)
        images, only_decodes = self._place_images(work, inputs), work.only_decodes
        if only_decodes and self.graphs is not None:
            size = self.graphs.size_for(rows)
            inputs = model.pad(inputs, size - rows)
            attends = self.planning.in_place(batch, size, self._stats)
            forward = partial(model, cache=self.cache, attends=attends)
            return self.graphs.run(self._upload(work, inputs), forward, model.state_rows)[:rows]
        attends = self.planning.fresh(batch, self._stats if only_decodes else None)
        kept = batch.query_lens.cumsum(dtype=np.int64) - 1
        if work.reads:
            kept = np.append(kept[: rows if work.draws else 0], np.unique(_read_tokens(work)))
        elif not work.draws:
            kept = kept[-1:]
        keep = upload_array(kept, model.device)
        return model(
            self._upload(work, inputs), self.cache, attends, keep, images, batch.query_lens
        )

    def _upload(self, work: Work, inputs: Ids) -> Tensor:
        """Rows that decode take their tokens from the last step, without the host seeing them."""
        count = work.num_decoding
        inputs[TOKENS, :count] = [sample.last_draw for sample in work.samples[:count]]
        uploaded = upload_array(inputs, self.model.device)
        if count:
            uploaded[TOKENS, :count] = self._drawn[uploaded[TOKENS, :count]].clamp_(min=0)
        return uploaded

    def _place_images(self, work: Work, inputs: Ids) -> list[tuple[int, Tensor]]:
        """Give rows with images their M-RoPE positions, and return the embeddings of the step."""
        if self.vision is None:
            return []
        images, end = [], 0
        lengths = zip(work.batch.seq_lens.tolist(), work.batch.query_lens.tolist(), strict=True)
        for sample, (stop, count) in zip(work.samples, lengths, strict=True):
            prompt, start, end = sample.request.prompt, stop - count, end + count
            if prompt.positions is None:
                continue
            positions = inputs[self.model.position_rows, end - count : end]
            known = prompt.positions[:, start:stop]
            positions += prompt.delta
            positions[:, : known.shape[1]] = known
            for picture in prompt.pictures:
                first = max(start - picture.start, 0)
                last = min(stop - picture.start, picture.length)
                if first < last:
                    features = self.vision.embed(picture)[first:last]
                    images.append((end - stop + picture.start + first, features))
                if last == picture.length:
                    picture.features = None
        return images


def _rows_that_draw(work: Work, logits: Tensor) -> Tensor:
    return logits[upload_array(np.array([row for row, _ in work.draws]), logits.device)]


def _read_tokens(work: Work) -> Ids:
    """For each entry that is read, the index of its position among the step's tokens."""
    shifts = work.batch.query_lens.cumsum(dtype=np.int64) - work.batch.seq_lens
    return np.concatenate([own.positions[part] + shifts[row] for row, own, part in work.reads])


def _read(work: Work, logits: Tensor) -> list[Tensor]:
    """Whether each entry's target is the likeliest token, and then its `Scores`."""
    rows = np.unique(_read_tokens(work), return_inverse=True)[1]
    targets = np.concatenate([own.targets[part] for _, own, part in work.reads])
    top = max(own.top for _, own, _ in work.reads)
    temperature, parts = work.reads[0][1].temperature, []  # which a whole call shares
    for some in upload_array(np.stack([rows, targets]), logits.device).split(_READ_AT_ONCE, 1):
        x = logits[some[0]]
        tempered = x if temperature == 1 else x.float() / temperature
        parts.append((x.argmax(1) == some[1], *score_tokens(tempered, some[1], top)))
    return [torch.cat(column) for column in zip(*parts, strict=True)]
