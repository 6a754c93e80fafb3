"""One of two ranks on the CPU: `python -m tests.trl.ranks CHECKPOINT FOLDER`."""

import gc
import os
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.trl.runs import GAP, Builder, logged, record, weights


def replicated(build):
    for kind in ("GRPO", "RLOO", "DPO"):
        trainer = build.beside_trl(kind, beta=0.1, max_steps=2)
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
        mine, other = gather_object([weights(trainer)])
        assert mine.equal(other)
        assert min(logged(trainer, "sharing/tokens_saved")) > 0.4
        if kind != "DPO":
            assert max(logged(trainer, GAP)) < 1e-4


def one_prompt_on_both_ranks(build):
    trainer = build(num_generations=16, max_steps=1)
    turns = record(trainer)
    trainer.train()
    (prompts, drawn), (same, others) = gather_object(turns)
    assert prompts == same
    assert not any(one == other for one, other in zip(drawn, others, strict=True) if len(one) > 1)
    assert 2 * logged(trainer, "sharing/tokens")[0] == logged(trainer, "num_tokens")[0]


def sharded(build):
    """accelerate turns FSDP on only for accelerators, though PyTorch's runs on the CPU too."""
    set_up = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        set_up(state, *args, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    options = {"fsdp": True, "fsdp_config": {"version": 2}, "beta": 0.1, "max_steps": 2}
    with patch.object(AcceleratorState, "__init__", with_fsdp):
        with pytest.warns(UserWarning, match="sharded.*use_vllm=True"):
            trainers = [build.beside_trl("GRPO", **options)]
        trainers.append(build.beside_trl("DPO", **options))
    for trainer in trainers:
        for model in (trainer.model, trainer.ref_model):
            assert all(isinstance(each, DTensor) for each in model.model.layers.parameters())
        assert min(logged(trainer, "sharing/tokens_saved")) > 0.4


if __name__ == "__main__":
    checkpoint, folder = sys.argv[1:]
    rank, store = int(os.environ["RANK"]), f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(minutes=3), world_size=2, rank=rank)
    gc.freeze()
    for check in (replicated, one_prompt_on_both_ranks, sharded):
        check(Builder(checkpoint, folder))
        print("passed:", check.__name__, flush=True)
    dist.destroy_process_group()
    gc.unfreeze()
