"""A prompt on its way through the engine, and each of its samples."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

from kvgrove.blocks.keys import Image, block_keys
from kvgrove.blocks.sequence import CachedSequence
from kvgrove.engine.outputs import CompletionOutput, Logprob, RequestOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.prompts import Prompt
from kvgrove.engine.text import Transcript


@dataclass(eq=False)
class Request:
    index: int
    prompt: Prompt
    params: SamplingParams
    max_tokens: int
    end_tokens: frozenset[int]  # the model's own, unless they are ignored
    seed: int = 0
    num_cached: int | None = None  # at its first admission
    keys: list[bytes] | None = None  # of the prompt's blocks, from when it nears admission
    outputs: list[CompletionOutput] = field(default_factory=list)  # as they finish

    @cached_property
    def images(self) -> list[Image]:
        return [(each.digest, each.start, each.length) for each in self.prompt.pictures]

    def stream(self, index: int) -> int:
        """The 64 bits that a sample's noise comes from: of the seed, the prompt and the index."""
        return int.from_bytes(sha256(b"%s %d" % (self._seeded_prompt, index)).digest()[:8])

    @cached_property
    def _seeded_prompt(self) -> bytes:
        tokens = self.prompt.tokens
        return block_keys(tokens, len(tokens), salt=self.seed, images=self.images)[0]

    def result(self) -> RequestOutput:
        outputs = sorted(self.outputs, key=lambda output: output.index)
        prompt = self.prompt
        return RequestOutput(self.index, prompt.text, prompt.tokens, outputs, self.num_cached or 0)


class Sample:
    """The GPU runs a step ahead of the host, so `num_drawn` may exceed the tokens known here."""

    def __init__(self, request: Request, index: int, transcript: Transcript) -> None:
        self.request, self.index = request, index
        self.stream = request.stream(index)
        self.tokens: list[int] = []
        self.num_drawn = 0
        self.last_draw = 0  # where its newest token is, among those of the last step
        self.sequence: CachedSequence | None = None
        self.followers: list[Sample] = []  # to be forked from it, once the prompt is computed
        self.finished = False
        self._transcript = transcript
        self._logprobs: list[dict[int, Logprob]] = []

    def add(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        """Take the next token. If that ends the sample, give its output to the request."""
        request, params, tokens = self.request, self.request.params, self.tokens
        tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        if token in request.end_tokens or token in (params.stop_token_ids or ()):
            shown = tokens if params.include_stop_str_in_output else tokens[:-1]
            reason = None if token in request.end_tokens else token
            self._finish("stop", reason, self._transcript.text(shown))
        elif stopped := self._transcript.find_stop(tokens):
            self._finish("stop", *stopped)
        elif len(tokens) == request.max_tokens:
            self._finish("length", None, self._transcript.text(tokens))

    def _finish(self, finish_reason: str, stop_reason: str | int | None, text: str) -> None:
        self.finished = True
        logprobs, total = self._logprobs or None, None
        if logprobs:
            self._transcript.respell(self.tokens, logprobs)
            total = sum(each[t].logprob for each, t in zip(logprobs, self.tokens, strict=True))
        self.request.outputs.append(
            CompletionOutput(
                self.index, text, self.tokens, total, logprobs, finish_reason, stop_reason
            )
        )
