import pytest
import torch

import kvgrove as kg
from kvgrove.runtime.gpu import Gpu, describe_gpu
from kvgrove.tree import tiles
from tests.tree.forests import each_row_alone, random_rows

CASES = {
    "plain": {},
    "one KV head": {"heads": (3, 1), "scale": 0.3},
    "odd sizes": {"dims": (20, 10)},
    "window": {"window": 21},
    "window of two": {"window": 2},
    "soft cap": {"softcap": 1.5},
    "everything": {"window": 40, "softcap": 3.0, "sinks": True, "dims": (48, 32)},
}


@pytest.fixture
def small_tiles(monkeypatch):
    """Short rows then have tiles of every kind, and CTAs with several heads."""
    small = tiles.KernelTiles(
        tiles.Tiles(32, 16, 4, 2), tiles.Tiles(16, 32, 4, 2), tiles.Tiles(16, 32, 4, 2)
    )
    monkeypatch.setattr("kvgrove.tree.launch.choose_tiles", lambda *_: small)
    monkeypatch.setattr("kvgrove.tree.launch._WAVES", 0.01)


def operands(tree, dtype, heads=(2, 1), dims=(32, 32), sinks=False):
    """q, k, v, the output's gradient, and perhaps sinks."""
    random, size = torch.Generator().manual_seed(len(tree)), len(tree)
    shapes = [(size, heads[h], dims[d]) for h, d in ((0, 0), (1, 0), (1, 1), (0, 1))]
    shapes += [heads[:1]] * sinks
    return [torch.randn(each, generator=random).to(tree.tokens.device, dtype) for each in shapes]


def results(attend, tree, tensors, **options):
    """The output, and each gradient."""
    q, k, v, d_out, *sinks = (each.detach().requires_grad_() for each in tensors)
    out = attend(q, k, v, tree, sinks=sinks[0] if sinks else None, **options)
    return [out.detach(), *torch.autograd.grad(out, [q, k, v, *sinks], d_out)]


def assert_as_exact_as_pytorch(tree, dtype, heads=(2, 1), dims=(32, 32), sinks=False, **options):
    tensors = operands(tree, dtype, heads, dims, sinks)
    exact = results(each_row_alone, tree, [each.double() for each in tensors], **options)
    theirs = results(each_row_alone, tree, tensors, **options)
    ours = results(kg.tree_attention, tree, tensors, **options)
    for name, got, peer, wanted in zip("oqkvs", ours, theirs, exact, strict=False):
        assert got.dtype == dtype
        assert (got - wanted).norm() <= 2 * (peer - wanted).norm(), name


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_each_row_alone(device, small_tiles, case):
    tree = kg.pack_tree(random_rows(len(case)), device)
    assert_as_exact_as_pytorch(tree, torch.float32, **CASES[case])


@pytest.mark.parametrize("seed", range(6))
def test_random_forests_in_16_bits(device, small_tiles, seed):
    tree = kg.pack_tree(random_rows(100 + seed, count=9, longest=40), device)
    dtype = [torch.bfloat16, torch.float16][seed % 2]
    assert_as_exact_as_pytorch(tree, dtype, heads=(1, 1), window=[None, None, 13][seed % 3])


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_each_head_size_with_its_own_tiles(device, dim):
    prompt = list(range(140 if dim < 512 else 20))
    tree = kg.pack_tree([prompt + [300 + row] * len(prompt[:50]) for row in range(3)], device)
    assert_as_exact_as_pytorch(tree, torch.bfloat16, dims=(dim, dim))


@pytest.mark.parametrize("options", [{}, {"window": 21, "softcap": 1.5}])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_reaches_only_the_tokens_that_see_it(device, options, value):
    tree = kg.pack_tree([[1] * 9 + [2] * 30, [1] * 9 + [3] * 5, [4] * 80], device)
    q, k, v, _ = operands(tree, torch.bfloat16, dims=(64, 64))
    expected = kg.tree_attention(q, k, v, tree, **options)
    v[tree.indices[0][12], :, 5] = k[tree.indices[1][-1]] = value
    expected[tree.indices[0][12:][: options.get("window")]] = torch.nan
    expected[tree.indices[1][-1]] = torch.nan
    out = kg.tree_attention(q, k, v, tree, **options)
    torch.testing.assert_close(out, expected, atol=2**-7, rtol=2**-7, equal_nan=True)  # a rounding


def test_a_gpu_without_tma(device, small_tiles, monkeypatch):
    monkeypatch.setattr("kvgrove.tree.launch.describe_gpu", lambda _: Gpu(108, 164 * 1024, 80))
    assert_as_exact_as_pytorch(kg.pack_tree(random_rows(1), device), torch.float16, (4, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"window": 700, "softcap": 30.0, "sinks": True}])
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_large_forests(dim, options):
    tree = kg.pack_tree(random_rows(dim, count=24, longest=900), "cuda")
    assert_as_exact_as_pytorch(tree, torch.bfloat16, (12, 2), (dim, dim), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_hoppers_kernels_on_random_forests(seed, monkeypatch):
    if not describe_gpu(torch.device("cuda:0")).hopper:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delattr("kvgrove.tree.launch._launch")  # so Triton's cannot run
    monkeypatch.setattr("kvgrove.tree.launch._WAVES", [8, 0.01][seed // 6])
    tree = kg.pack_tree(random_rows(seed, count=30, longest=[9, 130, 600][seed % 3]), "cuda")
    dtype, dim = [torch.bfloat16, torch.float16][seed % 2], [128, 64][seed // 2 % 2]
    options = {"sinks": seed % 5 == 0, "scale": [None, None, 0.6][seed // 4]}
    assert_as_exact_as_pytorch(tree, dtype, (6, 2), (dim, dim), **options)
    tensors = operands(tree, dtype, (6, 2), (dim, dim))
    first, again = (results(kg.tree_attention, tree, tensors) for _ in range(2))
    assert all(map(torch.equal, first, again))


def test_the_reference_is_exact_in_float64():
    tree = kg.pack_tree(random_rows(3, count=9))
    tensors, options = operands(tree, torch.float64, (4, 2), sinks=True), {"softcap": 2.0}
    ours, theirs = (
        results(attend, tree, tensors, **options) for attend in (kg.tree_attention, each_row_alone)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


def test_views_with_any_strides(device):
    tree = kg.pack_tree([[1, 2, 3], [1, 4]], device)
    q, k, v, d_out = tensors = operands(tree, torch.float32)
    shifted = torch.cat([k[..., :1], k], 2)[..., 1:]
    d_out[:] = d_out[0, 0].clone()
    views = [q.transpose(0, 1).contiguous().transpose(0, 1), shifted, v.repeat_interleave(2, 2)]
    views = [*views[:2], views[2][..., ::2], d_out[:1, :1].expand_as(d_out)]
    torch.testing.assert_close(*(results(kg.tree_attention, tree, x) for x in (views, tensors)))


def test_an_empty_tree(device):
    tree = kg.pack_tree([[]], device)
    found = results(kg.tree_attention, tree, operands(tree, torch.float32))
    assert [len(each) for each in found] == [0] * 4


def test_autocast_chooses_the_dtype():
    tree = kg.pack_tree(random_rows(0))
    q, k, v, _ = operands(tree, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = kg.tree_attention(q, k, v.bfloat16(), tree)
    assert torch.equal(out, kg.tree_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), tree))


def test_torch_compile_traces_it_once_for_all_trees():
    compiled = torch.compile(kg.tree_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for seed in range(3):
        tree = kg.pack_tree(random_rows(seed))
        tensors = operands(tree, torch.float32, (4, 2), sinks=True)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            got = results(compiled, tree, tensors, window=9)
        torch.testing.assert_close(got, results(kg.tree_attention, tree, tensors, window=9))


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_forward_mode_is_refused(name):
    """PyTorch would make up a tangent of zeros."""
    given = dict.fromkeys("qkv", torch.ones(3, 2, 8)) | {"sinks": torch.ones(2)}
    tree, primal = kg.pack_tree([[1, 2], [1, 3]]), (given[name],)
    with pytest.raises(NotImplementedError, match=f"no forward-mode derivative, but {name} has"):
        torch.func.jvp(lambda x: kg.tree_attention(tree=tree, **given | {name: x}), primal, primal)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"tree": [[1]]}, TypeError, "tree must come from pack_tree, got list"),
        ({"q": torch.zeros(4, 2, 8)}, ValueError, r"q must have shape \[3, heads, dim\], got \[4"),
        ({"k": torch.zeros(3, 1, 8).half()}, TypeError, "k must have dtype torch.float32"),
        ({"v": torch.zeros(3, 2, 8)}, ValueError, r"v must have shape \[3, 1, value dim\]"),
        ({"v": torch.zeros(3, 1, 0)}, ValueError, "must not be empty, got sizes of 8 and 0"),
        (dict.fromkeys("kv", torch.zeros(3, 3, 8)), ValueError, "multiple of k's, got 2 and 3"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"softcap": 0}, ValueError, "softcap must be above 0"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"sinks": torch.zeros(1)}, ValueError, r"sinks must have shape \[2\]"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    given = {"q": torch.zeros(3, 2, 8), "tree": kg.pack_tree([[1, 2], [1, 3]])}
    with pytest.raises(error, match=message):
        kg.tree_attention(**given | dict.fromkeys("kv", torch.zeros(3, 1, 8)) | changes)
