"""Traits of trained attention that plain 8-bit rounding gets wrong: sinks, query offsets and mixed modalities.

Every form of call is held to the same bounds.
"""

import functools
import math

import pytest
import torch
from judge import additive, assert_attends, assert_close, causal, noise

from keel_attention import Sparse, attention, audit, pack
from keel_attention.bench.inputs import reference, relative_error

pytestmark = pytest.mark.usefixtures("short_sparse_calls")

QUERIES = 256  # The fewest that a sparse call takes.
SINKS = {
    "the first": [0],
    "the last": [-1],
    "one inside": [700],
    "four together": [0, 1, 2, 3],
    "five apart": [3, 200, 201, 640, 1000],
    "one in each tile": list(range(5, 1024, 128)),
    "one in sixteen": list(range(0, 1024, 16)),
}


def with_sinks(places, size, share=0.5, keys=1024, every=1, heads=1, queries=QUERIES, **shape):
    """The keys at `places` take about `share` of each `every`th row. Their values are `size` times a typical one."""
    q, k, v = noise(heads=heads, queries=queries, keys=keys, dtype=torch.float32, **shape)
    logit = math.log(keys / len(places) * share / (1 - share)) + 0.5
    push = math.sqrt(logit * math.sqrt(q.shape[3]))
    axis = torch.nn.functional.normalize(torch.randn(q.shape[3]), dim=0)
    q, k = (x - (x @ axis)[..., None] * axis for x in (q, k))
    k[:, :, places] = push * axis
    v[:, :, places] *= size
    q[:, :, ::every] += push * axis
    return q.bfloat16(), k.bfloat16(), v.bfloat16()


def with_offset(size, heads=4, keys=1024, queries=QUERIES, **shape):
    q, k, v = noise(heads=heads, queries=queries, keys=keys, **shape)
    return q + size * torch.randn_like(q[:, :, :1]), k, v


def with_modalities(first, gain, shift, values_too=False, alike=False, heads=2):
    """The first rows have their own scale and their own mean, which is the same in q and k if `alike`."""
    q, k, v = noise(heads=heads, queries=2048, keys=2048, dtype=torch.float32)
    means = torch.randn(3, 1, heads, 1, 128)
    for x, mean in zip((q, k, v) if values_too else (q, k), means[[0, 0, 2]] if alike else means, strict=False):
        x[:, :, :first] = gain * x[:, :, :first] + shift * mean
    return q[:, :, :: 2048 // QUERIES].bfloat16(), k.bfloat16(), v.bfloat16()


def with_strong_sink(place, logit, pull, dim):
    """It has no value and nearly all the weight, by way of one channel in which every query is `pull`."""
    q, k, v = noise(queries=QUERIES, keys=2048, dim=dim)
    q[..., 0], k[..., 0] = pull, 0
    k[:, :, place, 0], v[:, :, place] = logit * math.sqrt(dim) / pull, 0
    return q, k, v


def every_form(q, k, v, mask=None, is_causal=False, **options):
    """The output and lse of each form of call that takes these."""
    run = functools.partial(attention, q, is_causal=is_causal, return_lse=True, **options)
    results = {"dense": run(k, v, attn_mask=mask)}
    by_query = torch.zeros(q.shape[2], k.shape[2] + 50, device=q.device)
    by_query[:, -50:] = -math.inf
    if mask is not None:
        by_query[:, :-50] = additive(mask) if mask.dtype == torch.bool else mask
    longer = [torch.cat([x, torch.randn_like(x[:, :, :50])], 2) for x in (k, v)]
    results["per-query mask"] = run(*longer, attn_mask=by_query if mask is not None else by_query == 0)
    if not is_causal:
        results["pack"] = pack(q, k, v, attn_mask=mask, **options).attend(q, return_lse=True)
    if not is_causal and options["backend"] == "int8" and q.shape[3] <= 128:
        with audit() as calls:
            results["sparse"] = run(k, v, attn_mask=mask, sparse=Sparse(density=1))
        assert calls[0].reason is None
    return results


def assert_every_form(int8, q, k, v, bound, mask=None, heads=None, rows_too=True, backend="int8", **options):
    """Judges the first `heads`."""
    seen = causal(q, k) if options.get("is_causal") else mask
    expected, expected_lse = (x[:, :heads] for x in reference(q, k, v, seen, options.get("scale")))
    tensors = [x if x is None else x.to(int8.device) for x in (q, k, v, mask)]
    errors = {}
    for form, (out, lse) in every_form(
        *tensors, backend=backend, kernel=int8.kernel_for(q, backend), **options
    ).items():
        errors[form] = relative_error(out[:, :heads].cpu(), expected)
        assert errors[form] <= bound, form
        if rows_too:
            assert_close(out[:, :heads].cpu(), expected, bound)
            assert (lse[:, :heads].cpu() - expected_lse).abs().max() < 0.15, form
    assert errors.get("sparse", 0) <= 1.25 * errors["dense"]


@pytest.mark.parametrize("size", [0, 0.05, 0.2, 0.3, 0.5, 1])
@pytest.mark.parametrize("places", SINKS)
def test_sinks_with_small_values(int8, places, size):
    assert_every_form(int8, *with_sinks(SINKS[places], size, heads=3), 0.03)


@pytest.mark.parametrize("size", [0.02, 0.2, 0.5])
@pytest.mark.parametrize("share", [0.1, 0.3, 0.8, 0.95])
@pytest.mark.parametrize(("keys", "dim"), [(1024, 128), (5000, 64), (1100, 256)])
def test_a_sink_of_any_strength(int8, keys, dim, share, size):
    assert_every_form(int8, *with_sinks([0], size, share, keys, dim=dim), 0.03)


def test_a_sink_that_only_one_of_the_grouped_heads_has(int8):
    q, k, v = with_sinks([300], 0.2, heads=4, key_heads=1)
    q[:, 1:] = torch.randn_like(q[:, 1:])
    assert_every_form(int8, q, k, v, 0.03, heads=1)


def test_a_sink_under_a_key_mask(int8):
    assert_every_form(int8, *with_sinks([0], 0.2, keys=1500), 0.03, (torch.arange(1500) % 5 != 2)[None])


@pytest.mark.parametrize("size", [0.15, 0.25, 0.35, 0.5, 1])
@pytest.mark.parametrize(("every", "share"), [(10, 0.5), (3, 0.8)])
def test_a_sink_that_only_some_queries_attend_to(int8, every, share, size):
    """One head's error varies by a tenth with the keys that share its sink's tile, so it takes many to measure."""
    assert_every_form(int8, *with_sinks([300], size, share, every=every, heads=8), 0.04)


@pytest.mark.parametrize("logit", [11, 13])
@pytest.mark.parametrize("place", [0, 777])
@pytest.mark.parametrize(("pull", "dim"), [(10, 128), (4, 64)])
def test_a_strong_sink_with_no_value(int8, pull, dim, place, logit):
    assert_every_form(int8, *with_strong_sink(place, logit, pull, dim), 0.04)


@pytest.mark.parametrize("size", [1, 2, 3, 6, 16, 64])
@pytest.mark.parametrize("key_heads", [4, 1])
def test_an_offset_that_a_heads_queries_share(int8, size, key_heads):
    assert_every_form(int8, *with_offset(size, key_heads=key_heads), 0.03)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("form", ["causal", "key mask", "key bias", "negative scale"])
def test_an_offset_with_each_option(int8, backend, form):
    q, k, v = with_offset(16, queries=300, keys=300 if form == "causal" else 1500, dim=64)
    keep = (torch.rand(k.shape[2]) < 0.7)[None]
    mask = {"key mask": keep, "key bias": additive(keep) + torch.randn(keep.shape) / 4}.get(form)
    scale = -0.1 if form == "negative scale" else None
    assert_every_form(int8, q, k, v, 0.03, mask, is_causal=form == "causal", scale=scale, backend=backend)


@pytest.mark.parametrize("size", [1, 100, 10_000])
@pytest.mark.parametrize("is_causal", [False, True])
def test_an_offset_beside_huge_keys_that_only_some_queries_see(int8, is_causal, size):
    q, k, v = with_offset(16, keys=QUERIES, dim=64)
    k[:, :, 200::25] *= size
    seen = causal(q, k) if is_causal else (torch.arange(QUERIES)[:, None] - torch.arange(QUERIES)).abs() < 50
    out = int8(q, k, v, None if is_causal else seen, is_causal=is_causal)
    assert out.isfinite().all()
    assert_attends(out[:, :, :150], q[:, :, :150], k, v, seen[:150], bound=0.03)


@pytest.mark.parametrize(("gain", "shift"), [(0.3, 1), (1, 1), (1, 2), (2, 0.5), (2, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("values_too", [False, True])
@pytest.mark.parametrize("first", [77, 300, 1000])
def test_rows_of_two_modalities(int8, first, values_too, gain, shift):
    assert_every_form(int8, *with_modalities(first, gain, shift, values_too), 0.04, rows_too=False)


@pytest.mark.parametrize(("gain", "alike"), [(1, False), (1, True), (2, False)])
@pytest.mark.parametrize("first", [77, 300, 1000])
def test_modalities_whose_means_are_four_spreads_apart(int8, first, gain, alike):
    qkv = with_modalities(first, gain, 4, alike=alike, heads=8 if first < 100 else 3)
    assert_every_form(int8, *qkv, 0.04, rows_too=False)


@pytest.mark.parametrize("dim", [64, 128])
def test_large_logits(int8, dim):
    q, k, v = noise(heads=4, queries=QUERIES, keys=2048, dim=dim)
    assert_every_form(int8, 3 * q, 3 * k, v, 0.035, rows_too=False)


@pytest.mark.parametrize(
    "inputs",
    [lambda: with_sinks([700], 0.2, queries=512), lambda: with_offset(16, queries=512)],
    ids=["sink", "offset"],
)
def test_exact_rows_are_as_good_as_a_dense_calls(int8, inputs):
    q, k, v = inputs()
    expected = reference(q[:, :, 100:300], k, v)[0]
    sparse, dense = (int8(q, k, v, sparse=each)[:, :, 100:300] for each in (Sparse(None, 0.02, [(100, 300)]), None))
    assert relative_error(sparse, expected) <= 1.25 * relative_error(dense, expected)


@pytest.mark.parametrize(
    ("inputs", "bound", "kernel"),
    [
        pytest.param(lambda: with_sinks([700], 0.5, 0.8, dim=64), 0.03, "portable", id="sink"),
        pytest.param(lambda: [x[:, :1] for x in with_strong_sink(777, 11, 4, 64)], 0.04, "hopper", id="strong sink"),
        pytest.param(lambda: with_offset(16, heads=2, key_heads=1, keys=512), 0.03, "hopper", id="offset"),
        pytest.param(lambda: with_modalities(1000, 1, 4, alike=True, heads=1), 0.04, "portable", id="modalities"),
    ],
)
def test_the_kernels_source_keeps_the_bounds(emulate, inputs, bound, kernel):
    qkv = inputs()
    expected = reference(*qkv)[0]

    def errors():
        torch.manual_seed(1)
        return [relative_error(out, expected) for out, _ in every_form(*qkv, backend="int8", kernel=kernel).values()]

    on_reference = errors()
    emulate()
    assert max(emulated := errors()) <= bound
    assert emulated == pytest.approx(on_reference, rel=0.2)
