"""Scoring given continuations: a prefill of their trie, with the head only where it is read.

The texts are sorted, so that each shares the most with the one before it. Each becomes a branch of
the sample that computes the last token which they share, and computes only the rest:

    the cat sat down     the first sample computes all of these
    . . . . on it        the second forks from it after "sat"
    . . dog ran          and so does the third, after "the"
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.blocks.arrays import Ids
from kvgrove.engine.loop import Job
from kvgrove.engine.outputs import ContinuationScore, ScoreOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.prompts import Continuation, Prompt
from kvgrove.engine.readings import Readings
from kvgrove.engine.requests import Request, Sample
from kvgrove.engine.runner import Flight
from kvgrove.engine.sampling import not_finite
from kvgrove.engine.scheduler import Scheduler

_Tokens = NDArray[np.int32]

_NO_SAMPLING = SamplingParams()


class _Text(NamedTuple):
    """A prompt and one of its continuations."""

    owner: int  # the prompt's index
    prompt: Prompt
    continuation: Continuation
    tokens: _Tokens  # of both
    place: int  # of the score of the continuation's first token, among those of the call


class Scoring(Job[ScoreOutput]):
    draws = False

    def __init__(
        self,
        prompts: Sequence[Prompt],
        continuations: Sequence[Sequence[Continuation]],
        temperature: float,
    ) -> None:
        self._prompts, self._continuations = prompts, continuations
        counts = np.array([sum(len(each.tokens) for each in own) for own in continuations], int)
        self._starts, self._missing = counts.cumsum() - counts, counts
        self._owners = np.arange(len(prompts)).repeat(counts)
        self._logprobs, self._greedy = np.zeros(counts.sum()), np.zeros(counts.sum(), bool)
        self._places: dict[Request, Ids] = {}  # of the scores of each one's readings
        self._roots = [root for texts in self._groups() for root in self._grow(texts, temperature)]

    def feed(self, scheduler: Scheduler) -> None:
        for root in self._roots:
            scheduler.add(root)
        self._roots.clear()

    def deliver(self, flight: Flight, scheduler: Scheduler) -> list[ScoreOutput]:
        places, logprobs, greedy = [], [], []
        for request, entries, scores, is_greedy in flight.reads():
            places.append(self._places[request][entries])
            logprobs += [values[0] for _, values, _ in scores]
            greedy += is_greedy
        if not places:
            return []
        read = np.concatenate(places)
        self._logprobs[read], self._greedy[read] = logprobs, greedy
        if len(broken := read[np.isnan(self._logprobs[read])]):
            raise not_finite(self._owners[broken[0]])
        owners, counts = np.unique(self._owners[read], return_counts=True)
        self._missing[owners] -= counts
        return [self._result(index) for index in owners[self._missing[owners] == 0].tolist()]

    def _groups(self) -> list[list[_Text]]:
        """Equal tokens stand for equal KV only under equal images."""
        groups, place = defaultdict(list), 0
        for index, (prompt, own) in enumerate(zip(self._prompts, self._continuations, strict=True)):
            images = [(each.digest, each.start) for each in prompt.pictures]
            key = (*images, *prompt.tokens) if images else ()
            for each in own:
                tokens = np.array(each.context + each.tokens, np.int32)
                groups[key].append(_Text(index, prompt, each, tokens, place))
                place += len(each.tokens)
        return list(groups.values())

    def _grow(self, texts: list[_Text], temperature: float) -> Iterator[Sample]:
        """Build the trie, and yield its roots. A text's last token is only a target."""
        wanted: dict[Sample, list[Ids]] = defaultdict(list)  # each [position, target, place]
        path: list[Sample] = []  # those that compute the current text, from its start
        before: _Tokens = np.empty(0, np.int32)
        for text in sorted(texts, key=lambda text: text.tokens[:-1].tobytes(), reverse=True):
            inputs, (context, own) = text.tokens[:-1], text.continuation
            shared, before = _common_length(before, inputs), inputs
            while path and path[-1].shared >= shared:
                path.pop()
            if shared < len(inputs):
                prompt = replace(text.prompt, text=None, tokens=context + own[:-1])
                sample = Sample(Request(text.owner, prompt, _NO_SAMPLING, 0, frozenset()))
                sample.shared = shared
                if path:
                    path[-1].branches.append(sample)
                else:
                    yield sample
                path.append(sample)
            first, stop = len(context) - 1, len(inputs)  # the positions that predict its tokens
            for sample in reversed(path):
                if stop > first:
                    positions = np.arange(max(sample.shared, first), stop)
                    places = text.place + positions - first
                    wanted[sample].append(np.stack([positions, text.tokens[positions + 1], places]))
                stop = sample.shared
        for sample, parts in wanted.items():
            entries = np.concatenate(parts, 1)
            positions, targets, places = entries[:, entries[0].argsort(kind="stable")]
            sample.request.readings = Readings(positions, targets, 0, temperature)
            self._places[sample.request] = places

    def _result(self, index: int) -> ScoreOutput:
        prompt, start, outputs = self._prompts[index], self._starts[index], []
        for number, (context, tokens) in enumerate(self._continuations[index]):
            own, start = slice(start, start + len(tokens)), start + len(tokens)
            logprobs, is_greedy = self._logprobs[own].tolist(), bool(self._greedy[own].all())
            outputs.append(
                ContinuationScore(number, context, tokens, logprobs, sum(logprobs), is_greedy)
            )
        return ScoreOutput(index, prompt.text, prompt.tokens, outputs)


def _common_length(one: _Tokens, other: _Tokens) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length
