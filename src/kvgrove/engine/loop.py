"""The loop of steps. The host prepares each while the device computes the one before."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

from kvgrove.engine.runner import Flight, Runner
from kvgrove.engine.scheduler import Scheduler, Work

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """What the loop needs of a call."""

    draws = True  # whether its samples draw tokens, so that `max_num_seqs` bounds them

    @abstractmethod
    def feed(self, scheduler: Scheduler) -> None:
        """Before each step: add the samples that are due, and abort any that are not wanted."""

    @abstractmethod
    def deliver(self, flight: Flight, scheduler: Scheduler) -> list[Result]:
        """Take in a step's tokens and scores. Returns the results that they complete."""


def run_steps(job: Job[Result], scheduler: Scheduler, runner: Runner) -> Iterator[Result | Work]:
    """Yield each result as it is completed, and each step as it ends.

    A forward pass is queued before the last step's tokens are known. So a sample that stops early
    is computed once more, and that token is thrown away. The draw is queued after they are known,
    as penalties and grammars need them.
    """
    previous: Flight | None = None
    while True:
        job.feed(scheduler)
        if not ((work := scheduler.next_step()) or previous or scheduler.unpark()):
            return
        logits = runner.forward(work) if work else None
        ended: list[Result | Work] = []
        if previous:
            ended = [*job.deliver(previous, scheduler), previous.work]
        previous = runner.draw(work, logits) if work and logits is not None else None
        del logits
        yield from ended
        if work:
            scheduler.commit(work)
