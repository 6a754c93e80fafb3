"""A prompt on its way through the engine, and each of its samples."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

from kvgrove.blocks.keys import Image, block_keys
from kvgrove.blocks.sequence import CachedSequence
from kvgrove.engine.outputs import CompletionOutput, Logprob, RequestOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.processors import Processor, Rules
from kvgrove.engine.prompts import Prompt
from kvgrove.engine.readings import Readings
from kvgrove.engine.text import Detokenizer, Transcript


@dataclass(eq=False)
class Request:
    index: int
    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # 0 if it is only scored
    end_tokens: frozenset[int]  # the model's own, unless they are ignored
    seed: int = 0
    rules: Rules | None = None
    readings: Readings | None = None
    num_cached: int | None = None  # at its first admission
    keys: list[bytes] | None = None  # of the prompt's blocks, from when it nears admission
    outputs: list[CompletionOutput] = field(default_factory=list)  # as they finish
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)

    @cached_property
    def images(self) -> list[Image]:
        return [(each.digest, each.start, each.length) for each in self.prompt.pictures]

    @property
    def hit_options(self) -> dict[str, Any]:
        """For the prefix cache's `admit` and `lookup`."""
        return {"images": self.images, "max_cached": self.readings and self.readings.next_position}

    def stream(self, index: int) -> int:
        """The 64 bits that a sample's noise comes from: of the seed, the prompt and the index."""
        return int.from_bytes(sha256(b"%s %d" % (self._seeded_prompt, index)).digest()[:8])

    @cached_property
    def _seeded_prompt(self) -> bytes:
        tokens = self.prompt.tokens
        return block_keys(tokens, len(tokens), salt=self.seed, images=self.images)[0]

    def result(self, outputs: list[CompletionOutput]) -> RequestOutput:
        prompt, outputs = self.prompt, sorted(outputs, key=lambda output: output.index)
        scores = None if self.params.prompt_logprobs is None else [None, *self.prompt_logprobs]
        cached = self.num_cached or 0
        return RequestOutput(self.index, prompt.text, prompt.tokens, outputs, cached, scores)


class Sample:
    """A row for the scheduler: its request's prompt, then `tokens`.

    The GPU runs a step ahead of the host, so `num_drawn` may exceed the tokens known here.
    """

    def __init__(
        self, request: Request, index: int = 0, detokenizer: Detokenizer | None = None
    ) -> None:
        self.request, self.index, self._detokenizer = request, index, detokenizer
        self.tokens: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self.processor = Processor(request.rules) if request.rules else None
        self.num_drawn = 0
        self.last_draw = 0  # where its newest token is, among those of the last step
        self.sequence: CachedSequence | None = None
        self.finished = False
        self.followers: list[Sample] = []  # to be forked from it, once the prompt is computed

        self.parks = False  # whether it ends with its first draw, and waits for branches
        self.branches: list[Sample] = []  # to be forked from it, once it has ended
        self.parent: Sample | None = None  # that it is a branch of
        self.shared = 0  # the tokens that it has in common with that one

    @cached_property
    def stream(self) -> int:
        return self.request.stream(self.index)

    @cached_property
    def transcript(self) -> Transcript:
        detokenizer = self._detokenizer or Detokenizer(None)
        return Transcript(detokenizer, self.request.prompt.tokens, self.request.params)

    def add(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        """Take the next token. If that ends the sample, give its output to the request."""
        request, params, tokens = self.request, self.request.params, self.tokens
        tokens.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        if token in request.end_tokens or token in (params.stop_token_ids or ()):
            shown = tokens if params.include_stop_str_in_output else tokens[:-1]
            reason = None if token in request.end_tokens else token
            self._finish("stop", reason, self.transcript.text(shown))
        elif stopped := self.transcript.find_stop(tokens):
            self._finish("stop", *stopped)
        elif len(tokens) == request.max_tokens:
            self._finish("length", None, self.transcript.text(tokens))

    def _finish(self, finish_reason: str, stop_reason: str | int | None, text: str) -> None:
        self.finished = True
        logprobs = [*self.logprobs] or None  # copies, since earlier results still read these
        output = CompletionOutput(
            self.index, text, [*self.tokens], None, logprobs, finish_reason, stop_reason
        )
        if logprobs:
            self.transcript.respell(self.tokens, logprobs)
            output.cumulative_logprob = sum(output.token_logprobs or ())
        self.request.outputs.append(output)
