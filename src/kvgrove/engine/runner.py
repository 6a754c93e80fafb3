"""Queues a step on the device. Nothing here waits for it, until the step's tokens are read."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.memory import KVCache
from kvgrove.engine.model import POSITIONS, SLOTS, TOKENS, PagedModel, pack_inputs
from kvgrove.engine.outputs import Stats
from kvgrove.engine.planning import Planning
from kvgrove.engine.requests import Sample
from kvgrove.engine.sampling import Draw, draw_tokens, score_tokens
from kvgrove.engine.scheduler import Work
from kvgrove.models.images import Vision
from kvgrove.runtime.uploads import upload_array

Scored = tuple[list[int], list[float], int]  # one row of `Scores`


class Flight:
    """A step's tokens and their scores, on their way to the host."""

    def __init__(self, work: Work, results: Sequence[Tensor]) -> None:
        self.work = work
        self._results = [result.to("cpu", non_blocking=True) for result in results]
        on_gpu = results and results[0].is_cuda
        self._arrival = torch.cuda.current_stream().record_event() if on_gpu else None

    def land(self) -> Iterator[tuple[Sample, int, Scored | None]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        columns = [result.tolist() for result in self._results]
        for (_, sample), token, *scores in zip(self.work.draws, *columns, strict=True):
            yield sample, token, tuple(scores) or None


class Runner:
    def __init__(
        self,
        model: PagedModel,
        cache: KVCache,
        planning: Planning,
        graphs: DecodeGraphs | None,
        stats: Stats,
    ) -> None:
        self.model, self.cache, self.planning, self.graphs = model, cache, planning, graphs
        self.vision = Vision(model.source) if model.has_mrope else None
        self._stats = stats
        self._drawn = torch.empty(0)  # the last step's tokens

    @torch.inference_mode(False)  # buffers made here outlive the caller's mode
    @torch.no_grad()
    def launch(self, work: Work) -> Flight:
        self.cache.run(work.transfers)
        with torch.autocast(self.model.device.type, enabled=False):
            logits = self._forward(work)
        if not work.draws:
            return Flight(work, ())
        draws = [Draw(row, s.request.params, s.stream, s.num_drawn) for row, s in work.draws]
        self._drawn = tokens = draw_tokens(logits, draws)
        for index, (_, sample) in enumerate(work.draws):
            sample.num_drawn += 1
            sample.last_draw = index
        if wanted := [draw.params.logprobs for draw in draws if draw.params.logprobs is not None]:
            rows = [draw.row for draw in draws]
            return Flight(work, (tokens, *score_tokens(logits, rows, tokens, max(wanted))))
        return Flight(work, (tokens,))

    def _forward(self, work: Work) -> Tensor:
        """The logits of each row's last token."""
        batch, rows, model = work.batch, len(work.samples), self.model
        inputs = pack_inputs(batch, model.has_mrope)
        images = self._place_images(work, inputs)
        only_decodes = work.num_decoding == rows
        if only_decodes and self.graphs is not None:
            size = self.graphs.size_for(rows)
            inputs = np.pad(inputs, ((0, 0), (0, size - rows)))
            inputs[SLOTS, rows:] = -1
            attends = self.planning.in_place(batch, size, self._stats)
            forward = partial(model, cache=self.cache, attends=attends)
            return self.graphs.run(self._upload(work, inputs), forward)[:rows]
        attends = self.planning.fresh(batch, self._stats if only_decodes else None)
        ends = upload_array(batch.query_lens.cumsum(dtype=np.int64) - 1, model.device)
        return model(self._upload(work, inputs), self.cache, attends, ends, images)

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
            positions, known = (
                inputs[POSITIONS:, end - count : end],
                prompt.positions[:, start:stop],
            )
            positions += prompt.delta
            positions[:, : known.shape[1]] = known
            for picture in prompt.pictures:
                first, last = (
                    max(start - picture.start, 0),
                    min(stop - picture.start, picture.length),
                )
                if first < last:
                    features = self.vision.embed(picture)[first:last]
                    images.append((end - stop + picture.start + first, features))
                if last == picture.length:
                    picture.features = None
        return images
