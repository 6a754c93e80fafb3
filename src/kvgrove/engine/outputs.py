"""What `LLM.generate` returns, and what it counts."""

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
    finish_reason: str  # "stop" or "length"
    stop_reason: str | int | None  # the stop string or token; None for the model's own end token


@dataclass
class RequestOutput:
    """All the samples of one prompt."""

    index: int  # of the prompt, in its call
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int

    @property
    def request_id(self) -> str:
        """`index`, as vLLM gives it."""
        return str(self.index)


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
