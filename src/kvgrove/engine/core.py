"""The engine behind `LLM`: a model, its cache, and the steps that turn requests into results."""

import time
from collections.abc import Callable, Generator
from copy import deepcopy
from threading import Lock
from typing import Any

import torch

from kvgrove.engine import memory
from kvgrove.engine.config import EngineConfig
from kvgrove.engine.grammar import Grammars
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.loop import Job, Result, run_steps
from kvgrove.engine.model import PagedModel, context_length
from kvgrove.engine.outputs import Stats
from kvgrove.engine.planning import Planning
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduler import Scheduler, Work
from kvgrove.engine.selfcheck import check_logits, check_order
from kvgrove.models.adapters import check_adapters
from kvgrove.models.images import Vision
from kvgrove.models.layers import refusing
from kvgrove.models.loading import check_weights, unwrap
from kvgrove.models.patches import added_code, is_library
from kvgrove.models.snapshot import Snapshot, Values


class Engine:
    """Runs one call at a time. Benchmarks put other attention or graphs in through `make_*`.

    If the model `is_shared`, the caller may change it between calls, and `refresh` follows.
    """

    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        config: EngineConfig,
        is_shared: bool = False,
        make_planning: Callable[..., Planning] = Planning,
        make_graphs: Callable[[int], DecodeGraphs] = DecodeGraphs,
    ) -> None:
        self.tokenizer, self.config, self.stats = tokenizer, config, Stats()
        self.grammars, self.is_asleep = Grammars(tokenizer), False
        self._source, self._is_shared = source, is_shared
        self._make_planning, self._make_graphs = make_planning, make_graphs
        self._cache: memory.KVCache | None = None
        self._cache_key: object = None
        self._snapshot: Snapshot | None = None  # of the model that the cache and graphs stem from
        self._as_left: Values = {}  # after the last call, if hooks write to what they reach
        self._lock = Lock()
        self._interrupted = False
        self._build()

    @property
    def capacity(self) -> int:
        """Tokens that the cache holds of one sequence."""
        return self.blocks.max_length

    @property
    def vision(self) -> Vision | None:
        return self.runner.vision

    def refresh(self) -> None:
        """Catch up with the caller's model. Comes before a call's requests are read."""
        with self._alone():
            if self.is_asleep:
                raise RuntimeError("this LLM is asleep: call wake_up() first")
            if not self._is_shared:
                return
            before = self._snapshot
            now = before and Snapshot(self._source, after=before)
            if not before or not now or now.structure != before.structure:
                return self._build()
            # A weight that was zero may have hidden what the caller's code does from the check.
            if self._has_own_code and now.weights != before.weights:
                return self._build()
            # Graphs read new weights where the old were. What hooks write, the caller may too.
            written = Snapshot(self._source).values().items() if now.skipped else ()
            if now.weights != before.weights or any(self._as_left.get(k) != v for k, v in written):
                self._forget()
            self._snapshot = now

    def own_tokenizer(self) -> None:
        """For use on another thread: a tokenizer keeps the truncation of its latest caller."""
        self.tokenizer = deepcopy(self.tokenizer)
        self.grammars = Grammars(self.tokenizer)

    def is_stale(self) -> bool:
        """In the middle of a call: whether the caller's model may have changed since it began."""
        if not (before := self._snapshot):
            return self._is_shared
        now = Snapshot(self._source, after=before)
        differs = now.structure != before.structure or now.weights != before.weights
        return bool(now.skipped) or differs

    def sleep(self) -> None:
        """Give back the memory of the cache, and of the graphs that hold its addresses."""
        with self._alone():
            if self._cache:
                self._cache.free()
            self.is_asleep, self._cache = True, None
            if runner := vars(self).pop("runner", None):
                runner.graphs = None
            self._graphs.clear()
            self._forget()
            if self.model.device.type == "cuda":
                torch.cuda.empty_cache()

    def wake_up(self) -> None:
        """The cache is sized anew, by the memory that is free now."""
        with self._alone():
            if self.is_asleep:
                self._equip(before := self._snapshot)
                self.is_asleep = False
                # The vision tower is cloned anew, perhaps with a change that will be undone.
                now = before and self.vision and Snapshot(self._source, after=before)
                if before and now and now.structure != before.structure:
                    self._snapshot = None

    def reset_prefix_cache(self) -> None:
        with self._alone():
            self._forget()

    def run(self, job: Job[Result]) -> Generator[Result | Work, None, None]:
        """An exception can strike in the middle of the bookkeeping, so that is then begun anew."""
        config, stats, device = self.config, self.stats, self.model.device
        with self._alone(), _on(device):
            if self._interrupted:
                self._forget()
            tokens = config.max_num_batched_tokens
            scheduler = Scheduler(self.blocks, self._max_rows(job), tokens, stats)
            self._interrupted, start = True, time.perf_counter()
            try:
                yield from run_steps(job, scheduler, self.runner)
                self._interrupted = False
            except SystemError as error:  # what Numba makes of a Ctrl-C in one of its calls
                if _began_as_interrupt(error):
                    raise KeyboardInterrupt from None
                raise
            finally:
                stats.seconds += time.perf_counter() - start
                if self._interrupted:
                    self._forget()
                is_written = self._snapshot and self._snapshot.skipped
                self._as_left = Snapshot(self._source).values() if is_written else {}

    def _max_rows(self, job: Job[Any]) -> int:
        """Some states are left for forks to start from. Scoring keeps one wherever texts part."""
        rows = self.config.max_num_seqs if job.draws else self.config.max_num_batched_tokens
        if states := self._sizes.num_states:
            return max(min(rows, 7 * states // 8 if job.draws else states // 3), 1)
        return rows

    def _alone(self) -> Lock:
        """The bare lock: Ctrl-C inside a wrapper written in Python could leave it held."""
        if self._lock.locked():
            raise RuntimeError("this LLM is in the middle of a call, and takes one at a time")
        return self._lock

    @torch.inference_mode(False)  # the cache outlives the caller's mode
    @torch.no_grad()
    def _build(self) -> None:
        """Rewire the model as it is now. Of what was there, only the cache's memory is kept."""
        source, self._snapshot = self._source, None
        vars(self).pop("runner", None)  # its graphs' memory may be needed
        self._graphs = self._make_graphs(self.config.max_num_seqs)
        check_weights(source)
        device = unwrap(source).device
        self._has_own_code = not all(map(is_library, added_code(source)))
        with _on(device), torch.autocast(device.type, enabled=False):
            before = Snapshot(source) if self._is_shared else None
            self.model = self._checked_model()
            snapshot = before and self._settled(before)
        self._equip(snapshot)

    @torch.inference_mode(False)
    def _equip(self, snapshot: Snapshot | None) -> None:
        """An empty cache, and a runner with plans and graphs for it."""
        config, model, device = self.config, self.model, self.model.device
        with _on(device):
            cache = self._cache_for(model)
        self._forget()
        rows, longest = config.max_num_seqs, min(model.max_len, self.capacity)
        planning = self._make_planning(
            model.layers, device, config.block_size, rows, max_len=longest
        )
        # A graph would replay a hook's kernels, but not what the hook does in Python.
        is_eager = config.enforce_eager or device.type == "cpu" or (snapshot and snapshot.skipped)
        graphs = None if is_eager else self._graphs
        is_processed = config.logprobs_mode == "processed_logprobs"
        self.runner = Runner(model, cache, planning, graphs, self.stats, is_processed)
        self._snapshot = snapshot

    def _checked_model(self) -> PagedModel:
        """With fused kernels, unless a patch has made the model differ from what they compute."""
        source = self._source
        max_len = context_length(unwrap(source).config.get_text_config(), self.config.max_model_len)
        with refusing(source):
            check_adapters(source)
            try:
                return self._check(PagedModel(source, max_len, self.config, fused=True))
            except torch.OutOfMemoryError:
                raise
            except (ValueError, TypeError, AttributeError, RuntimeError):
                return self._check(PagedModel(source, max_len, self.config, fused=False))

    def _check(self, model: PagedModel, seed: int = 0) -> PagedModel:
        check_logits(model, self.config.block_size, self.config.max_num_batched_tokens, seed)
        if added_code(model.source):
            check_order(model, self.config.max_num_batched_tokens, seed)
        return model

    def _settled(self, before: Snapshot) -> Snapshot:
        """A snapshot without what every run changes, such as a list that a hook appends to."""
        after = Snapshot(self._source)
        if after.structure == before.structure:
            return after
        with refusing(self._source):
            self._check(self.model, seed=1)
        return Snapshot(self._source, skipped=after.differences(Snapshot(self._source)))

    def _cache_for(self, model: PagedModel) -> memory.KVCache:
        layout, config = model.layout, self.config
        key = (vars(layout), model.dtype, model.device, model.max_len)
        if self._cache is None or key != self._cache_key:
            self._cache = None
            self._layout, self._sizes = layout, memory.cache_sizes(layout, model, config)
            self._cache_key = key
            self._cache = memory.KVCache(
                layout, model.dtype, model.device, self._sizes, config.kv_cache_dtype
            )
        return self._cache

    def _forget(self) -> None:
        self.blocks = self._layout.prefix_cache(self._sizes)
        self._interrupted = False


def _on(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _began_as_interrupt(error: BaseException) -> bool:
    while error.__cause__ is not None:
        error = error.__cause__
    return isinstance(error, KeyboardInterrupt)
