"""Generation whose requests come and go while it runs. All of this is on the engine's thread."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import takewhile
from traceback import clear_frames
from typing import Any

from kvgrove.engine.core import Engine
from kvgrove.engine.intake import Intake
from kvgrove.engine.jobs.generation import Generation
from kvgrove.engine.outputs import CompletionOutput, Logprob, RequestOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.requests import Request, Sample
from kvgrove.engine.runner import Flight
from kvgrove.engine.scheduler import Scheduler


@dataclass(eq=False)
class Stream:
    """One request, as its caller hands it over."""

    index: int
    prompt: Any
    params: SamplingParams
    post: Callable[[RequestOutput | BaseException], None]
    is_abandoned: bool = False  # which the caller's thread sets
    samples: list[Sample] = field(default_factory=list)


class _Unfinished(CompletionOutput):
    """A sample so far. Its lists and its text are made only for a caller who reads them."""

    def __init__(self, sample: Sample) -> None:
        self.index, self._sample, self._length = sample.index, sample, len(sample.tokens)
        self._transcript = sample.transcript
        self.finish_reason = self.stop_reason = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompletionOutput, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        return self._sample.tokens[: self._length]

    @cached_property
    def logprobs(self) -> list[dict[int, Logprob]] | None:  # type: ignore[override]
        if self._sample.request.params.logprobs is None:
            return None
        listed = self._sample.logprobs[: self._length]
        self._transcript.respell(self.token_ids, listed, goes_on=True)
        return listed

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        return self._transcript.settled_text(self.token_ids)

    @property
    def token_logprobs(self) -> list[float] | None:
        """Without the cost of decoding `logprobs`."""
        if self._sample.request.params.logprobs is None:
            return None
        pairs = zip(self._sample.logprobs, self.token_ids, strict=False)
        return [listed[token].logprob for listed, token in pairs]

    @cached_property
    def cumulative_logprob(self) -> float | None:  # type: ignore[override]
        return None if (each := self.token_logprobs) is None else sum(each)


class Streaming(Generation):
    """Takes streams from `arrivals`, and posts each its results. It can be run again and again.

    It takes none beyond a None, which stands for something that waits for the engine to be idle.

    If the model has changed when one arrives, the run ends early. The next one computes the
    unfinished samples anew, and they go on under the new model.
    """

    def __init__(
        self, engine: Engine, arrivals: deque[Stream | None], seed: Callable[[list[Request]], None]
    ) -> None:
        super().__init__([], engine.tokenizer)
        self._engine, self._arrivals, self._seed = engine, arrivals, seed
        self._streams: dict[Request, Stream] = {}
        self._checked: list[Stream] = []  # that had arrived when the model was last compared
        self._withdrawn: list[Sample] = []
        self._is_ending = False

    @property
    def is_idle(self) -> bool:
        return not (self._streams or self._due())

    def run(self) -> None:
        self._is_ending = False
        self._take(self._due())
        try:
            self._engine.refresh()
            for _ in self._engine.run(self):
                pass
            if self._streams and not self._is_ending:
                raise ValueError("the changed model's cache has no room for this request")
        except BaseException as error:  # that is no single request's
            clear_frames(error.__traceback__)  # or it would keep the cache's tensors through sleep
            for stream in (*self._checked, *self._streams.values()):
                stream.post(error)
            self._checked, self._streams, self._withdrawn = [], {}, []

    def feed(self, scheduler: Scheduler) -> None:
        for request in [each for each, stream in self._streams.items() if stream.is_abandoned]:
            self._drop(request, scheduler)
        if self._is_ending:
            return
        while self._withdrawn:
            scheduler.add(self._withdrawn.pop(0))
        if not self._checked and (due := self._due()):
            if self._engine.is_stale():
                self._withdrawn, self._is_ending = scheduler.withdraw(), True
                return
            self._take(due)
        intake = Intake(self._engine) if self._checked else None
        while intake and self._checked:
            self._start(self._checked.pop(0), intake, scheduler)

    def deliver(self, flight: Flight, scheduler: Scheduler) -> list[RequestOutput]:
        super().deliver(flight, scheduler)
        for request in dict.fromkeys(sample.request for _, sample in flight.work.draws):
            if stream := self._streams.get(request):
                going = [_Unfinished(each) for each in stream.samples if not each.finished]
                stream.post(request.result([*request.outputs, *going]))
                if not going:
                    del self._streams[request]
        return []

    def fail(self, request: Request, error: ValueError, scheduler: Scheduler) -> None:
        self._drop(request, scheduler).post(error)

    def _due(self) -> list[Stream]:
        return [*filter(None, takewhile(bool, self._arrivals.copy()))]

    def _take(self, due: list[Stream]) -> None:
        self._checked += due
        for _ in due:
            self._arrivals.popleft()

    def _start(self, stream: Stream, intake: Intake, scheduler: Scheduler) -> None:
        if stream.is_abandoned:
            return
        try:
            if len(prompts := intake.list_prompts(stream.prompt)) != 1:
                raise ValueError(f"AsyncLLM takes one prompt in a call, got {len(prompts)}")
            request = intake.request(stream.index, prompts[0], stream.params)
        except Exception as error:  # a template or an image can raise anything
            return stream.post(error)
        self._seed([request])
        self._streams[request], stream.samples = stream, self.start(request, scheduler)

    def _drop(self, request: Request, scheduler: Scheduler) -> Stream:
        stream = self._streams.pop(request)
        for sample in stream.samples:
            sample.finished = True
            scheduler.release(sample)
        return stream
