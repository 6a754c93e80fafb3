"""Two ranks on the CPU, one of which shares nothing in some steps."""

import os

import torch
from torch import distributed, multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kvgrove as kg
from tests.tiny import tiny
from tests.training.batches import ROWS, assert_same, logits_alone, loss_of, padded

STEPS = [(ROWS[:2], ROWS), (ROWS[2:], ROWS[::2])]  # the rows of each rank


def ddp(model):
    return DistributedDataParallel(model), kg.share_prefixes(model)


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model, kg.share_prefixes(model)


def fsdp_afterwards(model):
    kg.share_prefixes(model)
    return fsdp(model)


def fsdp_with_later_hooks(model):
    """One that only looks is on one rank. Then two that compute are on both."""
    model, handle = fsdp(model)
    with torch.no_grad():
        model(**padded())
        if distributed.get_rank():
            model.model.layers[0].register_forward_pre_hook(lambda *_: None)
        model(**padded())
    model.reshard()
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda module, args, out: 2 * out)
    mlp.down_proj.register_forward_hook(lambda module, args, out: out / 2)
    return model, handle


def train(model, loss_in):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in STEPS:
        optimizer.zero_grad()
        loss_in(step).backward()
        optimizer.step()
    weights = model.state_dict().items()
    return {name: getattr(each, "full_tensor", each.clone)() for name, each in weights}


def train_wrapped(wrap, rank):
    def loss_in(step):
        batch = padded(step[rank], "left")
        return loss_of(wrapped(**batch).logits[batch["attention_mask"].bool()])

    model = tiny("qwen2").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wrapped, handle = wrap(model)
    weights = train(model, loss_in)
    assert handle.stats.computed_tokens < handle.stats.tokens
    assert handle.stats.fallbacks.total() == 1 - rank
    return weights


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    alone = tiny("qwen2")
    expected = train(alone, lambda step: sum(loss_of(logits_alone(alone, x)) for x in step) / 2)
    for wrap in (ddp, fsdp, fsdp_afterwards, fsdp_with_later_hooks):
        assert_same(train_wrapped(wrap, rank), expected)
    distributed.destroy_process_group()


def test_ddp_and_fsdp_reach_the_weights_of_one_process(tmp_path):
    multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
