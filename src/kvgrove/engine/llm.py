"""`LLM`: prompts in; samples, scores or beams out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from kvgrove.engine.front import Front
from kvgrove.engine.intake import Intake, Params
from kvgrove.engine.jobs.beams import BeamSearch
from kvgrove.engine.jobs.generation import Generation
from kvgrove.engine.jobs.scoring import Scoring
from kvgrove.engine.loop import Job
from kvgrove.engine.outputs import BeamSearchOutput, RequestOutput, ScoreOutput
from kvgrove.engine.params import BeamSearchParams
from kvgrove.engine.progress import progress_bar
from kvgrove.engine.scheduler import Work
from kvgrove.runtime.scalars import check_float

Result = TypeVar("Result", RequestOutput, ScoreOutput, BeamSearchOutput)
OnResult = Callable[[Result], object] | None


class LLM(Front):
    """A transformers model on a paged cache, whose prefixes are kept from call to call."""

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        on_result: OnResult[RequestOutput] = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in their order. All are checked before any is started.

        Args:
            prompts: one or a list. Each is text, token ids, chat messages, or a dict with `prompt`,
                `prompt_token_ids` or `messages`, and perhaps `multi_modal_data` or the template's
                arguments of `chat`. Or a tokenizer's batch, with its `attention_mask`.
            sampling_params: one for all prompts, or a list with one for each.
            use_tqdm: shows a progress bar, on a terminal.
            on_result: is called with each result as soon as it is complete.
        """
        return self._generate(prompts, sampling_params, use_tqdm, on_result)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        on_result: OnResult[RequestOutput] = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, but a string is a user's message. The other arguments are vLLM's.

        Args:
            chat_template: a template's text, or the name of one of the tokenizer's.
            chat_template_content_format: whether the template gets each content as a "string", or
                as a list of parts ("openai"). "auto" finds out which it reads.
            add_generation_prompt: begins a reply. True, unless the last message is continued.
            continue_final_message: leaves the last message open, for the model to go on with.
            tools: JSON schemas, or functions with type hints and docstrings.
            chat_template_kwargs: variables for the template, such as `enable_thinking`.
            mm_processor_kwargs: `min_pixels` and `max_pixels`, for each image.
        """
        chat = {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        return self._generate(messages, sampling_params, use_tqdm, on_result, chat)

    def score(
        self,
        prompts: Any,
        continuations: Any,
        temperature: float = 1.0,
        *,
        use_tqdm: bool = True,
        on_result: OnResult[ScoreOutput] = None,
    ) -> list[ScoreOutput]:
        """The log-probabilities of given continuations. Every distinct token is computed once.

        Args:
            prompts: as for `generate`.
            continuations: for each prompt, a list of texts or of lists of token ids. Or a
                tokenizer's batch, with its `attention_mask`.
            temperature: divides the logits.
        """
        if (temperature := check_float("temperature", temperature)) <= 0:
            raise ValueError(f"temperature must be above 0, got {temperature}")
        self._engine.refresh()
        read, groups = Intake(self._engine).to_score(prompts, continuations)
        return self._collect(Scoring(read, groups, temperature), len(read), use_tqdm, on_result)

    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams | Sequence[BeamSearchParams],
        *,
        use_tqdm: bool = True,
        on_result: OnResult[BeamSearchOutput] = None,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations that the search finds for each prompt."""
        self._engine.refresh()
        searches = Intake(self._engine).searches(prompts, params)
        self._seed(searches)
        return self._collect(
            BeamSearch(searches, self._tokenizer), len(searches), use_tqdm, on_result
        )

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. A change to the model does that by itself."""
        self._engine.reset_prefix_cache()

    def sleep(self) -> None:
        """Give back the cache's memory, as for a trainer's update. The weights stay."""
        self._engine.sleep()

    def wake_up(self) -> None:
        """Take memory for an empty cache again."""
        self._engine.wake_up()

    def _generate(
        self,
        prompts: Any,
        params: Params,
        use_tqdm: bool,
        on_result: OnResult[RequestOutput],
        chat: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        self._engine.refresh()
        self._seed(requests := Intake(self._engine, chat).requests(prompts, params))
        return self._collect(
            Generation(requests, self._tokenizer), len(requests), use_tqdm, on_result
        )

    def _collect(
        self,
        job: Job[Result],
        count: int,
        use_tqdm: bool,
        on_result: OnResult[Result] = None,
    ) -> list[Result]:
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function, got {type(on_result).__name__}")
        results: dict[int, Result] = {}
        stats = self._engine.stats

        def tokens() -> int:
            return stats.generated_tokens if job.draws else stats.prompt_tokens

        with progress_bar(count, use_tqdm) as show, closing(self._engine.run(job)) as events:
            before = tokens()
            for event in events:
                if isinstance(event, Work):
                    show(len(results), tokens() - before)
                else:
                    results[event.index] = event
                    if on_result is not None:
                        on_result(event)
        return [results[index] for index in range(count)]
