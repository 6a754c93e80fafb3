"""`AsyncLLM`: requests that join and leave a running batch."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cached_property
from itertools import count
from typing import Any

from kvgrove.engine.front import Front
from kvgrove.engine.jobs.streaming import Stream, Streaming
from kvgrove.engine.outputs import RequestOutput
from kvgrove.engine.params import SamplingParams


class AsyncLLM(Front):
    """`LLM`'s engine on a thread of its own, for any number of asyncio tasks."""

    async def generate(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """The result so far, after each step. A slow reader misses some, but never the last.

        Leaving the loop, or cancelling its task, aborts the request. An error in it ends no other.

        Args:
            prompt: one of those that `LLM.generate` takes.
        """
        loop = asyncio.get_running_loop()
        latest: deque[RequestOutput | BaseException] = deque(maxlen=1)
        has_news = asyncio.Event()

        def post(news: RequestOutput | BaseException) -> None:
            latest.append(news)
            try:
                loop.call_soon_threadsafe(has_news.set)
            except RuntimeError:  # the loop is closed
                stream.is_abandoned = True

        worker = self._worker
        params = SamplingParams() if sampling_params is None else copy(sampling_params)
        stream = Stream(next(worker.indices), _as_it_is_now(copy(prompt)), params, post)
        worker.submit(stream)
        try:
            while await has_news.wait():
                has_news.clear()
                if latest:
                    if isinstance(news := latest.pop(), BaseException):
                        raise news
                    yield news
                    if news.finished:
                        return
        finally:
            stream.is_abandoned = True

    async def reset_prefix_cache(self) -> None:
        """This and the next two come after all earlier requests, and before all later ones."""
        await self._worker.when_idle(self._engine.reset_prefix_cache)

    async def sleep(self) -> None:
        await self._worker.when_idle(self._engine.sleep)

    async def wake_up(self) -> None:
        await self._worker.when_idle(self._engine.wake_up)

    @cached_property
    def _worker(self) -> "_Worker":
        self._engine.own_tokenizer()
        arrivals: deque[Stream | None] = deque()
        return _Worker(Streaming(self._engine, arrivals, self._seed), arrivals)


def _as_it_is_now(prompt: Any) -> Any:
    """The engine reads it later, and an agent goes on adding to its chat. Images are not copied."""
    if isinstance(prompt, dict):
        return {key: _as_it_is_now(value) for key, value in prompt.items()}
    if isinstance(prompt, list):
        are_tokens = prompt and isinstance(prompt[0], int)
        return prompt.copy() if are_tokens else list(map(_as_it_is_now, prompt))
    return prompt


class _Worker:
    def __init__(self, job: Streaming, arrivals: deque[Stream | None]) -> None:
        self._job, self._arrivals, self.indices = job, arrivals, count()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvgrove")

    def submit(self, stream: Stream) -> None:
        self._arrivals.append(stream)
        self._thread.submit(self._drain)

    async def when_idle(self, action: Callable[[], None]) -> None:
        def act() -> None:
            self._arrivals.popleft()
            action()

        self._arrivals.append(None)
        await asyncio.shield(asyncio.wrap_future(self._thread.submit(act)))

    def _drain(self) -> None:
        while not self._job.is_idle:
            self._job.run()
