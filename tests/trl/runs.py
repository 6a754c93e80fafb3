"""Short runs of kvgrove's trainers, and of TRL's own on the same completions."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset

from kvgrove.integrations import trl as ours
from tests.tiny import END, byte_tokenizer, tiny

ENDS = [END, *range(280, 320)]  # so many that a random model's completions differ in length
GAP = "sampling/sampling_logp_difference/max"

_USUAL = {
    **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True},
    **{"max_steps": 5, "logging_steps": 1, "save_strategy": "no"},
    **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
    # Adam, or clipping, would hide a gradient of the wrong size.
    **{"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0.0},
    "lr_scheduler_type": "constant",
}
_ONLINE = {"num_generations": 4, "max_completion_length": 8}
_OF_KIND = {"GRPO": _ONLINE, "RLOO": _ONLINE | {"learning_rate": 0.003}, "DPO": {}}


def save_tiny(path, family="llama", tokenizer=None, **changes):
    model = tiny(family, **changes)
    model.generation_config.eos_token_id = ENDS
    model.save_pretrained(path)
    (tokenizer or byte_tokenizer()).save_pretrained(path)
    return str(path)


def texts(count, shortest, longest, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest, size=count)
    return ["".join(map(chr, rng.integers(97, 123, size=length))) for length in lengths]


def dataset(kind, rows=16):
    columns = {"prompt": texts(rows, 40, 60, seed=0)}
    if kind == "DPO":
        columns |= {"chosen": texts(rows, 2, 9, seed=1), "rejected": texts(rows, 2, 9, seed=2)}
    return Dataset.from_dict(columns)


def reward(completion_ids, **_):
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


class Builder:
    def __init__(self, checkpoint, folder):
        self._checkpoint, self._folder = checkpoint, str(folder)

    def __call__(self, kind="GRPO", given=(), cls=None, **options):
        """`options` are the config's, and `given` the trainer's other arguments."""
        args = getattr(trl, f"{kind}Config")(self._folder, **_USUAL | _OF_KIND[kind] | options)
        usual = {"model": self._checkpoint, "train_dataset": dataset(kind), "args": args}
        if kind != "DPO":
            usual["reward_funcs"] = reward
        return (cls or getattr(ours, f"{kind}Trainer"))(**usual | deepcopy(dict(given)))

    def beside_trl(self, kind="GRPO", given=(), **options):
        """Train kvgrove's and then TRL's, require the same of both, and return the first."""
        mine = self(kind, given, **options)
        start, turns = weights(mine), record(mine) if kind != "DPO" else []
        mine.train()
        theirs = self(kind, given, getattr(trl, f"{kind}Trainer"), **options)
        replay(theirs, turns)
        theirs.train()
        assert logged(mine, "loss") == pytest.approx(logged(theirs, "loss"), abs=1e-4)
        assert len(logged(mine, "loss")) == mine.args.max_steps
        assert_same_update(start, weights(mine), weights(theirs))
        return mine


def record(trainer):
    """A list that gets the prompts and the completions of each turn."""
    turns, generate = [], trainer._generate_single_turn

    def recorded(prompts, *args, **kwargs):
        outputs = generate(prompts, *args, **kwargs)
        turns.append(deepcopy((prompts, outputs[0] if isinstance(outputs, tuple) else outputs)))
        return outputs

    trainer._generate_single_turn = recorded
    return turns


def replay(trainer, turns):
    left = iter(turns)

    def replayed(prompts, *args, **kwargs):
        expected, completions = deepcopy(next(left))
        assert prompts == expected
        return (completions, None, None) if isinstance(trainer, trl.GRPOTrainer) else completions

    trainer._generate_single_turn = replayed


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights(trainer):
    whole = (getattr(each, "full_tensor", each.detach)() for each in trainer.model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def assert_same_update(start, actual, expected):
    update = (expected - start).norm()
    assert update > 1e-3
    assert (actual - expected).norm() < 1e-3 * update
