"""Completions from an `LLM` on the trainer's own weights."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

from kvgrove.engine.llm import LLM
from kvgrove.engine.outputs import RequestOutput
from kvgrove.integrations.trl.options import engine_options, sampling_params


class Completions(NamedTuple):
    """What TRL's `VLLMGeneration.generate` returns: an entry for each row."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[list[float | None]]]  # [rows, tokens, 1]
    logprob_token_ids: None = None
    sampling_mask: None = None


class _LLM(LLM):
    @property
    def llm_engine(self) -> SimpleNamespace:
        """Where TRL's tool loop reads the length of the context."""
        config = SimpleNamespace(max_model_len=self._engine.model.max_len)
        return SimpleNamespace(model_config=config)


class Rollouts:
    """Takes the place of TRL's `VLLMGeneration`, so that TRL's code for vLLM runs as it is.

    Its log-probabilities are of the distribution that the trainer's pass computes: over the whole
    vocabulary, at the trainer's temperature. So only rounding sets the two apart, whatever filters
    and penalties a token was drawn with.

    Args:
        needs_logprobs: whether they are worth a pass of their own, when a draw cannot report them.
    """

    def __init__(self, trainer: Any, needs_logprobs: bool) -> None:
        args, model = trainer.args, trainer.model
        self._model, self._tokenizer = model, trainer._tokenizer
        self._image_processor = getattr(trainer.processing_class, "image_processor", None)
        self._options, self._temperature = engine_options(args, model), args.temperature
        # A drawn image token would have no image in the trainer's pass.
        banned = [model.config.image_token_id] if self._image_processor else []
        self._params = params = sampling_params(args, trainer.eos_token_ids, banned)

        is_filtered = params.top_p < 1 or params.top_k > 0 or params.min_p > 0
        is_plain = params.temperature == args.temperature and not params.changes_logits
        if args.temperature == 1:
            params.logprobs = 0
        elif is_plain and not is_filtered:
            params.logprobs, self._options["logprobs_mode"] = 0, "processed_logprobs"
        self._rescores = needs_logprobs and params.logprobs is None

        self._rank = trainer.accelerator.process_index
        self._rounds: Counter[Hashable] = Counter()
        self._seeds = Random(params.seed)
        self.latest: list[list[float]] | None = None  # the last call's log-probabilities
        if model.device.type == trainer.accelerator.device.type:  # DeepSpeed moves it later
            self.llm.sleep()

    @cached_property
    def llm(self) -> LLM:
        try:
            return _LLM(self._model, tokenizer=self._tokenizer, **self._options)
        except ValueError as error:
            raise ValueError(
                f"kvgrove cannot draw this model's rollouts, so set use_vllm=True: {error}"
            ) from error

    @contextmanager
    def awake(self, step: int, is_training: bool) -> Iterator[None]:
        """For all the turns of one batch, so that each finds the one before it in the cache.

        The seeds follow from the step, so a run that resumes draws what it would have drawn.
        """
        self._rounds[occasion := (step, is_training)] += 1
        self._seeds.seed(repr((self._params.seed, self._rank, occasion, self._rounds[occasion])))
        self.llm.wake_up()
        try:
            yield
        finally:
            self.llm.sleep()

    def sync_weights(self) -> None:
        """There is no copy to update, and the engine notices a change by itself."""

    def generate(
        self,
        prompts: list[list[int]],
        images: Sequence[Any] | None,
        num_generations: int,
        profiler: AbstractContextManager[Any] | None = None,
    ) -> Completions:
        """One completion for each row. TRL has repeated the prompts, and equal ones are forked."""
        images = images or [None] * len(prompts)
        groups = defaultdict(list)
        for row, tokens in enumerate(prompts):
            groups[row if images[row] else tuple(tokens)].append(row)
        distinct = [self._prompt(prompts[row], images[row]) for row, *_ in groups.values()]
        params = [
            replace(self._params, n=len(rows), seed=self._seeds.getrandbits(64))
            for rows in groups.values()
        ]
        with profiler or nullcontext():
            results = self.llm.generate(distinct, params, use_tqdm=False)
            scored = self._scores(distinct, results) if self._rescores else results
        by_row = {
            row: output
            for rows, result in zip(groups.values(), scored, strict=True)
            for row, output in zip(rows, result.outputs, strict=True)
        }
        outputs = [by_row[row] for row in range(len(prompts))]
        logprobs = [each.token_logprobs or [None] * len(each.token_ids) for each in outputs]
        self.latest = logprobs if outputs[0].token_logprobs else None
        listed = [[[value] for value in row] for row in logprobs]
        return Completions(prompts, [list(each.token_ids) for each in outputs], listed)

    def _prompt(self, tokens: list[int], images: Any) -> dict[str, Any]:
        prompt: dict[str, Any] = {"prompt_token_ids": tokens}
        if images and self._image_processor:  # the trainer's, which has sized the placeholders
            pixels = self._image_processor(images=images, return_tensors="pt")
            prompt["multi_modal_data"] = {"image": pixels}
        return prompt

    def _scores(self, prompts: list[dict[str, Any]], results: list[RequestOutput]) -> list[Any]:
        drawn = [[each.token_ids for each in result.outputs] for result in results]
        return self.llm.score(prompts, drawn, self._temperature, use_tqdm=False)
