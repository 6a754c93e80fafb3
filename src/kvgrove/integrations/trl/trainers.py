"""The trainers. Each takes TRL's arguments, and leaves its losses to TRL."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
import trl
from torch import Tensor

from kvgrove.integrations.trl.grouping import interchangeable, regroup
from kvgrove.integrations.trl.options import check_shareable
from kvgrove.integrations.trl.rollouts import Rollouts
from kvgrove.training.sharing import Sharing, share_prefixes

# Sums over rows, divided by something that does not depend on which rows are in a micro-batch.
_ROW_WISE_LOSSES = ("cispo", "dapo", "dr_grpo", "grpo", "luspo", "sapo", "vespo")


class _Sharing(transformers.Trainer):
    """Shares prefixes in the passes of the policy and the reference, and logs what that saves."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._handles: list[Sharing] = []
        self._ref_model = None
        super().__init__(*args, **kwargs)

    @property
    def ref_model(self) -> Any:
        return self._ref_model

    @ref_model.setter
    def ref_model(self, reference: Any) -> None:
        """TRL's constructor sets this once it has both models, and before it shards or runs one."""
        self._ref_model = reference
        if not self._handles:
            check_shareable(self.args, self.accelerator.parallelism_config)
            models = [self.model] if reference is None else [self.model, reference]
            self._handles = [share_prefixes(model) for model in models]
            self._counted = self._count_tokens()  # a model may have been trained before

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(*args, **kwargs)
        self._log_sharing()
        return loss

    def _count_tokens(self) -> Tensor:
        stats = [(each.stats.tokens, each.stats.computed_tokens) for each in self._handles]
        return torch.tensor(stats).sum(0)

    def _log_sharing(self) -> None:
        """Of all passes since the last micro-batch, on all ranks."""
        before, self._counted = self._counted, self._count_tokens()
        own = (self._counted - before).to(self.accelerator.device)
        tokens, computed = self.accelerator.reduce(own, reduction="sum").tolist()
        metrics = self._current_metrics
        metrics["sharing/tokens"].append(tokens)
        metrics["sharing/computed_tokens"].append(computed)
        if total := sum(metrics["sharing/tokens"]):  # TRL averages a list, and empties it in `log`
            metrics["sharing/tokens_saved"] = [1 - sum(metrics["sharing/computed_tokens"]) / total]

    @property
    def _current_metrics(self) -> Any:
        return self._metrics["train" if self.model.training else "eval"]


class _Online(_Sharing):
    """Also draws the rollouts, and keeps a prompt's samples together."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rollouts = None
        self._step_began = (-1, 0)  # the optimizer step under way, and its first micro-step
        if self._draws_rollouts():
            self._rollouts = Rollouts(self, self._needs_logprobs())
            # TRL corrects for the gap to an engine's log-probabilities only if that is vLLM.
            self.use_vllm, self.vllm_generation, self._last_loaded_step = True, self._rollouts, -1

    def _draws_rollouts(self) -> bool:
        """Not if the caller has chosen another generator, or if no rank has the weights whole."""
        is_chosen = self.args.use_vllm or self.use_transformers_continuous_batching
        if is_chosen or getattr(self, "rollout_func", None):
            return False
        is_split = any(hasattr(weight, "placements") for weight in self.model.parameters())
        if is_sharded := is_split or self._dist.is_fsdp or self._dist.is_zero3:
            warnings.warn(
                "the weights are sharded, so rollouts come from transformers' generate and not "
                "from kvgrove: set use_vllm=True for faster ones",
                stacklevel=3,
            )
        return not is_sharded

    def _needs_logprobs(self) -> bool:
        return False

    def _is_row_wise(self) -> bool:
        """Whether a step's gradient is the same however its rows are dealt to micro-batches."""
        return not self.aux_loss_enabled

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        with _without_checkpointing(self.model):
            return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        if self._rollouts is None:
            return super()._generate(prompts)
        with self._rollouts.awake(self.state.global_step, self.model.training):
            return super()._generate(prompts)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        before = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if not (self.model.training and self._is_row_wise()):
            return inputs
        batches, now = self._buffered_inputs, self._step
        if self._step_began[0] != self.state.global_step:
            self._step_began = (self.state.global_step, now)
        if batches is not before:
            period, size = len(batches) * self.num_iterations, self.args.gradient_accumulation_steps
            uses = range(now, now - now % period + period)
            for group in interchangeable(len(batches), uses, self._step_began[1], size):
                new = regroup([batches[index] for index in group], self.pad_to_multiple_of or 1)
                for index, batch in zip(group, new, strict=True):
                    batches[index] = batch
        return batches[now % len(batches)]


class GRPOTrainer(_Online, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with rollouts from kvgrove and a prompt computed once for its samples."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        mode = self.vllm_importance_sampling_mode
        is_corrected = self._rollouts is not None and self.vllm_importance_sampling_correction
        if is_corrected and self.loss_type == "vespo" and not mode.startswith("token"):
            raise ValueError(
                f"loss_type='vespo' needs a vllm_importance_sampling_mode of 'token_truncate' or "
                f"'token_mask', or vllm_importance_sampling_correction=False; got {mode!r}"
            )

    def _needs_logprobs(self) -> bool:
        is_masked = self.off_policy_mask_threshold is not None
        return self.vllm_importance_sampling_correction or is_masked

    def _is_row_wise(self) -> bool:
        uses_entropy = self.top_entropy_quantile < 1 or self._entropy_bonus_enabled
        return super()._is_row_wise() and self.loss_type in _ROW_WISE_LOSSES and not uses_entropy


class RLOOTrainer(_Online, trl.RLOOTrainer):
    """`trl.RLOOTrainer`, with rollouts from kvgrove and a prompt computed once for its samples."""

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """The first pass after the rollouts is the policy's, over all of them in their order."""
        outputs = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, *args, **kwargs
        )
        if self._rollouts is not None and (drawn := self._rollouts.latest):
            self._rollouts.latest = None
            self._log_gap(drawn, outputs[0], attention_mask[:, -outputs[0].shape[1] :])
        return outputs

    def _log_gap(self, drawn: list[list[float]], logprobs: Tensor, mask: Tensor) -> None:
        """Under the names that GRPO gives it."""
        padded = logprobs.new_tensor([row + [0.0] * (mask.shape[1] - len(row)) for row in drawn])
        gaps = (logprobs - padded).abs() * mask
        own = torch.stack([gaps.sum(), mask.sum(), gaps.max()])
        sums, counts, maxima = self.accelerator.gather(own[None]).T
        metrics, name = self._current_metrics, "sampling/sampling_logp_difference"
        metrics[f"{name}/mean"].append((sums.sum() / counts.sum().clamp(min=1)).item())
        metrics[f"{name}/max"].append(maxima.max().item())


class DPOTrainer(_Sharing, trl.DPOTrainer):
    """`trl.DPOTrainer`, with a prompt computed once for its chosen and its rejected answer."""


@contextmanager
def _without_checkpointing(model: Any) -> Iterator[None]:
    """So that TRL does not turn it off and on itself, which leaves one more hook each time.

    To the engine that would be a new model in every step, to be checked all over again.
    """
    modules = [each for each in model.modules() if vars(each).get("gradient_checkpointing")]
    for module in modules:
        module.gradient_checkpointing = False
    try:
        yield
    finally:
        for module in modules:
            module.gradient_checkpointing = True
