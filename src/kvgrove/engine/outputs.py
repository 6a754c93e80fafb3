"""What `LLM` returns, and what it counts."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """One sample of one prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token; the chosen one comes first
    finish_reason: str | None  # "stop" or "length"; None while `AsyncLLM` is still drawing it
    stop_reason: str | int | None  # the stop string or token; None for the model's own end token

    @property
    def token_logprobs(self) -> list[float] | None:
        if self.logprobs is None:
            return None
        return [
            each[token].logprob for each, token in zip(self.logprobs, self.token_ids, strict=True)
        ]


@dataclass
class RequestOutput:
    """All the samples of one prompt."""

    index: int  # of the prompt, in its call
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)

    @property
    def request_id(self) -> str:
        """`index`, as vLLM gives it."""
        return str(self.index)


@dataclass
class ContinuationScore:
    """One continuation of one prompt."""

    index: int
    prompt_token_ids: list[int]  # that it follows: white space at their end goes to a text
    token_ids: list[int]
    token_logprobs: list[float]
    cumulative_logprob: float
    is_greedy: bool  # whether each of its tokens is the likeliest


@dataclass
class ScoreOutput:
    """All the continuations of one prompt."""

    index: int
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[ContinuationScore]


@dataclass
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` begin with the prompt's."""

    tokens: list[int]
    text: str
    cum_logprob: float
    logprobs: list[dict[int, Logprob]]  # for each new token, the candidates that it was among
    finish_reason: str


@dataclass
class BeamSearchOutput:
    index: int
    sequences: list[BeamSearchSequence]  # the best first


@dataclass
class Stats:
    """Totals since the engine was made."""

    prompt_tokens: int = 0  # each prompt counts once, however many samples it has
    cached_tokens: int = 0  # of those, found in the cache
    generated_tokens: int = 0
    preemptions: int = 0
    seconds: float = 0.0
    attended_tokens: int = 0  # in decode steps, over all layers: the KV that rows attended to
    loaded_tokens: int = 0  # the KV that was read for them

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0

    @property
    def reads_saved(self) -> float:
        return 1 - self.loaded_tokens / self.attended_tokens if self.attended_tokens else 0.0
