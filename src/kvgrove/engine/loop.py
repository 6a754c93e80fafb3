"""The loop of steps. The host prepares each while the device computes the one before."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvgrove.blocks.sequence import fill_in_last_token
from kvgrove.engine.outputs import Logprob, RequestOutput, Stats
from kvgrove.engine.requests import Request, Sample
from kvgrove.engine.runner import Flight, Runner, Scored
from kvgrove.engine.sampling import NOT_FINITE
from kvgrove.engine.scheduler import Scheduler, Work
from kvgrove.engine.text import Detokenizer, Transcript


def first_samples(requests: Iterable[Request], tokenizer: Any) -> Iterator[Sample]:
    """The first sample of each request, with the others as its followers."""
    detokenizer = Detokenizer(tokenizer)
    for request in requests:
        first, *others = (
            Sample(request, index, Transcript(detokenizer, request.prompt.tokens, request.params))
            for index in range(request.params.n)
        )
        first.followers = others
        yield first


def run_steps(
    scheduler: Scheduler, runner: Runner, tokenizer: Any, stats: Stats
) -> Iterator[RequestOutput | Work]:
    """Yield each result as it is completed, and each step as it ends.

    A step is launched before the tokens of the last one are known. So a sample that stops early is
    computed once more, and that token is thrown away.
    """
    spell = Detokenizer(tokenizer).spell
    previous: Flight | None = None
    while (work := scheduler.next_step()) or previous:
        flight = runner.launch(work) if work else None
        if previous:
            yield from _deliver(previous, scheduler, spell, stats)
            yield previous.work
        if work:
            scheduler.commit(work)
        previous = flight


def _deliver(
    flight: Flight, scheduler: Scheduler, spell: Callable[[int], str | None], stats: Stats
) -> Iterator[RequestOutput]:
    for sample, token, scored in flight.land():
        if sample.finished:
            continue
        request = sample.request
        if token == NOT_FINITE:
            raise ValueError(
                f"prompt {request.index}: the model's logits are not finite; "
                f"check its weights, or use a dtype with more range"
            )
        sample.add(token, _logprobs(scored, request.params.logprobs, spell))
        stats.generated_tokens += 1
        if sample.finished:
            scheduler.release(sample)
            if len(request.outputs) == request.params.n:
                yield request.result()
        elif sample.sequence is not None:
            fill_in_last_token(sample.sequence, token)


def _logprobs(
    scored: Scored | None, count: int | None, spell: Callable[[int], str | None]
) -> dict[int, Logprob] | None:
    if scored is None or count is None:
        return None
    tokens, values, rank = scored
    found: dict[int, Logprob] = {}
    for place, token in enumerate(tokens[: 1 + count]):
        found.setdefault(token, Logprob(values[place], place or rank, spell(token)))
    return found
