"""A block mask that the caller gives."""

import math

import pytest
import torch
from judge import additive, assert_close, causal, noise

import keel_attention
from keel_attention import BlockMask, attend, attention, audit
from keel_attention.bench.inputs import reference


@pytest.fixture(params=["int8", "pytorch"])
def run(request, device):
    def on_device(q, k, v, blocks, attn_mask=None, **options):
        q, k, v, attn_mask = (x if x is None else x.to(device) for x in (q, k, v, attn_mask))
        blocks = BlockMask(blocks.keep.to(device), blocks.size)
        results = attention(
            q, k, v, attn_mask=attn_mask, sparse=blocks, backend=request.param, return_lse=True, **options
        )
        return [x.cpu() for x in results]

    return on_device


def random_blocks(q, k, size=64, share=0.4, batch=None, heads=None):
    shape = (batch or q.shape[0], heads or q.shape[1], math.ceil(q.shape[2] / size), math.ceil(k.shape[2] / size))
    return BlockMask(torch.rand(shape, device=q.device) < share, size)


def entries(blocks, q, k):
    rows, columns = (torch.arange(x.shape[2], device=q.device) // blocks.size for x in (q, k))
    return blocks.keep[:, :, rows][..., columns]


def assert_right(results, q, k, v, blocks, bias=0):
    expected, expected_lse = reference(q, k, v, additive(entries(blocks, q, k)) + bias)
    assert_close(results[0], expected)
    torch.testing.assert_close(results[1].double(), expected_lse, atol=0.06, rtol=0)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("queries", "keys", "dim"), [(256, 512, 128), (130, 2300, 128), (1, 65, 64), (333, 191, 40)])
@pytest.mark.parametrize(("batch", "heads"), [(2, 4), (1, 4), (2, 1)])
def test_softmax_is_over_the_kept_blocks_alone(run, batch, heads, queries, keys, dim, size):
    q, k, v = noise(batch=2, heads=4, key_heads=2, queries=queries, keys=keys, dim=dim)
    blocks = random_blocks(q, k, size, batch=batch, heads=heads)
    assert_right(run(q, k, v, blocks), q, k, v, blocks)


@pytest.mark.parametrize("form", ["bool", "bias"])
def test_a_key_mask_hides_padding_and_a_row_may_see_nothing(run, form):
    q, k, v = noise(queries=256, keys=640)
    shown = torch.arange(640) % 64 < torch.tensor([64, 5, 0, 48, 64, 0, 64, 1, 64, 30]).repeat_interleave(64)
    bias = additive(shown) + (torch.rand(640) / 2 if form == "bias" else 0)
    blocks = random_blocks(q, k)
    blocks.keep[:, :, :2] = False
    blocks.keep[:, :, 1, 2] = True
    spoilt = [x.masked_fill(~shown[:, None], math.nan) for x in (k, v)]
    out, lse = run(q, *spoilt, blocks, shown if form == "bool" else bias)
    assert_right((out, lse), q, k, v, blocks, bias)
    assert not out[:, :, :128].any()


def test_strides_and_the_scratch_limit_change_nothing(run):
    q, k, v = noise(heads=3, queries=200, keys=300)
    blocks = random_blocks(q, k)
    strided = BlockMask(blocks.keep.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0))
    assert_right(run(q, k, v, strided, scratch_limit=0), q, k, v, blocks)


def awkward_call(size):
    """Lists of two words, ragged ends, a block that sees nothing, and a kept tile whose keys are all padding."""
    q, k, v = noise(key_heads=1, queries=300, keys=2200, dim=72)
    q += 6 * torch.randn_like(q[:, :, :1])
    blocks, shown = random_blocks(q, k, size, 0.2), torch.arange(2200) // 64 != 2
    blocks.keep[:, :, 0], blocks.keep[:, :, 1, 128 // size] = False, True
    return q, k, v, blocks, shown


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kernel", ["portable_128_tma_blocks", "portable_128_blocks"])
@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_kernel_follows_the_cpu_reference(request, where, kernel, size):
    q, k, v, blocks, shown = awkward_call(size)
    options = {"backend": "int8", "kernel": kernel, "return_lse": True}
    expected = attention(q, k, v, attn_mask=shown, sparse=blocks, **options)
    if where == "cuda":
        if "tma" in kernel and torch.cuda.get_device_capability()[0] not in (9, 12):
            pytest.skip("needs TMA")
        q, k, v, shown, blocks = q.cuda(), k.cuda(), v.cuda(), shown.cuda(), BlockMask(blocks.keep.cuda(), size)
    else:
        request.getfixturevalue("emulate")()
    out, lse = attention(q, k, v, attn_mask=shown, sparse=blocks, **options)
    assert_close(out.cpu(), expected[0].double(), 0.01)
    torch.testing.assert_close(lse.cpu(), expected[1], atol=0.03, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "pytorch"])
def test_a_graph_replays_with_the_mask_of_the_moment(backend):
    q, k, v = noise(keys=1100, device="cuda")
    blocks = random_blocks(q, k)
    attention(q, k, v, sparse=blocks, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), audit() as calls:
        out = attention(q, k, v, sparse=blocks, backend=backend)
    blocks.keep.logical_not_()
    graph.replay()
    assert torch.equal(out, attention(q, k, v, sparse=blocks, backend=backend))
    assert calls[0].density == pytest.approx(float(blocks.keep.double().mean()))
    assert calls[0].backend == ("int8" if backend == "auto" else backend)


def test_what_int8_cannot_take_keeps_the_mask(device):
    q, k, v = noise(queries=300, keys=300, device=device)
    blocks, seen = random_blocks(q, k), torch.rand(300, 300, device=device) < 0.8
    with audit() as calls:
        out = attend(q, k, v, attn_mask=seen, is_causal=True, backend="int8", sparse=blocks)
    assert_close(out, reference(q, k, v, entries(blocks, q, k) & seen & causal(q, k))[0])
    assert (calls[0].backend, calls[0].density) == ("pytorch", pytest.approx(float(blocks.keep.double().mean())))


@pytest.mark.parametrize("backend", ["auto", "int8"])
def test_out_may_be_q_and_the_audit_counts_blocks(device, backend):
    q, k, v = noise(device=device)
    blocks = random_blocks(q, k, 128, heads=1)
    expected = attend(q, k, v, backend=backend, sparse=blocks)
    with audit() as calls:
        assert attend(q, k, v, backend=backend, sparse=blocks, out=q) is q
    assert torch.equal(q, expected)
    assert (calls[0].density, calls[0].error, calls[0].reason) == (
        int(blocks.keep.sum()) / blocks.keep.numel(),
        0,
        None,
    )


def test_pytorch_holds_no_more_of_the_mask_than_the_limit(monkeypatch):
    q, k, v = noise(queries=1000, keys=1000, dim=16)
    sizes, run = [], keel_attention.backends.pytorch.sdpa.attend
    monkeypatch.setattr(
        "keel_attention.backends.pytorch.sdpa.attend", lambda *given: sizes.append(given[3].numel()) or run(*given)
    )
    attention(q, k, v, sparse=random_blocks(q, k), scratch_limit=1 << 20)
    assert sum(sizes) == 2_000_000
    assert 4 * max(sizes) <= 1 << 20


@pytest.mark.oldest_torch
@pytest.mark.parametrize("gradients", [False, True])
def test_it_compiles(device, gradients):
    def model(q, k, v, keep):
        return attend(q, k, v, backend="int8", sparse=BlockMask(keep))

    q, k, v = (x.requires_grad_(gradients) for x in noise(device=device))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for keep in (random_blocks(q, k).keep, random_blocks(q, k).keep):
        torch.testing.assert_close(compiled(q, k, v, keep), model(q, k, v, keep))


@pytest.mark.parametrize(
    ("keep", "size", "error", "text"),
    [
        ([[True]], 64, TypeError, "keep must be a torch.Tensor"),
        (torch.ones(1, 2, 4, 11), 64, TypeError, "keep must be dense and boolean"),
        (torch.ones(1, 2, 4, 11, dtype=torch.bool), 32, ValueError, "size must be 64 or 128"),
        (torch.ones(1, 2, 4, 11, dtype=torch.bool), 128, ValueError, r"keep must be \[1 or 1, 2 or 1, 2, 6\]"),
        (torch.ones(1, 3, 4, 11, dtype=torch.bool), 64, ValueError, "keep must be"),
        (torch.ones(4, 11, dtype=torch.bool), 64, ValueError, "keep must be"),
        (torch.ones(1, 2, 4, 11, dtype=torch.bool, device="meta"), 64, ValueError, "keep must be on q's device"),
    ],
)
def test_a_wrong_mask_is_named(keep, size, error, text):
    q, k, v = noise()
    attention(q, k, v, sparse=random_blocks(q, k))
    with pytest.raises(error, match=text):
        attention(q, k, v, sparse=BlockMask(keep, size))


def test_where_a_block_mask_has_no_meaning_it_is_refused():
    q, k, v = noise()
    with pytest.raises(ValueError, match="a BlockMask needs"):
        attention(q[0], k[0], v[0], sparse=random_blocks(q, k))
    with pytest.raises(TypeError, match="not BlockMask"):
        keel_attention.replace_sdpa(sparse=random_blocks(q, k))
