"""Shapes, dtypes and views."""

import functools
import random

import pytest
import torch
from judge import additive, assert_attends, assert_close, causal, noise

import keel_attention
from keel_attention import native
from keel_attention.bench.inputs import reference, relative_error
from keel_attention.errors import Unsupported

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("dim", [1, 7, 40, 64, 72, 80, 96, 128, 160, 250, 256])
def test_head_sizes(int8, backend, dim):
    q, k, v = noise(queries=77, keys=333, dim=dim)
    assert_attends(int8(q, k, v, backend=backend), q, k, v, bound=0.019 if dim > 7 else 0.03)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 9), (1, 129), (1001, 503), (193, 128), (128, 1537)])
def test_ragged_lengths_between_nans(int8, dtype, queries, keys):
    def surrounded(x):
        frame = torch.full((2, 4, x.shape[2] + 2, 144), torch.nan, dtype=dtype, device=int8.device)
        return frame[:, 1:3, 1:-1, 8:136].copy_(x)

    q, k, v = map(surrounded, noise(batch=2, queries=queries, keys=keys))
    int8(*(torch.full_like(x, torch.nan) for x in (q, k, v)))
    assert_attends(int8(q, k, v), q, k, v)


def relaid(x, layout):
    """The same values in another layout."""
    batch, heads, rows, dim = x.shape
    if layout == "fused":
        view = x.new_empty(batch, rows, 3, heads, dim)[:, :, 1].transpose(1, 2)
    elif layout == "unaligned":
        view = x.new_empty(x.numel() + 1)[1:].view(x.shape)
    elif layout == "odd rows":
        view = x.new_empty(batch, heads, rows, dim + 3)[..., :dim]
    elif layout == "transposed":
        view = x.new_empty(batch, heads, dim, rows).mT
    else:
        view = torch.empty_like(x)
    return view.copy_(x)


LAYOUTS = ["fused", "unaligned", "odd rows", "transposed"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_gives_the_bits_of_its_copy_and_is_left_alone(int8, layout, dtype):
    plain = noise(batch=2, dtype=dtype, device=int8.device)
    views = [relaid(x, layout) for x in plain]
    assert torch.equal(int8(*views), int8(*plain))
    assert all(map(torch.equal, views, plain))


@pytest.mark.oldest_torch
def test_expanded_views_and_meaningless_strides(int8):
    q, k, v = noise(heads=4, key_heads=1, device=int8.device)
    q = q.as_strided(q.shape, (1, *q.stride()[1:]))
    k, v = k.expand(-1, 4, -1, -1), v.expand(-1, 4, -1, -1)
    assert_attends(int8(q, k, v), q, k, v)


@pytest.mark.windows
@pytest.mark.parametrize("key_heads", [1, 2, 3])
def test_grouped_heads(int8, key_heads):
    q, k, v = noise(batch=2, heads=6, key_heads=key_heads, queries=70)
    assert_attends(int8(q, k, v), q, k, v)


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
def test_more_batches_or_heads_than_a_grid_dimension_holds(int8, batch, heads):
    q, k, v = noise(batch, heads, queries=2, keys=3, dim=16, device=int8.device)
    out = int8(q, k, v).flatten(0, 1)[:, None]
    assert_attends(out, *(x.flatten(0, 1)[:, None] for x in (q, k, v)))


def test_the_output_reshapes_for_free(int8):
    out = int8(*noise(device=int8.device))
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.oldest_torch
@pytest.mark.windows
@pytest.mark.parametrize("backend", ["auto", "int8", "pytorch"])
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_calls(device, backend, empty):
    q, k, v = noise(**{empty: 0}, device=device)
    out, lse = keel_attention.attention(q, k, v, backend=backend, return_lse=True)
    assert out.shape == q.shape
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", [k for k in native.load().kernels() if not (k["sparse"] or k["blocks"])], ids=lambda k: k["name"]
)
def test_every_kernel_follows_the_cpu_reference(kernel):
    q, k, v = noise(queries=300, keys=3000, dim=kernel["dim"], dtype=torch.float32)
    k[:, :, 300] *= 3
    v[:, :, 700] *= 40
    options = {"backend": "precise" if kernel["precise"] else "int8", "kernel": kernel["name"], "return_lse": True}
    expected = keel_attention.attention(q, k, v, **options)
    try:
        result = keel_attention.attention(q.cuda(), k.cuda(), v.cuda(), **options)
    except Unsupported as reason:
        if "runs on" not in str(reason):
            raise
        pytest.skip(str(reason))
    # The same roundings, but for values that sit on a boundary: far less than the scheme's own error of 1.7%.
    assert relative_error(result[0].cpu(), expected[0].double()) < 0.003
    torch.testing.assert_close(result[1].cpu(), expected[1], atol=0.01, rtol=0)


def random_call(seed, device):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype, key_heads = pick.choice(DTYPES), pick.choice([1, 2, 3])
    batch, heads = pick.choice([1, 2]), key_heads * pick.choice([1, 1, 2])
    queries, keys = pick.randint(8, 400), pick.choice([pick.randint(1, 140), pick.randint(140, 2500)])
    dim = pick.choice([64, 128, 128, pick.randint(16, 256)])
    q, k, v = noise(batch, heads, queries, keys, dim, key_heads, torch.float32, device)
    tilt, size = (10 ** pick.uniform(-2, 2) if dtype == torch.float16 else 10 ** pick.uniform(-8, 8) for _ in range(2))
    q, k, v = (relaid(x.to(dtype), pick.choice([None, *LAYOUTS])) for x in (q * tilt, k / tilt, v * size))

    mask = None
    if form := pick.choice([None, "bool", "hiding", "bias"]):
        shape = [pick.choice([1, full]) for full in (batch, heads, queries)] + [keys]
        mask = torch.rand(shape, device=device) < pick.choice([0.1, 0.9])
        mask[..., pick.randrange(keys) : pick.randrange(keys)] = pick.random() < 0.5
        if form != "bool":
            mask = additive(mask, pick.choice(DTYPES))
            mask += torch.randn_like(mask) * (form == "bias")
    scale = pick.choice([None, pick.uniform(-1, 1) * dim**-0.5])
    return q, k, v, {"attn_mask": mask, "scale": scale, "is_causal": pick.random() < 0.25}


def assert_random_call(run, seed, device, bound, lse_tolerance):
    q, k, v, options = random_call(seed, device)
    mask = options["attn_mask"]
    if options["is_causal"]:
        earlier = causal(q, k)
        mask = earlier if mask is None else mask & earlier if mask.dtype == torch.bool else mask + additive(earlier)
    expected, expected_lse = reference(q, k, v, mask, options["scale"])
    limit = random.Random(seed).choice([None, 0, 300_000])
    out, lse = run(q, k, v, return_lse=True, scratch_limit=limit, **options)
    assert_close(out, expected, bound)
    torch.testing.assert_close(lse.double(), expected_lse, atol=lse_tolerance, rtol=0)
    assert_close(run(q, k, v, scratch_limit=limit, **options), expected, bound)


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(int8, seed):
    backend = "precise" if seed % 4 == 0 else "int8"
    assert_random_call(lambda *qkv, **options: int8(*qkv, backend=backend, **options), seed, int8.device, 0.019, 0.06)


def assert_takes_alike_keys(run, keys, spread):
    """Centred, they are far smaller than the padding beside them."""
    q, k, v = noise(heads=1, queries=9, keys=keys, dim=64, dtype=torch.float32)
    k = k[:, :, :1] + spread * k
    assert_attends(run(q, k, v), q, k, v)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize(("keys", "spread"), [(1, 0), (5, 0), (5, 1e-6)])
def test_keys_that_hardly_differ(int8, backend, keys, spread):
    assert_takes_alike_keys(functools.partial(int8, backend=backend), keys, spread)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize(("keys", "spread"), [(1, 0), (5, 0), (5, 1e-6)])
def test_keys_that_hardly_differ_in_the_kernels_source(emulate, backend, keys, spread):
    emulate()
    assert_takes_alike_keys(functools.partial(keel_attention.attention, backend=backend), keys, spread)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("seed", range(40))
def test_random_calls_on_pytorch(pytorch, device, seed):
    assert_random_call(pytorch, seed, device, 0.008, 0.002)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("form", ["causal", "mask"])
def test_a_lone_last_query_of_heads_that_share_one_key_head_keeps_its_mask(pytorch, device, form):
    q, k, v = noise(heads=4, key_heads=1, queries=65, keys=300, dtype=torch.float32, device=device)
    keep = causal(q, k) if form == "causal" else torch.rand(65, 300, device=device) < 0.3
    for shared in ((k, v), (k.expand(-1, 4, -1, -1), v.expand(-1, 4, -1, -1))):
        out = pytorch(q, *shared, **({"is_causal": True} if form == "causal" else {"attn_mask": keep}))
        assert_close(out, reference(q, k, v, keep)[0], 0.001)
