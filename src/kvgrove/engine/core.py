"""The engine behind `LLM`: a model, its cache, and the steps that turn requests into results."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch

from kvgrove.blocks.prefix_cache import PrefixCache
from kvgrove.engine import memory
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.loop import first_samples, run_steps
from kvgrove.engine.model import PagedModel
from kvgrove.engine.outputs import RequestOutput, Stats
from kvgrove.engine.planning import Planning
from kvgrove.engine.requests import Request
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduler import Scheduler, Work
from kvgrove.engine.selfcheck import check_against_transformers
from kvgrove.models.images import Vision
from kvgrove.runtime.scalars import check_float, check_int


@dataclass
class EngineConfig:
    """The arguments of `LLM` that size the engine."""

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    gpu_memory_utilization: float = 0.9
    block_size: int = 16
    num_blocks: int | None = None
    num_host_blocks: int = 0
    enforce_eager: bool = False

    def __post_init__(self) -> None:
        tokens = check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        self.max_num_batched_tokens = tokens
        self.max_num_seqs = min(check_int("max_num_seqs", self.max_num_seqs, 1), tokens)
        share = check_float("gpu_memory_utilization", self.gpu_memory_utilization)
        if not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, got {share}")
        self.block_size = check_int("block_size", self.block_size, 1, 256)
        if self.num_blocks is not None:
            self.num_blocks = check_int("num_blocks", self.num_blocks, 1)
        self.num_host_blocks = check_int("num_host_blocks", self.num_host_blocks, 0)


class Engine:
    """Runs one call at a time. Benchmarks put other attention or graphs in through `make_*`."""

    @torch.inference_mode(False)  # the cache outlives the caller's mode
    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        config: EngineConfig,
        make_planning: Callable[..., Planning] = Planning,
        make_graphs: Callable[[int], DecodeGraphs] = DecodeGraphs,
    ) -> None:
        self.tokenizer, self.config, self.stats = tokenizer, config, Stats()
        block_size, num_blocks, rows = config.block_size, config.num_blocks, config.max_num_seqs
        with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
            self.model = paged = PagedModel(source, config.max_model_len)
            check_against_transformers(paged, block_size)
        size = memory.block_bytes(paged.layers, paged.dtype, block_size)
        memory.check_room("num_blocks", num_blocks or 0, size, paged.device)
        memory.check_room("num_host_blocks", config.num_host_blocks, size, torch.device("cpu"))
        num_blocks = num_blocks or self._blocks_that_fit()
        self.blocks = PrefixCache(num_blocks, block_size, num_host_blocks=config.num_host_blocks)
        layers, place = paged.layers, paged.device
        cache = memory.KVCache(
            layers, paged.dtype, place, block_size, num_blocks, config.num_host_blocks
        )
        planning = make_planning(
            layers, place, block_size, rows, max_len=min(paged.max_len, self.capacity)
        )
        graphs = None if config.enforce_eager or place.type == "cpu" else make_graphs(rows)
        self.runner = Runner(paged, cache, planning, graphs, self.stats)
        self._make_graphs, self._addresses = make_graphs, paged.addresses()
        self._lock = Lock()
        self._interrupted = False

    @property
    def capacity(self) -> int:
        """Tokens that the cache holds."""
        return self.blocks.num_blocks * self.blocks.block_size

    @property
    def vision(self) -> Vision | None:
        return self.runner.vision

    def refresh(self) -> None:
        """Catch up with the caller's model. Comes before a call's requests are read."""
        with self._alone():
            model = self.model
            model.check_source()
            addresses = model.addresses()
            if self.runner.graphs is not None and addresses != self._addresses:
                self.runner.graphs = self._make_graphs(self.config.max_num_seqs)
                self._addresses = addresses

    def reset_prefix_cache(self) -> None:
        with self._alone():
            self._forget()

    def run(self, requests: list[Request]) -> Generator[RequestOutput | Work, None, None]:
        """An exception can strike in the middle of the bookkeeping, so that is then begun anew."""
        config, stats, device = self.config, self.stats, self.model.device
        with self._alone(), torch.cuda.device(device if device.type == "cuda" else -1):
            if self._interrupted:
                self._forget()
            samples = first_samples(requests, self.tokenizer)
            scheduler = Scheduler(
                self.blocks, samples, config.max_num_seqs, config.max_num_batched_tokens, stats
            )
            self._interrupted, start = True, time.perf_counter()
            try:
                yield from run_steps(scheduler, self.runner, self.tokenizer, stats)
                self._interrupted = False
            except SystemError as error:  # what Numba makes of a Ctrl-C in one of its calls
                if _began_as_interrupt(error):
                    raise KeyboardInterrupt from None
                raise
            finally:
                stats.seconds += time.perf_counter() - start
                if self._interrupted:
                    self._forget()

    def _alone(self) -> Lock:
        """The bare lock: Ctrl-C inside a wrapper written in Python could leave it held."""
        if self._lock.locked():
            raise RuntimeError("this LLM is in the middle of a call, and takes one at a time")
        return self._lock

    def _forget(self) -> None:
        old = self.blocks
        self.blocks = PrefixCache(
            old.num_blocks, old.block_size, num_host_blocks=old.num_host_blocks
        )
        self._interrupted = False

    def _blocks_that_fit(self) -> int:
        model, config = self.model, self.config
        working = memory.working_bytes(
            model.config, model.dtype, config.max_num_batched_tokens, config.max_num_seqs
        )
        spare = memory.spare_bytes(model.device, config.gpu_memory_utilization, working)
        count = spare // memory.block_bytes(model.layers, model.dtype, config.block_size)
        if count < 1:
            raise ValueError(
                f"{model.device} has no room for a cache beside the {working / 2**30:.1f} GiB of a "
                f"step: raise gpu_memory_utilization, or lower max_num_batched_tokens"
            )
        return min(count, config.max_num_seqs * -(-model.max_len // config.block_size))


def _began_as_interrupt(error: BaseException) -> bool:
    while error.__cause__ is not None:
        error = error.__cause__
    return isinstance(error, KeyboardInterrupt)
