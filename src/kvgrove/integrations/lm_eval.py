"""The model `kvgrove` for lm-eval. Importing this module registers it.

It tokenizes, truncates and decodes as lm-eval's `hf` model does, so that their figures compare.
"""

import inspect
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Self

from kvgrove.runtime.extras import require

require("lm_eval", "the model for lm-eval")

import torch
from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

from kvgrove.engine.intake import naming
from kvgrove.engine.llm import LLM
from kvgrove.engine.outputs import RequestOutput, ScoreOutput
from kvgrove.engine.params import SamplingParams, StructuredOutputsParams
from kvgrove.models.loading import unwrap
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.scalars import check_int

Pair = tuple[list[int], list[int]]  # a context and its continuation
Score = tuple[float, bool]  # the log-likelihood, and whether greedy decoding would give it

_USUAL_DEVICE = "cuda:0"  # what lm-eval's command passes when none was chosen
_ENGINE_ARGS = [name for name in inspect.signature(LLM).parameters if name != "model"]
_NOT_FOR_TASKS = {"n", "logprobs", "prompt_logprobs", "include_stop_str_in_output"}
_GEN_KWARGS = [
    *("until", "max_gen_toks", "do_sample", "num_beams", "min_new_tokens"),
    *(field.name for field in fields(SamplingParams) if field.name not in _NOT_FOR_TASKS),
]
_FROM_CHECKPOINT = ("repetition_penalty", "top_k", "top_p", "min_p")

_log = logging.getLogger(__name__)


class KvgroveLM(TemplateLM):
    def __init__(
        self,
        pretrained: Any = None,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        trust_remote_code: bool = False,
        **engine_args: Any,
    ) -> None:
        """
        Args:
            pretrained: an `LLM`, or what `LLM` takes as its model.
            max_length: tokens that the model reads at once. By default its whole context.
            add_bos_token: whether a text starts with BOS. By default the tokenizer decides.
            prefix_token_id: stands for an empty context. By default BOS, or else EOS.
            think_end_token: a text or a token id. An answer is what follows the last of them.
            enable_thinking: a variable for the chat template.
            chat_template_args: more of those.
            batch_size: has no effect, nor has `max_batch_size`: the engine fills its own steps.
            trust_remote_code: has no effect. lm-eval passes it when a dataset is trusted.
            engine_args: for `LLM`.
        """
        super().__init__()
        own = [name for name in inspect.signature(KvgroveLM).parameters if name != "engine_args"]
        _refuse_unknown("model_args", engine_args, [*own, *_ENGINE_ARGS])
        _check_kind("add_bos_token", add_bos_token, bool, "True or False")
        _check_kind("enable_thinking", enable_thinking, bool, "True or False")
        _check_kind("think_end_token", think_end_token, str | int, "text or a token id")
        _check_kind("chat_template_args", chat_template_args, Mapping, "a dict")
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, to find where answers begin")
        if isinstance(think_end_token, str) and think_end_token.isdecimal():
            think_end_token = int(think_end_token)
        self._add_bos, self._think_end = add_bos_token, think_end_token

        self.llm = _as_llm(pretrained, engine_args)
        self.tokenizer = tokenizer = self.llm.get_tokenizer()
        if tokenizer is None:
            raise ValueError("lm-eval needs a tokenizer, and the model has none: pass tokenizer=")
        model = self.llm._engine.model
        self._device, self._source = model.device, unwrap(model.source)
        longest = model.max_len if max_length is None else max_length
        self.max_length = check_int("max_length", longest, 1, model.max_len)
        choices = (prefix_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        prefix = next((token for token in choices if token is not None), None)
        self._prefix = check_int("prefix_token_id", prefix, 0, model.vocab_size - 1)
        self._prefix_text: str = tokenizer.decode([self._prefix])

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        """lm-eval always adds a device and a batch size. Those in `model_args` come first."""
        added = {k: value for k, value in (additional_config or {}).items() if value is not None}
        try:
            return cls(**{**added, **arg_dict})
        except TypeError as error:
            raise ValueError(f"model_args: {error}") from error

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int:
        token: int = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        """Becomes part of a file's name, in lm-eval's cache of requests."""
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        source = self._source
        return {"model_num_parameters": source.num_parameters(), "model_dtype": str(source.dtype)}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            return self._encode(string, self._prefix_text)
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_args,
            )
        except TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) == len(chat_history):
                raise ValueError(f"the chat template refused the messages: {error}") from error
            _log.warning("Leaving out the system message, as the chat template said: %s", error)
            return self.apply_chat_template(others, add_generation_prompt)
        return text

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[Score]:
        def keep(index: int, score: Score) -> None:
            if (texts := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, score)

        pairs = []
        for index, (texts, context, continuation) in enumerate(requests):
            if not 1 <= len(continuation) <= self.max_length:
                shown = f" {texts[1]!r:.60}" if texts else ""
                raise ValueError(
                    f"request {index}: its continuation{shown} must add 1 to "
                    f"{self.max_length:,} tokens, got {len(continuation):,}"
                )
            room = self.max_length + 1 - len(continuation)  # the last token is not read
            pairs.append((context[-room:] or [self._prefix], continuation))
        return self._score(pairs, keep, disable_tqdm)

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        pairs: list[Pair] = []
        owners: list[int] = []
        counts = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            windows = list(get_rolling_token_windows(tokens, self._prefix, self.max_length, 1))
            pairs += map(make_disjoint_window, windows)
            owners += [index] * len(windows)
            counts.append(len(windows))
        parts: list[list[float]] = [[] for _ in requests]

        def keep(window: int, score: Score) -> None:
            owner = owners[window]
            parts[owner].append(score[0])
            if len(parts[owner]) == counts[owner]:
                total = math.fsum(parts[owner])
                self.cache_hook.add_partial("loglikelihood_rolling", requests[owner].args, total)

        self._score(pairs, keep, disable_tqdm)
        return [math.fsum(each) for each in parts]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, params, stops = [], [], []
        for index, request in enumerate(requests):
            context, gen_kwargs = request.args
            with naming(f"request {index}"):
                own, until, room = self._read_gen_kwargs(gen_kwargs)
            tokens = self._encode(context, self.tokenizer.bos_token)
            prompts.append({"prompt_token_ids": tokens[-room:] or [self._prefix]})
            params.append(own)
            stops.append(until)
        answers = [""] * len(requests)

        def keep(result: RequestOutput) -> None:
            index, tokens = result.index, result.outputs[0].token_ids
            answers[index] = self._answer(tokens, stops[index], params[index].skip_special_tokens)
            self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])

        self.llm.generate(prompts, params, use_tqdm=not disable_tqdm, on_result=keep)
        return answers

    def _encode(self, text: str, start: str | None) -> list[int]:
        """A text that begins with `start` has its special tokens already, as from a template."""
        is_bare = self._add_bos is False or bool(start and text.startswith(start))
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=not is_bare)
        bos = self.tokenizer.bos_token_id
        if self._add_bos and not is_bare and bos is not None and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    def _score(
        self, pairs: Sequence[Pair], keep: Callable[[int, Score], None], disable_tqdm: bool
    ) -> list[Score]:
        """`keep` gets each pair's index and score, as soon as its context is done."""
        by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (context, _) in enumerate(pairs):
            by_context[tuple(context)].append(index)
        groups = list(by_context.values())
        scores: dict[int, Score] = {}

        def collect(result: ScoreOutput) -> None:
            for index, output in zip(groups[result.index], result.outputs, strict=True):
                scores[index] = output.cumulative_logprob, output.is_greedy
                keep(index, scores[index])

        self.llm.score(
            [{"prompt_token_ids": pairs[group[0]][0]} for group in groups],
            [[{"input_ids": pairs[index][1]} for index in group] for group in groups],
            use_tqdm=not disable_tqdm,
            on_result=collect,
        )
        return [scores[index] for index in range(len(pairs))]

    def _read_gen_kwargs(self, given: Mapping[str, Any]) -> tuple[SamplingParams, list[str], int]:
        """How to draw, where to cut the answer, and how many tokens are left for the context."""
        settings = dict(normalize_gen_kwargs(given))
        _refuse_unknown("gen_kwargs", settings, _GEN_KWARGS)
        if (beams := settings.pop("num_beams", 1)) != 1:
            raise ValueError(f"num_beams must be 1, got {beams!r}")
        count = check_int("max_gen_toks", settings.pop("max_gen_toks"), 1)
        if count >= self.max_length:
            raise ValueError(
                f"max_gen_toks is {count:,}, which leaves no context "
                f"in a max_length of {self.max_length:,}"
            )
        if not settings.pop("do_sample"):
            settings["temperature"] = 0
        if "min_new_tokens" in settings:
            settings["min_tokens"] = settings.pop("min_new_tokens")
        if isinstance(structure := settings.get("structured_outputs"), Mapping):
            settings["structured_outputs"] = StructuredOutputsParams(**structure)
        for name in _FROM_CHECKPOINT:
            if (value := getattr(self._source.generation_config, name, None)) is not None:
                settings.setdefault(name, value)

        more = settings.pop("stop", None) or []
        until = [*settings.pop("until"), *([more] if isinstance(more, str) else more)]
        if not settings.get("ignore_eos"):
            until.append(self.tokenizer.eos_token)
        until = [text for text in until if text]
        # A stop string inside the thinking must not end the sample.
        stop = until if self._think_end is None else None
        params = SamplingParams(max_tokens=count, stop=stop, **settings)
        return params, until, self.max_length - count

    def _answer(self, tokens: list[int], until: list[str], skip_special_tokens: bool) -> str:
        end = self._think_end
        if isinstance(end, int) and end in tokens:
            tokens = tokens[len(tokens) - tokens[::-1].index(end) :]
        text = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        if isinstance(end, int):
            text, end = text.lstrip(), None
        return str(postprocess_generated_text(text, until, end))


def _as_llm(pretrained: Any, args: dict[str, Any]) -> LLM:
    if pretrained is None:
        raise ValueError("model_args needs pretrained=, with a model's name or folder")
    is_loaded = not isinstance(pretrained, str | os.PathLike)
    if args.get("device") == _USUAL_DEVICE and (is_loaded or not torch.cuda.is_available()):
        del args["device"]
    if not isinstance(pretrained, LLM):
        # lm-eval has seeded torch by now, so its --seed reaches the samples.
        return LLM(pretrained, **{"seed": torch.initial_seed(), **args})
    if "device" in args and resolve_device(args["device"]) == pretrained._engine.model.device:
        del args["device"]
    if args:
        raise ValueError(f"an LLM is used as it is: leave out {', '.join(args)}")
    return pretrained


def _refuse_unknown(what: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"{what} cannot have {', '.join(unknown)}: kvgrove takes {', '.join(known)}"
        )


def _check_kind(name: str, value: object, kind: Any, expected: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}, got {value!r:.60}")


# Importing `lm_eval.models` above has listed lm-eval's own, which it skips once there is any other.
register_model("kvgrove")(KvgroveLM)
