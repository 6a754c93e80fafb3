"""Beam search. A beam is a sample that draws once, and whose successors are its branches."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kvgrove.engine.loop import Job
from kvgrove.engine.outputs import BeamSearchOutput, BeamSearchSequence
from kvgrove.engine.params import BeamSearchParams
from kvgrove.engine.requests import Request, Sample
from kvgrove.engine.runner import Flight
from kvgrove.engine.sampling import NOT_FINITE, Scored, list_logprobs, not_finite
from kvgrove.engine.scheduler import Scheduler
from kvgrove.engine.text import Detokenizer, Transcript


class _Beam(NamedTuple):
    tokens: list[int]
    cum_logprob: float
    candidates: list[Scored]  # that each token was among


class _Search:
    """One prompt's."""

    def __init__(self, request: Request, params: BeamSearchParams) -> None:
        self.request, self._params = request, params
        self.live = {_sample(request, 0, []): _Beam([], 0.0, [])}
        self.drawn: dict[Sample, Scored] = {}
        self._ended: list[_Beam] = []

    def advance(self, scheduler: Scheduler) -> None:
        """Once each live beam has drawn: keep the best of their candidates."""
        parents, width = list(self.live), self._params.beam_width
        tokens = np.array([self.drawn[each][0] for each in parents])  # [beams, 1 + 2 * width]
        totals = np.array([self.drawn[each][1] for each in parents])
        totals += np.array([[self.live[each].cum_logprob] for each in parents])
        totals[(tokens[:, 1:] == tokens[:, :1]).any(1), 0] = -np.inf  # the drawn one, listed again
        ends = np.isin(tokens, list(self.request.end_tokens))

        def best(among: Any) -> list[tuple[Sample, _Beam]]:
            allowed, found = np.where(among, totals, -np.inf), []
            for place in (-allowed).argsort(axis=None, kind="stable")[:width].tolist():
                if (total := float(allowed.flat[place])) > -np.inf:
                    parent = parents[place // tokens.shape[1]]
                    (earlier, _, candidates), token = self.live[parent], int(tokens.flat[place])
                    beam = _Beam([*earlier, token], total, [*candidates, self.drawn[parent]])
                    found.append((parent, beam))
            return found

        self._ended = self._top(self._ended + [beam for _, beam in best(ends)])
        going = best(~ends)
        if going and len(going[0][1].tokens) == self.request.max_tokens:
            self._ended, going = self._top(self._ended + [beam for _, beam in going]), []
        elif going and self._is_settled(going[0][1]):
            going = []
        self.live, self.drawn, branches = {}, {}, defaultdict(list)
        for index, (parent, beam) in enumerate(going):
            self.live[sample := _sample(self.request, index, beam.tokens)] = beam
            branches[parent].append(sample)
        for parent in parents:
            scheduler.branch(parent, branches[parent])

    def result(self, detokenizer: Detokenizer) -> BeamSearchOutput:
        request, sequences = self.request, []
        # Beams share most of their draws, so each is listed once.
        draws = {id(each): each for beam in self._ended for each in beam.candidates}
        listed = {
            key: list_logprobs(each, len(each[0]), detokenizer.spell) for key, each in draws.items()
        }
        transcript = Transcript(detokenizer, request.prompt.tokens, request.params)
        for tokens, total, candidates in self._ended:
            logprobs = [listed[id(each)] for each in candidates]
            transcript.respell(tokens, logprobs)
            whole = request.prompt.tokens + tokens
            reason = "stop" if tokens[-1] in request.end_tokens else "length"
            text = detokenizer.decode(whole, skip_special_tokens=False)
            sequences.append(BeamSearchSequence(whole, text, total, logprobs, reason))
        return BeamSearchOutput(request.index, sequences)

    def _score(self, cum_logprob: float, length: int) -> float:
        return float(cum_logprob / length**self._params.length_penalty)

    def _top(self, beams: list[_Beam]) -> list[_Beam]:
        beams.sort(key=lambda beam: -self._score(beam.cum_logprob, len(beam.tokens)))
        return beams[: self._params.beam_width]

    def _is_settled(self, leader: _Beam) -> bool:
        """Whether no live beam can still pass an ended one, even if its tokens cost nothing."""
        if len(self._ended) < self._params.beam_width:
            return False
        last, lengths = self._ended[-1], (len(leader.tokens) + 1, self.request.max_tokens)
        most = max(self._score(leader.cum_logprob, length) for length in lengths)
        return most < self._score(last.cum_logprob, len(last.tokens))


def _sample(request: Request, index: int, tokens: list[int]) -> Sample:
    sample = Sample(request, index)
    sample.tokens, sample.num_drawn, sample.parks = tokens, len(tokens), True
    sample.shared = len(request.prompt.tokens) + len(tokens) - 1 if tokens else 0
    return sample


class BeamSearch(Job[BeamSearchOutput]):
    """As many prompts at a time as have seats and blocks for all of their beams."""

    def __init__(self, params: Mapping[Request, BeamSearchParams], tokenizer: Any) -> None:
        self._waiting, self._params = deque(params), params
        self._searches: dict[Request, _Search] = {}
        self._detokenizer = Detokenizer(tokenizer)

    def feed(self, scheduler: Scheduler) -> None:
        while self._waiting and (not self._searches or self._has_room(scheduler)):
            request = self._waiting.popleft()
            self._searches[request] = search = _Search(request, self._params[request])
            scheduler.add(*search.live)

    def deliver(self, flight: Flight, scheduler: Scheduler) -> list[BeamSearchOutput]:
        results = []
        for sample, token, scored in flight.draws():
            if token == NOT_FINITE or scored is None:
                raise not_finite(sample.request.index)
            search = self._searches[sample.request]
            own = 1 + (sample.request.params.logprobs or 0)  # a wider search may have listed more
            search.drawn[sample] = scored[0][:own], scored[1][:own], scored[2]
            scheduler.stats.generated_tokens += 1
            if len(search.drawn) == len(search.live):
                search.advance(scheduler)
                if not search.live:
                    results.append(self._searches.pop(sample.request).result(self._detokenizer))
        return results

    def _has_room(self, scheduler: Scheduler) -> bool:
        size, seats, tokens = scheduler.cache.block_size, 0, 0
        for request in (*self._searches, self._waiting[0]):
            seats += (width := self._params[request].beam_width)
            tokens += len(request.prompt.tokens) + width * (request.max_tokens + size)
        return seats <= scheduler.max_rows and tokens <= scheduler.cache.min_capacity
