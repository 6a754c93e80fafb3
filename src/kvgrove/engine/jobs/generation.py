"""Drawing `n` samples from each prompt."""

from collections.abc import Iterable
from typing import Any

from kvgrove.blocks.sequence import fill_in_last_token
from kvgrove.engine.loop import Job
from kvgrove.engine.outputs import RequestOutput
from kvgrove.engine.requests import Request, Sample
from kvgrove.engine.runner import Flight
from kvgrove.engine.sampling import NOT_FINITE, Scored, list_logprobs, not_finite
from kvgrove.engine.scheduler import Scheduler
from kvgrove.engine.text import Detokenizer, Transcript


class Generation(Job[RequestOutput]):
    def __init__(self, requests: Iterable[Request], tokenizer: Any) -> None:
        self._new, self._detokenizer = list(requests), Detokenizer(tokenizer)
        self._no_text = Detokenizer(None)

    def feed(self, scheduler: Scheduler) -> None:
        for request in self._new:
            self.start(request, scheduler)
        self._new.clear()

    def start(self, request: Request, scheduler: Scheduler) -> list[Sample]:
        """The first sample computes the prompt, and the others follow it."""
        detokenizer = self._detokenizer_for(request)
        samples = [Sample(request, index, detokenizer) for index in range(request.params.n)]
        samples[0].followers = samples[1:]
        scheduler.add(samples[0])
        return samples

    def fail(self, request: Request, error: ValueError, scheduler: Scheduler) -> None:
        raise error

    def deliver(self, flight: Flight, scheduler: Scheduler) -> list[RequestOutput]:
        for request, _, scores, _ in flight.reads():
            self._add_prompt_scores(request, scores)
        results: list[RequestOutput] = []
        for sample, token, scored in flight.draws():
            if sample.finished:
                continue
            request = sample.request
            if error := self._add(sample, token, scored):
                self.fail(request, error, scheduler)
                continue
            scheduler.stats.generated_tokens += 1
            if sample.finished:
                scheduler.release(sample)
                if len(request.outputs) == request.params.n:
                    results.append(request.result(request.outputs))
            elif sample.sequence is not None:
                fill_in_last_token(sample.sequence, token)
        return results

    def _add_prompt_scores(self, request: Request, scores: Iterable[Scored]) -> None:
        detokenizer, params = self._detokenizer_for(request), request.params
        tokens, listed = request.prompt.tokens, request.prompt_logprobs
        top = params.prompt_logprobs or 0
        listed += [list_logprobs(each, top, detokenizer.spell) for each in scores]
        if len(listed) == len(tokens) - 1:
            Transcript(detokenizer, tokens[:1], params).respell(tokens[1:], listed)

    def _add(self, sample: Sample, token: int, scored: Scored | None) -> ValueError | None:
        request, top = sample.request, sample.request.params.logprobs
        if token == NOT_FINITE:
            return not_finite(request.index, is_constrained=request.rules is not None)
        if sample.processor and (fault := sample.processor.accept(token)):
            return ValueError(f"prompt {request.index}: its grammar cannot be followed: {fault}")
        if scored is None or top is None:
            sample.add(token, None)
        else:
            sample.add(token, list_logprobs(scored, top, self._detokenizer_for(request).spell))
        return None

    def _detokenizer_for(self, request: Request) -> Detokenizer:
        return self._detokenizer if request.params.detokenize else self._no_text
