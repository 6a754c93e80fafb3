"""FlashInfer's calls have no gradient: the forward pass runs, and the backward pass raises."""

import pytest
import torch

from kvgrove.compat import flashinfer


def merge_in_place(x):
    v, s = torch.ones(1, 2, 8), torch.zeros(1, 2)
    flashinfer.merge_state_in_place(v, s, x, x[..., 0])
    return v, s


def decode(x):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0))
    wrapper.plan(*map(torch.IntTensor, ([0, 1], [0], [3])), 2, 1, 8, 4, q_data_type=torch.float32)
    return wrapper.run(x, torch.ones(1, 2, 4, 1, 8), v_scale=2.0, return_lse=True)


def mla(x):
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(torch.empty(0))
    arrays = map(torch.IntTensor, ([0, 1], [0, 1], [0], [3]))
    wrapper.plan(*arrays, 2, 6, 2, 4, False, 0.5, torch.float32)
    return wrapper.run(query=x, kv_cache=torch.ones(1, 4, 8), return_lse=True)


CALLS = {
    "merge_state": lambda x: flashinfer.merge_state(x, x[..., 0], x, x[..., 1]),
    "merge_states": lambda x: flashinfer.merge_states(x[:, None], x[:, None, :, 0]),
    "merge_state_in_place": merge_in_place,
    "decode": decode,
    "mla": mla,
}


@pytest.mark.parametrize("name", CALLS)
def test_neither_the_output_nor_the_lse_loses_a_gradient_silently(name):
    x = torch.linspace(-1, 1, 16).view(1, 2, 8)
    expected, weight = CALLS[name](x), torch.ones(8, requires_grad=True)
    for index in range(2):
        got = CALLS[name](x * weight)[index]
        assert torch.equal(got, expected[index])
        with pytest.raises(NotImplementedError, match="has no gradient"):
            (got.sum() + weight.sum()).backward()
